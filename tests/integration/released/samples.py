"""What the programs of this folder share. Like them, it runs under version 0.1.0 too.

Each program is written from the manual of 0.1.0, and has two commands:

    PROGRAM write FOLDER     trains, stores, trains on, and stores where that has led
    PROGRAM resume FOLDER    loads, trains on, and checks that it arrives at the same place
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import byteps_like.numpy as bps

SIZES = (40, 3)  # Of two weights. The first is compressed in two partitions, the second not at all.
FIRST_STEPS, LATER_STEPS = range(2), range(2, 5)


def compressors(kinds):
    """Returns a compressor of each method, by its name. `kinds` is a plugin's `Compression`."""
    params = {"compressor": "topk", "k": 3, "ef": "vanilla", "momentum": "nesterov", "fp16": True}
    return {
        "onebit": kinds.onebit(momentum=0.5),
        "topk": kinds.topk(0.25),
        "randomk": kinds.randomk(4, seed=7, momentum=0.5),
        "dithering": kinds.dithering(3, seed=7, partition="natural", normalize="l2"),
        "threshold": kinds.threshold(0.5),
        "from_params": kinds.from_params(params, momentum=0.5),
    }


def gradients(step):
    """Returns this rank's gradients. They are exact, so that all processors compress them alike."""
    stride = 7 + 6 * bps.rank()
    return [((np.arange(size) * stride + 29 * step) % 101 - 50.25).astype("f4") for size in SIZES]


def rate(step):
    """Returns the learning rate. It changes, because error feedback stores the last one."""
    return 2.0 ** -(4 + step)


def store(file, value):
    if bps.rank() == 0:
        file.write_bytes(pickle.dumps(value))


def load(file):
    return pickle.loads(file.read_bytes())


def check(found, expected, label):
    """Compares two lists of arrays."""
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5, err_msg=label)


def write_compressors(file, kinds, start):
    """Stores the state of each compressor in the middle of some training.

    `start(compression, weights)` returns a function that takes a step, and returns the weights.
    """
    stored = {}
    for name, compression in compressors(kinds).items():
        take_step = start(compression, [np.zeros(size, "f4") for size in SIZES])
        *_, weights = map(take_step, FIRST_STEPS)
        state = compression.state_dict()
        *_, later = map(take_step, LATER_STEPS)
        stored[name] = {"state": state, "weights": weights, "later": later}
    store(file, stored)


def resume_compressors(file, kinds, start):
    stored = load(file)
    for name, compression in compressors(kinds).items():
        take_step = start(compression, stored[name]["weights"])
        compression.load_state_dict(stored[name]["state"])
        assert compression.state_dict() == stored[name]["state"], name
        *_, later = map(take_step, LATER_STEPS)
        check(later, stored[name]["later"], name)


def main(write, resume):
    command, folder = sys.argv[1:]
    bps.init()
    {"write": write, "resume": resume}[command](Path(folder))
    print(f"Rank {bps.rank()} is done.")
