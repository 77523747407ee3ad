"""Gathers, scatters, the other reductions, process sets and join(), against plain NumPy."""

import copy
import random
import resource
import time

import jobs
import ml_dtypes
import numpy as np
import pytest

import byteps_like
import byteps_like.numpy as bps

# With 7 columns: empty, small enough for a match request, one chunk, and many.
ROWS = (0, 1, 5, 700, 40_000)
REDUCTIONS = {
    bps.Sum: lambda each: np.sum(each, 0),
    bps.Average: lambda each: np.sum(each, 0) / len(each),
    bps.Min: lambda each: np.min(each, 0),
    bps.Max: lambda each: np.max(each, 0),
    bps.Product: lambda each: np.prod(each, 0),
}


def data(rank, rows, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact."""
    return np.random.default_rng([rank, rows]).integers(-2, 3, (rows, 7)).astype(dtype)


def same(result, wanted):
    np.testing.assert_array_equal(result, wanted, strict=True)


def reductions(ranks):
    for rows in ROWS:
        for op, reduce in REDUCTIONS.items():
            for dtype in (np.float32, np.int32, ml_dtypes.bfloat16):
                wanted = reduce([data(rank, rows, np.float64) for rank in ranks.ranks])
                wanted = (np.floor(wanted) if dtype is np.int32 else wanted).astype(dtype)
                own = data(bps.rank(), rows, dtype)
                whole = bps.allreduce(own, op=op, process_set=ranks)
                if dtype is ml_dtypes.bfloat16 and op == bps.Average:  # Each host rounds its part.
                    np.testing.assert_allclose(whole.astype(float), wanted.astype(float), atol=0.02)
                else:
                    same(whole.astype(float), wanted.astype(float))
                part = bps.reducescatter(own, op=op, process_set=ranks)
                same(part, np.array_split(whole, ranks.size())[ranks.rank()])
                same(own, data(bps.rank(), rows, dtype))


def scale_factors(ranks):
    options = {"op": bps.Sum, "process_set": ranks, "prescale_factor": 2, "postscale_factor": 1.5}
    for rows in ROWS:
        for dtype in (np.float16, np.float64, np.int64):
            wanted = (3 * sum(data(rank, rows) for rank in ranks.ranks)).astype(dtype)
            own = data(bps.rank(), rows, dtype)
            same(bps.allreduce(own, **options), wanted)
            part = np.array_split(wanted, ranks.size())[ranks.rank()]
            same(bps.reducescatter(own, **options), part)
            same(bps.synchronize(bps.grouped_reducescatter_async([own], **options))[0], part)
            copies = [own.copy() for _ in range(3)]
            bps.grouped_allreduce_(copies[:1], **options)
            bps.synchronize(bps.grouped_allreduce_async_(copies[1:], **options))
            same(np.stack(copies), np.stack([wanted] * 3))
            same(bps.allreduce_(own, **options), wanted)
    root, own = ranks.ranks[-1], np.full(ranks.size(), bps.rank() + 1 / 3)
    bps.synchronize(bps.broadcast_async_(own, root, process_set=ranks))
    same(own, np.full(ranks.size(), root + 1 / 3))
    rounded = bps.reducescatter(own, None, bps.Compression.fp16, bps.Max, ranks)
    same(rounded, own[:1].astype(np.float16).astype(np.float64))
    big = np.array([100, -100, 1], np.int8)
    same(
        bps.allreduce(big, op=bps.Max, postscale_factor=2.5, process_set=ranks),
        np.array([127, -128, 2], np.int8),
    )


def copies(ranks):
    own, members = bps.rank(), ranks.ranks
    for rows in ROWS:
        for lengths in (
            dict.fromkeys(members, rows),
            {rank: rows * (rank % 3) for rank in members},
            {rank: rows if rank == members[-1] else 1 for rank in members},
        ):
            wanted = np.concatenate([data(rank, lengths[rank], bool) for rank in members])
            same(bps.allgather(data(own, lengths[own], bool), process_set=ranks), wanted)
        for root in (members[0], members[-1]):
            tensor = data(own, rows)
            same(bps.broadcast(tensor, root, process_set=ranks), data(root, rows))
            same(tensor, data(own, rows))
            same(bps.broadcast_(tensor, root, process_set=ranks), data(root, rows))

        def block(source, target, rows=rows):
            return data(source * 10 + target, rows * ((source + 2 * target) % 3), np.complex64)

        sent, wanted = ([block(*(own, r)[::way]) for r in members] for way in (1, -1))
        result, lengths = bps.alltoall(np.concatenate(sent), list(map(len, sent)), None, ranks)
        same(result, np.concatenate(wanted))
        assert lengths.tolist() == list(map(len, wanted))
    evenly = bps.alltoall(np.repeat(members, 2) * 10 + own, process_set=ranks)
    assert evenly.tolist() == [own * 10 + rank for rank in members for _ in range(2)]
    assert bps.allgather(np.float64(own), process_set=ranks).tolist() == members
    assert bps.allgather(np.ones((2, 0)), process_set=ranks).shape == (2 * len(members), 0)
    assert bps.allgather_object("x" * own * 50_000, None, ranks) == [
        "x" * r * 50_000 for r in members
    ]
    assert bps.broadcast_object({own}, members[-1], process_set=ranks) == {members[-1]}


def all_at_once(sets):
    """Each rank starts the calls in its own order, with equal names in different sets."""
    own, calls = bps.rank(), []
    for ranks in sets:
        for rows in (3, 30_000, 30_001):
            each = [data(rank, rows * ranks.size()) for rank in ranks.ranks]
            pieces = [np.split(tensor, ranks.size())[ranks.rank()] for tensor in each]
            calls += [
                (bps.allreduce_async, {"op": bps.Max}, ranks, each, np.max(each, 0)),
                (bps.allgather_async, {}, ranks, each, np.concatenate(each)),
                (bps.reducescatter_async, {"op": bps.Sum}, ranks, each, sum(pieces)),
                (bps.alltoall_async, {}, ranks, each, np.concatenate(pieces)),
                (bps.broadcast_async, {"root_rank": ranks.ranks[0]}, ranks, each, each[0]),
            ]
    random.Random(own).shuffle(calls)
    handles = [
        start(each[ranks.rank()], name=f"{start.__name__}{len(each[0])}", process_set=ranks, **more)
        for start, more, ranks, each, _ in calls
    ]
    for handle, (start, *_, wanted) in zip(handles, calls, strict=True):
        result = bps.synchronize(handle)
        same(result[0] if start == bps.alltoall_async else result, wanted)


def joining():
    """Rank r has r + 1 batches."""
    own, size = bps.rank(), bps.size()
    for _ in range(2):
        for batch in range(own + 1):
            present = range(batch, size)
            for rows in (1, 40_000):
                each = [data(rank, rows) for rank in present]
                np.testing.assert_allclose(bps.allreduce(data(own, rows)), sum(each) / size, 1e-6)
                same(bps.allreduce(data(own, rows) + 3, op=bps.Min), np.min(each, 0) + 3)
                same(bps.allgather(data(own, rows)), np.concatenate(each))
                same(bps.broadcast(data(own, rows), size - 1), each[-1])
                part = bps.reducescatter(data(own, rows), op=bps.Sum)
                same(part, np.array_split(sum(each), size)[own])
            bps.barrier()
            assert bps.allgather_object(own) == [*[None] * batch, *present]
            if batch:
                with pytest.raises(byteps_like.MismatchError, match=r"rank 0, which has called j"):
                    bps.broadcast(np.ones(3), 0)
                with pytest.raises(byteps_like.MismatchError, match=r"has rows for rank \d"):
                    bps.alltoall(np.ones(size))
        assert bps.join(device=-1) == size - 1
        assert bps.allreduce(np.ones(1), op=bps.Sum) == size


def everything():
    size = bps.size()
    subsets = [range(size), range(0, size, 2), {size - 1, size // 3}, range(size // 2, size)]
    sets = [bps.ProcessSet(ranks) for ranks in sorted({tuple(sorted(ranks)) for ranks in subsets})]
    sets = [ranks for ranks in sets if ranks.included()]
    for ranks in sets:
        reductions(ranks)
        scale_factors(ranks)
        copies(ranks)
    all_at_once(sets)
    joining()


@pytest.mark.parametrize(
    ("ranks", "servers", "variables"),
    [
        (1, 0, {}),
        (3, 0, {"BYTEPS_IO_THREADS": 2}),
        ([1, 1, 1, 1], 2, {}),
        ([3, 1, 2], 1, {"BYTEPS_IO_THREADS": 2}),
        ([2, 1], 0, {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "tcp"}),
    ],
)
def test_every_collective_in_every_set(ranks, servers, variables):
    jobs.run(everything, ranks=ranks, servers=servers, **variables)


def bad_calls():
    own, tensor = bps.rank(), np.arange(5.0)
    busy = bps.allreduce_async(tensor.copy(), name=f"busy{own}.1")
    if own == 0:  # Refused calls do not count, so the unnamed ones below still pair up.
        for call, text in (
            (lambda: bps.allreduce_(tensor, op=bps.Adasum), "Adasum is not supported"),
            (lambda: bps.allreduce_(tensor, op="sum"), "op must be one of"),
            (lambda: bps.allreduce_(tensor, True, op=bps.Sum), "not both"),
            (lambda: bps.allreduce_(tensor, prescale_factor=np.nan), "not a finite number"),
            (lambda: bps.allreduce_(tensor, postscale_factor=None), "must be a number"),
            (lambda: bps.allreduce_(tensor, process_set=[0, 1]), "must be a ProcessSet"),
            (lambda: bps.allreduce_(tensor, process_set=bps.ProcessSet([1])), "without rank 0"),
            (lambda: bps.add_process_set([0, 2]), "cannot have rank 2"),
            (lambda: bps.add_process_set([0, 0]), "rank 0 twice"),
            (lambda: bps.add_process_set([]), "at least one rank"),
            (lambda: bps.broadcast_(tensor, 2), "the ranks are 0 to 1"),
            (lambda: bps.broadcast_(tensor, 1, None, bps.ProcessSet([0])), "not in the process"),
            (lambda: bps.alltoall(tensor), "5 rows, which 2 ranks cannot share"),
            (lambda: bps.alltoall(tensor, [2, 2]), r"splits \(2, 2\) do not add up"),
            (lambda: bps.alltoall(tensor, [6, -1]), "negative split"),
            (lambda: bps.alltoall(tensor, [5]), "1 splits for 2 ranks"),
            (lambda: bps.alltoall(tensor, []), "no splits"),
            (lambda: bps.alltoall(tensor, [2.5, 2.5]), "whole number"),
            (lambda: bps.reducescatter(1.0), "no dimension to split"),
            (lambda: bps.allgather(np.array(["a"])), "not a type of numbers"),
            (lambda: bps.grouped_allreduce_(tensor), "must be a list"),
            (lambda: bps.grouped_allreduce_([tensor, np.ones(2, bool)]), "has type bool"),
            (lambda: bps.grouped_allreduce_([tensor, np.ones(1)], name="busy0"), "is already in"),
        ):
            with pytest.raises(byteps_like.UsageError, match=text):
                call()
    bps.barrier()
    bps.synchronize(bps.allreduce_async(tensor, name=f"busy{1 - own}.1"))
    bps.synchronize(busy)
    for handle, text in (
        (bps.allgather_async(np.ones((own + 1, own + 2))), r"rank 0 has \(any, 2\), rank 1"),
        (
            bps.allreduce_async_(tensor, op=[bps.Min, bps.Max][own]),
            "a minimum, rank 1 has a max",
        ),
        (
            (bps.allgather_async, bps.reducescatter_async)[own](tensor.copy()),
            "rank 0 has an allgather",
        ),
    ):
        with pytest.raises(byteps_like.MismatchError, match=text):
            bps.synchronize(handle)
    with pytest.raises(byteps_like.UsageError, match="Rank 1 cannot pickle"):
        bps.allgather_object([0, lambda: 0][own])
    same(tensor, np.arange(5.0))
    results = bps.grouped_allreduce([tensor, np.int32([own])], name="busy0", op=bps.Sum)
    assert [result.tolist() for result in results] == [[0, 2, 4, 6, 8], [1]]
    assert bps.grouped_allreduce([]) == []
    first, second = bps.add_process_set([0]), bps.add_process_set([1, 0])
    assert (first.process_set_id, second.process_set_id, second.ranks) == (1, 2, [0, 1])
    assert copy.deepcopy([second, bps.global_process_set])[1] is bps.global_process_set
    assert [bps.remove_process_set(first) for _ in range(2)] == [True, False]
    assert (bps.cross_rank(), bps.cross_size()) == (own, 2)


def test_bad_calls_are_refused_and_change_nothing():
    jobs.run(bad_calls, ranks=[1, 1])


def repeated_gathers():
    tensor = np.full(32 << 20, bps.rank(), np.uint8)
    kept = bps.allgather(tensor)
    addresses, faults = set(), []
    for length in range(1, 7):
        addresses.add(bps.allgather(tensor[length * 1000 :]).ctypes.data)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    assert len(addresses) == 1 and kept.ctypes.data not in addresses
    assert faults[-1] - faults[0] < kept.nbytes // 4096, "each gather has paid for new pages"
    assert kept.sum(dtype=int) == len(tensor)


def test_large_gathers_reuse_memory_that_is_free():
    jobs.run(repeated_gathers)


def small_calls_together():
    def segments():
        with open("/proc/net/snmp") as file:
            names, values = (line.split() for line in file if line.startswith("Tcp:"))
        return int(values[names.index("OutSegs")])

    bps.barrier()
    before, tensors = segments(), [np.ones(4, np.float32)] * 200
    handles = bps.grouped_allgather_async(tensors), bps.grouped_allreduce_async(tensors)
    assert [len(bps.synchronize(handle)[-1]) for handle in handles] == [8, 4]
    return segments() - before


def test_gathers_and_sums_share_packets(netlab):
    assert max(jobs.run(small_calls_together, ranks=[1, 1], lab=netlab(2))) < 100


def one_trains_on():
    if bps.rank() == 1:
        for _ in range(40):
            time.sleep(0.1)
            bps.allreduce(np.ones(1))
    bps.join()


def one_of_a_set_leaves():
    if bps.rank() == 0:
        bps.allreduce(np.ones(1), name="for two", process_set=bps.ProcessSet([0, 2]))
    elif bps.rank() == 2:
        time.sleep(3)


def test_a_long_join_is_no_stall():
    jobs.run(one_trains_on, BYTEPS_STALL_WARNING=1, BYTEPS_STALL_TIMEOUT=2)


def test_only_members_of_a_set_are_missed():
    program = jobs.Program(one_of_a_set_leaves)
    with jobs.Process(
        [jobs.BPS, "run", "-np", 3, *program.command], {"BYTEPS_STALL_WARNING": 1}
    ) as job:
        jobs.all_fail_with([job], "for 1 of 2 ranks", "join()")
        assert "rank 1" not in job.output and "rank 2" in job.output
