"""Trains with all the features of a `Mix`, on gradients whose sum is known for any ranks.

The model has two weights and perhaps a table. Only one weight has the compressor. In each step,
rank r's gradient of both is r + 1 times a number of that step, times fixed signs. So the state can
keep what each weight must be as one number, through all changes of the ranks. A compressor may
hold back some of a gradient, and must have paid it all after some steps without any.
"""

import json
import os

import faults
import numpy as np
from mixes import COMPRESSORS
from table_jobs import processes_of

import byteps_like.numpy as bps

# The length is enough for a local stage and for a compressor.
SIGNS = np.random.default_rng(0).choice(np.float32([-1, 1]), 70_001)
IDS, WIDTH = np.arange(5000) * 7919, 8
COMMIT_EVERY, STORE_EVERY = 3, 4
PAYING_STEPS = 30
TOLERANCE = 0.02  # A gradient that is lost, or applied twice, makes an error of 1 or more.


def compressor_of(mix, compressors):
    named, options = getattr(compressors, mix.compressor), COMPRESSORS[mix.compressor]
    return named if options is None else named(**options)


def progress():
    """The values of a state that say what the weights and the table's rows must be."""
    return {"step": 0, "total": 0.0, "counts": np.zeros(len(IDS))}


class NumpyModel:
    """Each step adds the average gradient to the weights, and 1 for each rank to the given rows."""

    def __init__(self, mix):
        self._compression = compressor_of(mix, bps.Compression)
        self.table = None
        if mix.has_table:
            self.table = bps.Table("counts", WIDTH, "sum", staleness=mix.staleness)
        self.state = bps.elastic.ObjectState(weights=np.zeros((2, len(SIGNS))), **progress())

    def weights(self):
        return self.state.weights

    def step(self, gradient, ids):
        plain = bps.push_pull_async(gradient, name="plain")
        if self.table is not None:
            self.table.push(ids, np.ones((len(ids), WIDTH)))
        compressed = bps.push_pull(gradient, name="compressed", compression=self._compression)
        if self.table is not None:
            self.table.step()
        self.state.weights += [bps.synchronize(plain), compressed]


def check(actual, wanted, what, step, lag=0):
    error = np.asarray(actual) - wanted
    assert (-lag - TOLERANCE < error).all() and (error < TOLERANCE).all(), (
        f"{what} in step {step} is off by {error.min()} to {error.max()}"
    )


def take_step(model, mix):
    state, chance = model.state, np.random.default_rng(model.state.step)
    check(model.weights()[0], state.total * SIGNS, "the plain weight", state.step)
    if model.table is not None:
        assert model.table.steps == state.step
        lag = mix.staleness * bps.size()
        check(model.table.pull(IDS), state.counts[:, None], "the table", state.step, lag)
    factor, chosen = chance.choice([-3, -2, -1, 1, 2, 3]), chance.random(len(IDS)) < 0.2
    model.step(np.float32(factor * (bps.rank() + 1)) * SIGNS, IDS[chosen])
    state.total += factor * (bps.size() + 1) / 2
    state.counts += chosen * bps.size()
    state.step += 1


def check_the_end(model, mix):
    """Takes steps without gradients, after which no compressor and no table may lag."""
    state, options = model.state, COMPRESSORS[mix.compressor] or {}
    for _ in range(PAYING_STEPS):
        model.step(0 * SIGNS, IDS[:0])
    check(model.weights()[0], state.total * SIGNS, "the plain weight", state.step)
    gain = 1 / (1 - options.get("momentum", 0))
    check(model.weights()[1], gain * state.total * SIGNS, "the compressed weight", state.step)
    if model.table is not None:
        check(model.table.pull(IDS), state.counts[:, None], "the table", state.step)


def commit(model, directory, ranks):
    """Rank 0 also reports the processes on which the commit relies, for `strikes.Strikes`."""
    held = [] if model.table is None else processes_of(model.table)
    copies = {tuple(int(process.rpartition("-")[2]) for process in shard) for shard in held}
    model.state.commit()
    if bps.rank() == 0:
        (directory / "next").write_text(json.dumps({"ranks": ranks, "copies": list(copies)}))
        (directory / "next").rename(directory / "secured")


def run(model, directory, mix):
    """Takes steps until the directory has a file "stop", and returns the number of steps."""

    @bps.elastic.run
    def loop(state):
        own, totals = faults.prepare()
        ranks = bps.allgather(np.array([os.getpid()])).tolist()
        while not faults.must_stop(directory):
            faults.check_step(state.step, own, totals)
            take_step(model, mix)
            if state.step % COMMIT_EVERY == 0:
                commit(model, directory, ranks)
        check_the_end(model, mix)
        (directory / "ending").touch()
        return state.step

    if mix.stores_commits:
        model.state.store_commits(directory / "commits", STORE_EVERY)
    return loop(model.state)


def train(directory, mix):
    return run(NumpyModel(mix), directory, mix)
