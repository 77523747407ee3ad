"""Tables in training, with a model of them in plain NumPy that says what they must hold."""

import hashlib

import faults
import numpy as np

import byteps_like.numpy as bps
from byteps_like._tables.registry import registry

WIDTH = 8
RESTORED = "The tables are in place again"


def ids_of(rank, step, count=600, among=3000):
    """Some ids of any size and sign, with repeats."""
    drawn = np.random.default_rng([rank, step]).integers(-among // 2, among // 2, count)
    return drawn * 0x1234567_89ABCDEF  # It wraps around.


def take_step(table, step, **counts):
    """A step whose gradients depend on the rows, so that a wrong lookup shows for ever."""
    ids = ids_of(bps.rank(), step, **counts)
    rows = table.pull(ids)
    table.prefetch(ids_of(bps.rank(), step + 1, **counts))
    table.push(ids, rows * np.float32(0.5) - (ids % 7)[:, None].astype(np.float32))
    table.step()


def contents(table, **options):
    """The stored rows, as a dict."""
    return {
        int(one): row
        for ids, rows in table.export(**options)
        for one, row in zip(ids, rows, strict=True)
    }


def bits_of(*tables):
    digest = hashlib.sha256()
    for table in tables:
        for one, row in sorted(contents(table).items()):
            digest.update(str(one).encode() + row.tobytes())
    return digest.hexdigest()


def some_tables():
    """One table for each way in which a shard keeps something."""
    return [
        bps.Table("adam", WIDTH, "adam", lr=0.05),
        bps.Table("choosy", 3, "adagrad", lr=0.1, admit_after=2, expire_after=9, dtype="bfloat16"),
    ]


def train_tables(directory=None, steps=10**9):
    """Trains until the directory has a file "stop". Returns the steps, and the rows' bits."""
    tables = some_tables()
    for step in range(steps):
        for table in tables:
            take_step(table, step)
        if directory is not None and faults.must_stop(directory):
            break
    return step + 1, bits_of(*tables)


def count_elastically(directory, commit_every=3):
    """Every rank adds 1 to some rows in each step. The state counts what the rows must be."""
    table, ids = bps.Table("counts", 2, "sum"), np.arange(2000) * 7919

    @bps.elastic.run
    def loop(state):
        while True:
            assert table.steps == state.step
            assert (table.pull(ids) == state.counts[:, None]).all(), f"wrong in step {state.step}"
            chosen = np.random.default_rng(state.step).random(len(ids)) < 0.3
            table.push(ids[chosen], np.ones((chosen.sum(), 2)))
            table.step()
            state.counts += chosen * bps.size()
            state.step += 1
            if state.step % commit_every == 0:
                state.commit()
            if faults.must_stop(directory):
                return state.step

    return loop(bps.elastic.ObjectState(step=0, counts=np.zeros(len(ids))))


def processes_of(table):
    """For each shard, the ids of the processes that have a copy."""
    copies = registry.tables[table.name].position.copies
    return [[holder.process for holder in held] for held in copies]
