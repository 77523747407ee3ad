"""Whole Gluon blocks, whose pickles include their trainer. See samples.py."""

import os

import mxnet as mx
import samples
from mxnet_program import ONEBIT, OPTIONS

import byteps_like.mxnet as bps


def train(block, trainer, steps):
    for step in steps:
        with mx.autograd.record():
            loss = block(mx.nd.array([samples.gradients(step)[0]]))
        loss.backward()
        trainer.step(1)
    return [block.weight.data().asnumpy()]


def start(**options):
    block = mx.gluon.nn.Dense(1, use_bias=False)
    block.initialize("ones")
    trainer = bps.DistributedTrainer(block.collect_params(), "sgd", OPTIONS, **options)
    train(block, trainer, samples.FIRST_STEPS)
    return block, trainer


def write_alone(file, block):
    samples.store(file, (block, block.weight.data().asnumpy()))


def write(folder):
    if os.environ["BYTEPS_ENABLE_ASYNC"] == "1":
        block, _ = start()
        bps.finish_async()
        write_alone(folder / "gluon-asynchronous.pickle", block)
    else:
        write_alone(folder / "gluon-onebit.pickle", start(compression_params=ONEBIT)[0])
        both = start(compression=bps.Compression.fp16, gradient_predivide_factor=2)
        samples.store(folder / "gluon-with-trainer.pickle", both)
        samples.store(folder / "gluon-later.pickle", train(*both, samples.LATER_STEPS))


def load(file):
    """Returns a block and what was stored with it. MXNet must be told again to make gradients."""
    block, other = samples.load(file)
    block.weight.grad_req = "null"
    block.weight.grad_req = "write"
    return block, other


def resume(folder):
    for name in ("asynchronous", "onebit"):
        block, weight = load(folder / f"gluon-{name}.pickle")
        trainer = bps.DistributedTrainer(block.collect_params(), "sgd", {"learning_rate": 1})
        (total,) = bps.allreduce(mx.nd.array([samples.gradients(0)[0]]), False).asnumpy()
        samples.check(train(block, trainer, [0]), [weight - total / bps.size()], name)
    both = load(folder / "gluon-with-trainer.pickle")
    expected = samples.load(folder / "gluon-later.pickle")
    samples.check(train(*both, samples.LATER_STEPS), expected, "the pickled trainer")


if __name__ == "__main__":
    samples.main(write, resume)
