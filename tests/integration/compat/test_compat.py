"""Scripts written for BytePS and Horovod, unchanged."""

import importlib.util
import sys
import textwrap

import pytest
from jobs import BPS, Job, Process

COMPAT = [sys.executable, "-m", "byteps_like.compat"]

BYTEPS = """
import multiprocessing, sys
import torch
import byteps.torch as bps
import byteps.torch.cross_barrier as crossing
from byteps.torch.ops import push_pull_inplace
from byteps.torch.parallel import DistributedDataParallel
from neighbour import WORD

def in_child():
    assert bps.Compression.fp16

if __name__ == "__main__":
    assert sys.argv[1:] == ["-m", "two words"] and WORD == "here"
    bps.init()
    model = DistributedDataParallel(torch.nn.Linear(1, 1), device_ids=[bps.local_rank()])
    model(torch.full((1,), 2.0 * bps.rank())).backward()
    assert model.module.weight.grad == 1
    assert push_pull_inplace(torch.ones(1), average=False, name="x") == crossing.size() == 2
    assert bps.parallel.DistributedDataParallel is DistributedDataParallel
    child = multiprocessing.get_context("spawn").Process(target=in_child)
    child.start()
    child.join(120)
    sys.exit(child.exitcode)
"""

HOROVOD = """
import pytest, torch
import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.torch.mpi_ops import Sum

def test_a_suite_of_the_users_own():
    even = hvd.ProcessSet([0])
    hvd.init(process_sets=[even])
    assert even.process_set_id == 1 and hvd.is_homogeneous() and not hvd.nccl_built()
    assert not issubclass(HostsUpdatedInterrupt, HorovodInternalError)
    with pytest.raises(HorovodInternalError):
        hvd.allreduce(torch.ones(1 + hvd.rank()), op=Sum)
    # Horovod scales these gradients in its own way.
    for call, wanted in (
        (hvd.allgather, 1),
        (lambda x: hvd.grouped_allgather([x])[0], 1),
        (lambda x: hvd.broadcast(x, 0), hvd.rank() == 0),
        (hvd.reducescatter, 1),
        (lambda x: hvd.reducescatter(x, op=Sum), 2),
    ):
        leaf = torch.ones(2, requires_grad=True)
        call(leaf).add_(1).sum().backward()
        assert leaf.grad.tolist() == [wanted] * 2
    model = torch.nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=hvd.rank()), model.named_parameters(), num_groups=2
    )
    hvd.broadcast_optimizer_state(optimizer, 1, model)
    assert optimizer.param_groups[0]["lr"] == 1
"""

TENSORFLOW = """
import numpy as np, pytest, tensorflow as tf
import byteps.keras, byteps.tensorflow as bps, byteps.tensorflow.keras.callbacks
import horovod.keras, horovod.tensorflow as hvd, horovod.tensorflow.keras as hvk
from horovod.common.exceptions import HorovodInternalError

hvd.init()
rank = hvd.rank()
assert bps.push_pull(1, "scope", False) == hvd.size_op() == 2 and not hvd.nccl_built()
assert hvd.broadcast_object(rank, 1, None, "name") == hvd.broadcast_object_fn(1)(rank) == 1
assert hvd.allgather_object(rank, None, "name") == [0, 1]
assert hvd.broadcast_([tf.Variable(rank)], 1)[0] == 1
last = hvd.add_process_set([1]).process_set_id
for wrap in (lambda function: function, tf.function):
    assert wrap(hvd.size_op)(last) == 1 and wrap(hvd.size_op)(process_set_id=0, name="n") == 2
    included = [int(wrap(hvd.process_set_included_op)(number)) for number in (0, last, 9)]
    assert included == [1, rank, -3]
with pytest.raises(HorovodInternalError, match="No process set has the id 9"):
    hvd.size_op(9)

@tf.function
def step(weight, is_first):
    with tf.GradientTape() as tape:
        loss = weight * (1.0 + rank)
    weight.assign_sub(hvd.DistributedGradientTape(tape).gradient(loss, weight))
    if is_first:  # Horovod's and BytePS's examples broadcast after the first step.
        hvd.broadcast_variables([weight], 0)

weight, forgotten = tf.Variable(float(rank)), tf.Variable(float(rank))
for batch in range(3):
    step(weight, batch == 0)
assert weight.numpy() == -4.5
step(forgotten, False)
with pytest.raises(tf.errors.InvalidArgumentError, match="The ranks differ"):
    step(forgotten, False)
# Horovod scales these gradients in its own way.
for call, wanted in (
    (hvd.allgather, 1),
    (lambda x: hvd.broadcast(x, 0, "name"), rank == 0),
    (hvd.reducescatter, 1),
    (lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum)[0], 2),
):
    for function in (call, tf.function(call)):
        with tf.GradientTape() as tape:
            result = function(leaf := tf.Variable([1.0, 1.0]))
        assert tape.gradient(result, leaf).numpy().tolist() == [wanted] * 2

for module, first in ((hvk, [0.4]), (horovod.keras, [0.4]), (byteps.tensorflow.keras, [])):
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile(module.DistributedOptimizer(tf.keras.optimizers.SGD(0.1)), "mse")
    callbacks = [
        module.callbacks.BroadcastGlobalVariablesCallback(0),
        module.callbacks.LearningRateWarmupCallback(*first, 1),
        module.callbacks.LearningRateScheduleCallback(*first, 0.5, 1),
    ]
    log = model.fit(np.full((2, 1), rank), np.ones(2), epochs=2, callbacks=callbacks, verbose=0)
    np.testing.assert_allclose(log.history["lr"], [0.4, 0.2] if first else [0.1, 0.05], 1e-6)
    assert len(set(hvd.allgather_object(model.get_weights()[0].item()))) == 1

best = hvk.callbacks.BestModelCheckpoint("loss", mode="max")
with pytest.raises(HorovodInternalError, match="filepath"):
    best.on_train_begin()
best.filepath, bias = f"best-{rank}.keras", model.weights[1]
bias.assign([10.0 + rank])
model.compile(hvk.PartialDistributedOptimizer(tf.keras.optimizers.SGD(0.25)), "mse")
model.optimizer.register_local_var(bias)
callbacks = [hvk.callbacks.BroadcastGlobalVariablesCallback(0, "", [bias]), best]
model.fit(np.zeros((2, 1)), np.zeros(2), epochs=2, callbacks=callbacks, verbose=0)
assert tf.keras.models.load_model(best.filepath).get_weights()[1] == 0.75 * (10 + rank)
"""


def test_scripts_for_tensorflow_and_keras(tmp_path):
    (tmp_path / "train.py").write_text(TENSORFLOW)
    with Process([BPS, "run", "-np", 2, *COMPAT, tmp_path / "train.py"]) as job:
        job.succeed()


def test_a_byteps_script_with_arguments_neighbours_and_children(tmp_path):
    (tmp_path / "train.py").write_text(BYTEPS)
    (tmp_path / "neighbour.py").write_text("WORD = 'here'")
    with Process([BPS, "run", "-np", 2, *COMPAT, tmp_path / "train.py", "-m", "two words"]) as job:
        job.succeed()


def test_a_byteps_job_with_its_own_script_for_each_role(tmp_path):
    (tmp_path / "serve.py").write_text("import byteps.server")
    (tmp_path / "train.py").write_text(
        "import torch, byteps.torch as bps; bps.init()\n"
        "assert bps.push_pull(torch.ones(1), False, 'x') == 2"
    )
    with Job(2, 1) as job:
        for role in ("scheduler", "server"):
            job.start(role, [tmp_path / "serve.py"], launcher=COMPAT)
        for worker in range(2):
            job.start("worker", [*COMPAT, tmp_path / "train.py"], DMLC_WORKER_ID=worker)
        job.succeed()


def test_a_horovod_test_suite(tmp_path):
    (tmp_path / "test_own.py").write_text(HOROVOD)
    command = [*COMPAT, "-m", "pytest", "-q", "-p", "no:cacheprovider", tmp_path / "test_own.py"]
    with Process([BPS, "run", "-np", 2, *command]) as job:
        assert job.succeed().count("1 passed") == 2


def test_the_interpreters_options_and_the_scripts_status_carry_over(tmp_path):
    script = tmp_path / "script.py"
    code = """
        import sys, byteps
        try:
            import horovod.spark
        except ModuleNotFoundError:
            sys.exit(40 + sys.flags.optimize)
    """
    script.write_text(textwrap.dedent(code))
    for options in (["-O", "-m", COMPAT[2]], ["-Om", COMPAT[2]], ["-O", f"-m{COMPAT[2]}"]):
        with Process([sys.executable, *options, script]) as process:
            assert process.wait() == 41, process.output


@pytest.mark.parametrize(
    ("arguments", "text"), [([], "usage:"), (["-m"], "usage:"), (["missing.py"], "missing.py")]
)
def test_a_bad_command(arguments, text):
    with Process([*COMPAT, *arguments]) as process:
        assert process.wait() == 2 and text in process.output


def test_neither_name_is_installed():
    assert not importlib.util.find_spec("byteps") and not importlib.util.find_spec("horovod")
