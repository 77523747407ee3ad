"""Sums that leave out zeros, and sums of rows."""

import jobs
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.numpy as bps

TYPES = ("f4", "f2", ml_dtypes.bfloat16, "f8", "i1", "i4", "i8")
LAYOUTS = pytest.mark.parametrize(
    ("ranks", "servers", "threads"), [([1, 1, 1], 2, 1), ([2, 1], 0, 2), (3, 0, 1)], ids=str
)


def patchy(seed, length, dtype):
    """Stretches of zeros and of values, of any length and in any place."""
    random = np.random.default_rng(seed)
    values = (random.normal(size=length) * 20).astype(dtype)
    if values.dtype.kind != "i":
        values[random.integers(length, size=30)] = [-0.0] * 28 + [np.nan, np.inf]
    kept, longest = np.zeros(length, bool), random.choice([3, 300, 30_000])
    density = random.choice([0, 0.01, 0.01, 0.3, 0.3, 1])
    for start in random.integers(length, size=int(density * 2 * length / longest)):
        kept[start : start + random.integers(longest)] = True
    return np.where(kept | (density == 1), values, np.zeros(1, dtype))


def whole_and_in_small_parts():
    """A tensor that travels with its match request is never packed, but has the same sum."""
    for case in range(28):
        dtype, length = TYPES[case % 7], 40_001 + 997 * case
        own = patchy([case, bps.rank()], length, dtype)
        options = {"op": (bps.Average, bps.Sum, bps.Min, bps.Product)[case % 4]}
        options |= {"prescale_factor": 0.5, "postscale_factor": 3} if case % 5 == 0 else {}
        parts = [bps.allreduce(part, **options) for part in np.array_split(own, length // 120)]
        wanted = np.concatenate(parts)
        assert bps.allreduce(own, **options).tobytes() == wanted.tobytes()
        mine = np.array_split(wanted, bps.size())[bps.rank()]
        assert bps.reducescatter(own, **options).tobytes() == mine.tobytes()
        assert bps.allreduce_(own, **options).tobytes() == wanted.tobytes()


def threshold():
    def of(rank):
        blocks = np.random.default_rng(rank).uniform(-1, 1, (1001, 256)).astype(np.float32)
        blocks[np.random.default_rng(rank).random(1001) < 0.9] *= 0.01
        blocks[7, 7], blocks[8, 8], blocks[9, 9] = np.nan, 0.0101, -0.0101
        return blocks

    for length in (100, 256 * 1000 + 3):
        kept = []
        for rank in range(bps.size()):
            blocks = of(rank)
            blocks.reshape(-1)[length:] = 0
            kept.append(np.where(np.abs(blocks).max(1, keepdims=True) <= 0.01, 0, blocks))
        own, lossy = of(bps.rank()).reshape(-1)[:length], bps.Compression.threshold(0.01)
        result = bps.allreduce(own, op=bps.Sum, compression=lossy)
        assert_allclose(result, np.sum(kept, 0).reshape(-1)[:length], 0, 1e-6)


def rows_of(rank, count, width, dtype):
    random = np.random.default_rng([rank, count])
    count *= rank != 1 or count > 10  # Some ranks have none.
    ids = np.minimum(random.zipf(1.2, count), 10**12) - 1
    return ids, random.integers(-3, 4, (count, *width)).astype(dtype)


def rows():
    size = bps.size()
    cases = [(0, (3,), "f4"), (5, (), "f8"), (30_000, (2, 5), "f4"), (900, (7,), "i4")]
    for count, width, dtype in [*cases, (40, (150_000,), "f4"), (20, (0,), "f4"), (20, (4,), "f2")]:
        everybody = [rows_of(rank, count, width, dtype) for rank in range(size)]
        all_ids, all_values = (np.concatenate(part) for part in zip(*everybody, strict=True))
        wanted_ids, places = np.unique(all_ids, return_inverse=True)
        total = np.zeros((len(wanted_ids), *width), dtype)
        np.add.at(total, places, all_values)
        ids, values = bps.push_pull_rows(*everybody[bps.rank()], 10**12, average=False)
        assert_array_equal(ids, wanted_ids, strict=True)
        assert_array_equal(values, total, strict=True)
        if dtype != "i4":
            _, mean = bps.push_pull_rows(*everybody[bps.rank()], 10**12, name="mean")
            assert_allclose(mean, total / size, 2e-3, 4e-3)
    assert bps.push_pull_rows([4], np.float16([60000]), 5)[1] == 60000
    assert bps.push_pull_rows([0], [1 / 3], 1, compression=bps.Compression.fp16)[1] != 1 / 3

    pair = bps.ProcessSet([0, size - 1])
    if pair.included():
        ids, values = bps.push_pull_rows([bps.rank()], [2.0], size, process_set=pair)
        assert (ids.tolist(), values.tolist()) == (pair.ranks, [1, 1])
    if bps.rank() == 0:
        assert bps.push_pull_rows([3, 3], [1.0, 2.0], 4, name="alone")[1] == 3 / size
    bps.join()

    for arguments, text in (
        (([5], [1.0], 5), "row id 5, which is outside its table of 5 rows"),
        (([-1], [1.0], 5), "row id -1"),
        (([1, 2], [1.0], 5), r"2 row ids for values of shape \(1,\)"),
        (([0.5], [1.0], 5), "whole numbers"),
        (([0], [1.0], "5"), "table's rows"),
        (([0], [100], 5), "could overflow"),
        (([0], [True], 5), "type bool"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            bps.push_pull_rows(*arguments)
    with pytest.raises(byteps_like.MismatchError, match=r"\(5, 2\).*\(6, 2\)"):
        bps.push_pull_rows([0], np.ones((1, 2)), 5 + min(bps.rank(), 1))


def everything():
    whole_and_in_small_parts()
    threshold()
    rows()


@LAYOUTS
def test_results_are_those_of_dense_sums(ranks, servers, threads):
    jobs.run(everything, ranks=ranks, servers=servers, BYTEPS_IO_THREADS=threads)


def test_rows_in_a_job_of_one():
    bps.init()
    try:
        ids, values = bps.push_pull_rows([7, 2, 7], [[1.0], [2.0], [4.0]], 8)
    finally:
        bps.shutdown()
    assert (ids.tolist(), values.tolist()) == ([2, 7], [[2], [5]])


def sparse_blocks():
    tensor = np.zeros((40_000, 256), np.float32)
    tensor[np.random.default_rng(bps.rank()).choice(40_000, 400, replace=False)] = 1
    return int(bps.push_pull_inplace(tensor, name="x").any(1).sum()) * 1024


def hot_rows():
    """The rows in use are the table's first."""
    ids = np.random.default_rng(bps.rank()).integers(8000, size=20_000)
    return bps.push_pull_rows(ids, np.ones((20_000, 128), np.float32), 10**9)[1].nbytes


@pytest.mark.parametrize("work", [sparse_blocks, hot_rows])
def test_a_worker_receives_only_what_is_not_zero_and_that_once(netlab, work):
    lab = netlab(6, 1000)
    (needed,) = set(jobs.run(work, ranks=[1, 1, 1], servers=3, lab=lab, BYTEPS_LOSSLESS="off"))
    traffic = np.array([lab.traffic(host) for host in range(6)])
    assert needed < traffic[:3].max(1).min() and traffic[:3].max() < 1.2 * needed + 100_000
    assert traffic[3:].max(1).min() > 0.8 * traffic[3:].max()
