"""The KVStore, beside MXNet's own local one. test_mxnet.py runs this under MXNet's Python."""

import sys

import jobs
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.mxnet as bps
from byteps_like._tables.registry import registry

ROWS, WIDTH = 30, 4
OPTIMIZERS = {
    "sgd": {"momentum": 0.8, "wd": 0.01},
    "adagrad": {"eps": 0.01},
    "groupadagrad": {},
    "adam": {"wd": 0.01, "epsilon": 0.01},
    "ftrl": {"wd": 0.1},
}


def gradient_of(rank, step):
    """Rank 1 has no rows in step 1."""
    random = np.random.default_rng([rank, step])
    touched = (random.random((ROWS, 1)) < 0.3) * ((rank, step) != (1, 1))
    return nd.array(random.normal(size=(ROWS, WIDTH)) * touched).tostype("row_sparse")


def rows_of(store, key, ids=range(ROWS)):
    out = nd.sparse.zeros("row_sparse", (ROWS, WIDTH))
    store.row_sparse_pull(key, out=out, row_ids=nd.array(ids, dtype="int64"))
    return out.asnumpy()


def follow_the_local_store():
    for name, options in OPTIMIZERS.items():
        ours, local = mx.kv.create("dist_sync"), mx.kv.create("local")
        ours.set_gradient_compression({"type": "2bit", "threshold": 0.5})  # It must lose no bit.
        for store, ranks in ((ours, [bps.rank()]), (local, range(bps.size()))):
            scheduler = mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.1)
            optimizer = mx.optimizer.create(
                name, lr_scheduler=scheduler, rescale_grad=0.5, **options
            )
            store.set_optimizer(optimizer)
            first = nd.arange(1, 1 + ROWS * WIDTH).reshape(ROWS, WIDTH) / 100 + ranks[0]
            store.init(["table", "dense"], [first.tostype("row_sparse"), first])
            for step in range(4):
                store.push("table", [gradient_of(rank, step) for rank in ranks])
                if name == "sgd":
                    store.push(
                        "dense", [gradient_of(rank, step).tostype("default") for rank in ranks]
                    )
        assert_allclose(rows_of(ours, "table"), rows_of(local, "table"), atol=1e-5, err_msg=name)
        dense = [nd.zeros((ROWS, WIDTH)) for _ in range(2)]
        ours.pull("dense", dense[0])
        local.pull("dense", dense[1])
        assert_allclose(*(array.asnumpy() for array in dense), atol=1e-6)
    assert len(registry.tables) == len(OPTIMIZERS)
    assert rows_of(ours, "table", [3, 3]).any(1).nonzero()[0].tolist() == [3]
    wrapped = bps.DistributedOptimizer(mx.optimizer.SGD())
    for mistake, text in [
        (lambda: ours.init("dense", first), "initialised already"),
        (lambda: ours.push("other", first), "has not been initialised"),
        (lambda: rows_of(ours, "table", [ROWS]), "has only the rows 0 to 29"),
        (lambda: ours.set_optimizer(wrapped), "KVStore .* no DistributedOptimizer"),
    ]:
        with pytest.raises(byteps_like.UsageError, match=text):
            mistake()
    ours.set_optimizer(mx.optimizer.RMSProp())
    with pytest.raises(byteps_like.UsageError, match="needs set_optimizer"):
        ours.push("table", gradient_of(0, 0))


def test_dist_sync_updates_as_the_local_store_does():
    jobs.run(follow_the_local_store, ranks=[1, 1], servers=2)


def train_with_gluon():
    weights = []
    for kvstore, ranks in ((bps.KVStore(), [bps.rank()]), ("local", range(bps.size()))):
        table = gluon.contrib.nn.SparseEmbedding(ROWS, WIDTH, weight_initializer="ones")
        embedding = gluon.nn.Embedding(ROWS, WIDTH, weight_initializer="ones", sparse_grad=True)
        head = gluon.nn.Dense(1, weight_initializer="ones")
        net = gluon.nn.Sequential()
        net.add(table, embedding, head)
        net.initialize()
        trainer = gluon.Trainer(net.collect_params(), "adagrad", {"learning_rate": 0.1}, kvstore)
        for step in range(3):
            ids = nd.array([(7 * rank + step * n) % ROWS for rank in ranks for n in range(5)])
            with autograd.record():
                loss = head(table(ids) * embedding(ids)).square().sum()
            loss.backward()
            trainer.step(1)
        every = nd.arange(ROWS)
        weights.append(head(table(every) * embedding(every)).asnumpy())
    assert_allclose(*weights, rtol=1e-5)
    assert weights[0].std() > 0.1


def test_a_trainer_with_sparse_weights_and_sparse_gradients():
    jobs.run(train_with_gluon, ranks=2)


def push_unevenly():
    store, out = mx.kv.create("dist_async"), nd.zeros(3)
    store.init([0, 1], [nd.ones(3), nd.ones((ROWS, WIDTH)).tostype("row_sparse")])
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    sparse = nd.sparse.row_sparse_array(
        (np.ones((2, WIDTH)), [2, 5]), (ROWS, WIDTH), dtype="float32"
    )
    for _ in range(1 + 4 * store.rank):
        store.push([0, 1], [nd.ones(3), sparse])
    store._barrier()
    store.pull(0, out)
    assert_array_equal(out.asnumpy(), [-5] * 3)
    assert_array_equal(rows_of(store, 1)[:6, 0], [1, 1, -5, 1, 1, -5])


def test_dist_async_counts_each_push_once():
    jobs.run(push_unevenly, ranks=[1, 1], servers=2)


def make_a_store(text):
    with pytest.raises(byteps_like.UsageError, match=f"KVStore .*does not work .*{text}"):
        mx.kv.create("dist_sync")


@pytest.mark.parametrize("variable", ["BYTEPS_MIN_RANKS", "BYTEPS_ENABLE_ASYNC"])
def test_a_store_is_refused_in_an_elastic_or_asynchronous_job(variable):
    jobs.run(make_a_store, variable, ranks=[1, 1], **{variable: 1})


SCRIPT = """
import mxnet as mx
import numpy as np

kv = mx.kv.create("dist_sync")
x = np.random.RandomState(kv.rank).rand(64, 2)
data = mx.io.NDArrayIter(x, x @ [2, -1], 8, label_name="y")
line = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=1, no_bias=True, name="line")
module = mx.mod.Module(mx.sym.LinearRegressionOutput(line, mx.sym.Variable("y")), label_names=["y"])
module.fit(data, kvstore=kv, eval_metric="mse", num_epoch=30, optimizer_params={"learning_rate": 1})
print(kv.num_workers, "workers:", module.get_params()[0]["line_weight"].asnumpy().round(2))
"""


@pytest.mark.parametrize("launcher", ["bps run", "MXNet's variables"])
def test_a_script_for_dist_sync_runs_unchanged(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "byteps_like.compat", tmp_path / "train.py"]
    if launcher == "bps run":
        with jobs.Process([jobs.BPS, "run", "-np", 2, *command]) as process:
            output = process.succeed()
    else:  # Every role runs the script, as under MXNet's own launcher.
        with jobs.Job(2, 1) as job:
            job.start_all(command, launcher=()).succeed()
            output = "".join(worker.output for worker in job.workers)
    assert output.count("2 workers: [[ 2. -1.]]") == 2
