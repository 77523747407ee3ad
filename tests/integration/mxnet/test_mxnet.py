"""Runs suites under the Python that has MXNet, and with it the oldest supported NumPy."""

import pytest
from devices import needs_gpu
from jobs import BPS, ROOT, Process
from needs import mxnet_python
from suites import run_pytest

# How many tests each has. None of them needs a GPU, so none may be skipped.
SUITES = {"mxnet/in_its_environment.py": 48, "mxnet/kvstore.py": 7, "numpy/test_numpy.py": 6}

ON_GPUS = """
import mxnet as mx, byteps_like.mxnet as bps

bps.init()
gpu, rank = mx.gpu(bps.local_rank() % mx.context.num_gpus()), bps.rank()
assert bps.allreduce(mx.nd.array([2 * rank], gpu)).asscalar() == 1
weights = [mx.gluon.Parameter(f"w{i}", shape=n, init="zeros") for i, n in enumerate((2, 2, 10**7))]
for weight in weights:
    weight.initialize(ctx=gpu)
trainer = bps.DistributedTrainer(weights, "sgd", {"learning_rate": 1})
for step in range(10):
    with mx.autograd.record():
        losses = [weight.data() * (step + 2 * rank) for weight in weights]
    mx.autograd.backward(losses)
    trainer.step(1)
assert all((weight.data().asnumpy() == -55).all() for weight in weights)
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("suite", SUITES)
def test_every_test_of_the_suite_passes(suite):
    count = SUITES[suite]
    output = run_pytest([mxnet_python()], [ROOT / "tests/integration" / suite], count, seconds=800)
    assert f"collected {count} items" in output


def test_that_python_has_the_oldest_numpy():
    with Process([mxnet_python(), "-c", "import numpy; print(numpy.__version__)"]) as process:
        assert process.succeed().startswith("1.23.")


@needs_gpu
def test_training_on_gpus():
    probe = "import mxnet, sys; sys.exit(not mxnet.context.num_gpus())"
    with Process([mxnet_python(), "-c", probe]) as process:
        if process.wait():
            pytest.skip("needs a build of MXNet for CUDA, in MXNET_PYTHON")
    with Process([BPS, "run", "-np", 2, mxnet_python(), "-c", ON_GPUS]) as job:
        job.succeed()
