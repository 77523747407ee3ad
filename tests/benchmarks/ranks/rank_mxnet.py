"""One rank of a measurement on MXNet."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from timing import measure, timed

import byteps_like.mxnet as bps


class Ours:
    trainer = bps.DistributedTrainer

    def __init__(self, work):
        bps.init()
        self.rank, self.barrier = bps.rank(), bps.barrier


class Unwrapped(Ours):
    """Measures the computing alone, with no exchange. All ranks get the same batch."""

    trainer = gluon.Trainer


def _trainer(kind, widths, batch):
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(*(gluon.nn.Dense(width, "tanh") for width in widths[1:]))
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    trainer = kind(net.collect_params(), "sgd", {"learning_rate": 0.1})
    seed = bps.rank() * (kind is not gluon.Trainer)
    inputs = nd.array(np.random.default_rng(seed).normal(size=(batch, widths[0])))

    def step():
        with autograd.record():
            loss = net(inputs).square().mean(1)
        loss.backward()
        trainer.step(batch)
        nd.waitall()

    return net, step


def steps(library, case, iterations):
    net, step = _trainer(library.trainer, **case)
    for _ in range(iterations):
        yield timed(library, step)
    own = [one.data().norm().asscalar() for one in net.collect_params().values()]
    assert np.allclose(bps.allgather_object(own), own, 1e-6, 0), "the ranks' weights differ"


def overhead(library, case, iterations):
    """A wrapped step's time as a multiple of a plain one's, taken in turn."""
    pair = [_trainer(kind, **case)[1] for kind in (gluon.Trainer, library.trainer)]
    for _ in range(iterations):
        plain, wrapped = (timed(library, step)[0] for step in pair)
        yield wrapped / plain, 0


if __name__ == "__main__":
    measure({"ours": Ours, "unwrapped": Unwrapped}, {"steps": steps, "overhead": overhead})
