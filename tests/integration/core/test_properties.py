"""Random jobs and random operations, against NumPy. SEEDS=100 asks for more of them."""

import os
from dataclasses import dataclass

import jobs
import ml_dtypes
import numpy as np
import pytest

import byteps_like.numpy as bps

SEEDS = int(os.environ.get("SEEDS", 8))
BATCHES, AT_ONCE = 12, 12
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
TYPES = [*FLOATS, np.int8, np.uint8, np.int32, np.int64]
KINDS = ["allreduce"] * 4 + ["reducescatter", "broadcast", "allgather", "alltoall"]
FOLDS = {
    bps.Sum: np.sum,
    bps.Average: np.sum,
    bps.Min: np.min,
    bps.Max: np.max,
    bps.Product: np.prod,
}


def pick(random, choices):
    return choices[random.integers(len(choices))]


@dataclass
class Case:
    """Every rank draws the same case. Its values are so small that no sum is rounded."""

    random: np.random.Generator
    name: str

    def __post_init__(self):
        random = self.random
        count = bps.size() if random.random() < 0.7 else random.integers(1, bps.size() + 1)
        self.ranks = sorted(random.choice(bps.size(), count, replace=False).tolist())
        self.kind, self.dtype = pick(random, KINDS), pick(random, TYPES)
        self.op, self.root = pick(random, list(FOLDS)), pick(random, self.ranks)
        self.in_place, self.priority = random.random() < 0.5, int(random.integers(-2, 3))
        row = tuple(random.integers(random.random() > 0.05, 6, random.integers(3)))
        rows = int(2 ** random.uniform(0, 17)) // max(np.prod(row, dtype=int), 1)
        is_ragged = self.kind in ("allgather", "alltoall")
        self.splits = random.integers(0, rows // count + 2, (count, count))
        lengths = self.splits.sum(1) if is_ragged else [rows] * count
        density, run = pick(random, [1, 1, 0.5, 0.05, 0]), pick(random, [1, 16, 100, 4096])
        self.inputs = [self.values((length, *row), density, run) for length in lengths]

    def values(self, shape, density, run):
        size = np.prod(shape, dtype=int)
        kept = np.repeat(self.random.random(size // run + 1) < density, run)[:size]
        lowest = 0 if self.dtype is np.uint8 else -2
        return (self.random.integers(lowest, 3, size) * kept).reshape(shape).astype(self.dtype)

    def start(self):
        place = self.ranks.index(bps.rank())
        tensor = self.inputs[place].copy()
        options = {"name": self.name, "process_set": bps.ProcessSet(self.ranks)}
        if (
            self.kind == "allreduce"
            and self.op in (bps.Sum, bps.Average)
            and len(self.ranks) == bps.size()
        ):
            start = bps.push_pull_async_inplace if self.in_place else bps.push_pull_async
            return start(tensor, self.op == bps.Average, self.name, priority=self.priority)
        if self.kind in ("allreduce", "reducescatter"):
            options["op"] = self.op
        elif self.kind == "broadcast":
            options["root_rank"] = self.root
        elif self.kind == "alltoall":
            options["splits"] = self.splits[place]
        suffix = "_" if self.in_place and self.kind in ("allreduce", "broadcast") else ""
        return getattr(bps, f"{self.kind}_async{suffix}")(tensor, **options)

    def wanted(self):
        place, count = self.ranks.index(bps.rank()), len(self.ranks)
        if self.kind == "broadcast":
            return self.inputs[self.ranks.index(self.root)]
        if self.kind == "allgather":
            return np.concatenate(self.inputs)
        if self.kind == "alltoall":
            pairs = zip(self.inputs, self.splits, strict=True)
            return np.concatenate(
                [np.split(one, np.cumsum(splits))[place] for one, splits in pairs]
            )
        total = FOLDS[self.op](np.array(self.inputs, np.float64), 0)
        if self.op == bps.Average:
            total = total / count if self.dtype in FLOATS else total // count
        total = total if self.dtype in FLOATS else total.astype(np.int64).astype(self.dtype)
        return total if self.kind == "allreduce" else np.array_split(total, count)[place]

    def check(self, result):
        result, wanted = result[0] if self.kind == "alltoall" else result, self.wanted()
        assert (result.dtype, result.shape) == (self.dtype, wanted.shape), self.name
        is_rounded = self.op == bps.Average and self.dtype in FLOATS and "reduce" in self.kind
        tolerance = 2 * float(ml_dtypes.finfo(self.dtype).eps) if is_rounded else 0
        error = np.abs(result.astype(np.float64) - wanted.astype(np.float64))
        assert (error <= tolerance).all(), (self.name, self.kind, self.op, self.dtype, self.ranks)


def check_rows(random, name):
    table, width = int(2 ** random.uniform(0, 14)), random.integers(1, 20)
    ids = [random.integers(table, size=random.integers(3000)) for _ in range(bps.size())]
    rows = [random.integers(-9, 9, (len(own), width)).astype(np.float32) for own in ids]
    total = np.zeros((table, width), np.float32)
    np.add.at(total, np.concatenate(ids), np.concatenate(rows))
    merged, values = bps.push_pull_rows(ids[bps.rank()], rows[bps.rank()], table, False, name)
    np.testing.assert_array_equal(merged, np.unique(np.concatenate(ids)))
    np.testing.assert_array_equal(values, total[merged])


def check_random_operations(seed):
    shared, own = np.random.default_rng(seed), np.random.default_rng([seed, bps.rank()])
    checked = 0
    for batch in range(BATCHES):
        cases = [Case(shared, f"case {number}") for number in range(AT_ONCE)]
        cases = [case for case in own.permutation(cases) if bps.rank() in case.ranks]
        handles = [case.start() for case in cases]
        check_rows(shared, f"rows {batch}")
        for index in own.permutation(len(cases)):
            cases[index].check(bps.synchronize(handles[index]))
        checked += len(cases)
    return checked


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_operations_in_a_random_job(seed):
    random = np.random.default_rng([seed, 1])
    hosts = random.integers(1, 5)
    ranks = random.integers(1, 4 if hosts < 4 else 3, hosts).tolist()
    job = {
        "ranks": ranks if hosts > 1 else ranks[0] + 1,
        "servers": random.integers(4) if hosts > 1 else 0,
        "BYTEPS_IO_THREADS": random.integers(1, 4),
        "BYTEPS_SERVER_ENGINE_THREAD": random.integers(1, 4),
    }
    assert min(jobs.run(check_random_operations, seed, **job)) > BATCHES * AT_ONCE / 2
