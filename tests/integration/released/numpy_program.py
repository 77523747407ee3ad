"""Compressors and an elastic state, through the NumPy plugin. See samples.py."""

import samples

import byteps_like.numpy as bps
from byteps_like.elastic import ObjectState


def start(compression, weights):
    weights = list(weights)

    def take_step(step):
        for i, gradient in enumerate(samples.gradients(step)):
            weights[i] = weights[i] - bps.push_pull(gradient, name=f"w{i}", compression=compression)
        return list(weights)

    return take_step


def write(folder):
    samples.write_compressors(folder / "numpy-compressors.pickle", bps.Compression, start)
    kinds = bps.Compression
    whole = [kinds.none, kinds.fp16, kinds.bf16, kinds.topk(1, ef=False)]
    samples.store(folder / "whole-compressors.pickle", whole)
    state = ObjectState(epoch=3, ranks=bps.ProcessSet([0, 2]))
    state.epoch = 4
    samples.store(folder / "elastic-state.pickle", state)


def resume(folder):
    samples.resume_compressors(folder / "numpy-compressors.pickle", bps.Compression, start)
    state = samples.load(folder / "elastic-state.pickle")
    assert (state.epoch, state.ranks.ranks) == (4, [0, 2])
    state.restore()
    assert state.epoch == 3
    state.epoch = 5 + bps.rank()
    state.sync()
    state.commit()
    assert state.epoch == 5


if __name__ == "__main__":
    samples.main(write, resume)
