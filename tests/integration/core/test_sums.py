"""The results of sums, in jobs of every shape."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import jobs
import ml_dtypes
import numpy as np
import pytest

import byteps_like
import byteps_like.numpy as bps

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.int64]
SMALL, LARGE = 5, 300_001  # One travels with its match request, the other in chunks.
THREADS = {"BYTEPS_IO_THREADS": 3, "BYTEPS_SERVER_ENGINE_THREAD": 4}

every_job = pytest.mark.parametrize(
    "job",
    [
        pytest.param({"ranks": 1}, id="one rank"),
        pytest.param({"ranks": 3}, id="one host"),
        pytest.param({"ranks": 2, **THREADS}, id="one host, threads"),
        pytest.param({"ranks": [1, 1, 1]}, id="hosts"),
        pytest.param({"ranks": [1, 1], "servers": 3}, id="only spares serve"),
        pytest.param({"ranks": [3, 1, 2], "servers": 1}, id="uneven hosts"),
        pytest.param({"ranks": [2, 2], "servers": 1, **THREADS}, id="hosts, threads"),
        pytest.param({"ranks": [2, 1], "servers": 2, "BYTEPS_ENABLE_IPC": 1}, id="one machine"),
    ],
)


def data_of(rank, dtype, length):
    generator = np.random.default_rng([rank, length])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, length, dtype, endpoint=True)
    return generator.standard_normal(length).astype(dtype)


def check_integers(dtype, length):
    inputs = np.stack([data_of(rank, dtype, length) for rank in range(bps.size())])
    total = bps.push_pull(inputs[bps.rank()], average=False, name="sum")
    np.testing.assert_array_equal(total, inputs.sum(axis=0, dtype=dtype), strict=True)
    # The sum itself may overflow, but that of the remainders cannot.
    quotients, remainders = np.divmod(inputs.astype(np.int64), bps.size())
    floor = (quotients.sum(axis=0) + remainders.sum(axis=0) // bps.size()).astype(dtype)
    np.testing.assert_array_equal(
        bps.push_pull(inputs[bps.rank()], name="mean"), floor, strict=True
    )


def check_floats(dtype, length, digest):
    inputs = np.stack([data_of(rank, dtype, length) for rank in range(bps.size())])
    exact = inputs.astype(np.float64)
    rounding = float(ml_dtypes.finfo(dtype).eps) * (1 if inputs.itemsize == 2 else bps.size())
    tolerance = rounding * (np.abs(exact).sum(axis=0) + 1e-3)
    for average, divisor in ((False, 1), (True, bps.size())):
        result = inputs[bps.rank()].copy()
        assert bps.synchronize(bps.byteps_push_pull(result, average, "floats")) is result
        error = np.abs(result.astype(np.float64) - exact.sum(axis=0) / divisor)
        assert (error <= tolerance / divisor).all(), (dtype, length, average)
        digest.update(result.tobytes())
        # The same values give the same bits by the path for small tensors.
        alone = bps.push_pull(inputs[bps.rank(), :SMALL], average, "head")
        assert alone.tobytes() == result[:SMALL].tobytes()


def check_special_values(length):
    for dtype in FLOATS:
        values = np.ones(length, dtype)
        if bps.rank() == bps.size() - 1:
            values[:3] = [np.nan, np.inf, -np.inf]
        result = bps.push_pull(values, name="special").astype(np.float64)
        np.testing.assert_array_equal(result[:4], [np.nan, np.inf, -np.inf, 1])
    assert (bps.push_pull(np.full(length, 60000, np.float16), name="large") == 60000).all()
    # Only the total must fit, not a host's part of it.
    signs = [1] * (bps.size() // 2) + [0] * (bps.size() % 2) + [-1] * (bps.size() // 2)
    values = np.full(length, 32768 * signs[bps.rank()], np.float16)
    assert (bps.push_pull(values, average=False, name="cancels") == 0).all()


def every_type_and_operation():
    digest = hashlib.sha256()
    for length in (SMALL, LARGE):
        for dtype in INTEGERS:
            check_integers(dtype, length)
        for dtype in FLOATS:
            check_floats(dtype, length, digest)
        check_special_values(length)
        for root in range(bps.size()):
            arrays = [data_of(bps.rank(), dtype, length) for dtype in (np.int8, np.float64)]
            bps.broadcast_parameters(arrays, root)
            for array in arrays:
                assert array.tobytes() == data_of(root, array.dtype.type, length).tobytes()
    return digest.hexdigest()


@every_job
def test_every_type_and_operation_gives_all_ranks_the_same_right_bits(job):
    assert len(set(jobs.run(every_type_and_operation, **job))) == 1


def test_neither_servers_nor_threads_change_a_bit():
    plain = jobs.run(every_type_and_operation, ranks=[2, 1, 2])
    assert jobs.run(every_type_and_operation, ranks=[2, 1, 2], servers=2, **THREADS) == plain


def sum_of_noise(length):
    return bps.push_pull(data_of(bps.rank(), np.float32, length), average=False, name="x")


@pytest.mark.parametrize("ranks", [4, [1, 1, 1, 1]])
def test_sums_are_in_rank_order(ranks):
    a, b, c, d = (data_of(rank, np.float32, LARGE) for rank in range(4))
    assert jobs.run(sum_of_noise, LARGE, ranks=ranks)[0].tobytes() == (((a + b) + c) + d).tobytes()


def twelve_tensors():
    rank, size = bps.rank(), bps.size()
    tensors = [np.empty(3_000_000, np.float32) for _ in range(12)]

    def submit(i):
        tensors[i].fill(i * 10 + rank)
        return bps.byteps_push_pull(tensors[i], False, f"t{i}", priority=i if rank % 2 else -i)

    for attempt in range(3):
        order = random.Random(attempt * 100 + rank).sample(range(12), 12)
        if attempt == 0:
            order = range(12) if rank % 2 else reversed(range(12))
        with ThreadPoolExecutor(1 if attempt == 0 else 4) as pool:
            list(pool.map(bps.synchronize, list(pool.map(submit, order))))
        for i, tensor in enumerate(tensors):
            assert (tensor == i * 10 * size + sum(range(size))).all()


@every_job
def test_orders_priorities_and_threads_may_differ(job):
    jobs.run(twelve_tensors, **job)


def one_rank_waits_for_its_last_tensor_first():
    tensors = {name: np.ones(4_000_000, np.float32) for name in "abc"}
    if bps.rank() == 0:
        handles = [bps.byteps_push_pull(tensors[name], False, name, priority=9) for name in "ab"]
        handles.append(bps.byteps_push_pull(tensors["c"], False, "c"))
        for handle in handles:
            bps.synchronize(handle)
    else:
        for name in "cba":
            bps.synchronize(bps.byteps_push_pull(tensors[name], False, name))
    assert all((tensor == bps.size()).all() for tensor in tensors.values())


@pytest.mark.parametrize("ranks", [2, [1, 1]])
def test_progress_never_depends_on_what_another_rank_has_yet_to_submit(ranks):
    jobs.run(one_rank_waits_for_its_last_tensor_first, ranks=ranks)


def many_at_once():
    generator = random.Random(0)
    lengths = [int(2 ** generator.uniform(0, 17)) for _ in range(1500)]
    order = random.Random(bps.rank()).sample(range(len(lengths)), len(lengths))
    tensors = [np.full(length, i + bps.rank(), np.int32) for i, length in enumerate(lengths)]
    for handle in [bps.byteps_push_pull(tensors[i], False, f"t{i}", 0, i % 5) for i in order]:
        bps.synchronize(handle)
    for i, tensor in enumerate(tensors):
        assert (tensor == i * bps.size() + sum(range(bps.size()))).all()


@every_job
def test_many_tensors_of_every_size_at_once(job):
    jobs.run(many_at_once, **job)


def urgent_behind_a_queue(pieces):
    bulk = np.split(np.ones(8 << 20, np.float32), pieces)
    queue = [bps.byteps_push_pull(tensor, name=f"bulk{i}") for i, tensor in enumerate(bulk)]
    bps.push_pull(np.zeros(1), name="the queue has its plans by now")
    bps.push_pull(np.ones(LARGE // 10, np.float32), name="urgent", priority=1)
    overtaken = sum(not bps.poll(handle) for handle in queue)
    for handle in queue:
        bps.synchronize(handle)
    return overtaken / pieces


@pytest.mark.parametrize(("pieces", "threads"), [(1, 1), (1024, 4)])
def test_an_urgent_tensor_overtakes_a_queue(netlab, pieces, threads):
    job = {"ranks": [1, 1], "lab": netlab(2, 50), "BYTEPS_IO_THREADS": threads}
    assert min(jobs.run(urgent_behind_a_queue, pieces, **job, BYTEPS_LOSSLESS="off")) > 0.6


def over_four_gibibytes():
    tensor = np.empty((4 << 30) + 12345, np.uint8)
    step = 251 << 16  # No power of two is a multiple of the period, so a wrapped offset shows.
    pattern = np.resize(np.arange(251, dtype=np.uint8), step)
    blocks = [tensor[start : start + step] for start in range(0, len(tensor), step)]
    for block in blocks:
        np.add(pattern[: len(block)], bps.rank(), out=block)
    bps.synchronize(bps.byteps_push_pull(tensor, False, "huge"))
    wanted = pattern * 2 + 1
    assert all(np.array_equal(block, wanted[: len(block)]) for block in blocks)


@pytest.mark.parametrize("job", [{"ranks": 2}, {"ranks": [1, 1], "servers": 1}], ids=str)
def test_a_tensor_over_four_gibibytes(job):
    jobs.run(over_four_gibibytes, **job)


def disagree():
    odd = bps.rank() == bps.size() - 1
    messages = []
    for length in (SMALL, LARGE):
        bystander = bps.push_pull_async(np.ones(LARGE), False, "bystander")
        for array, average in (
            (np.ones(length + odd), True),
            (np.ones((1, length) if odd else length), True),
            (np.ones(length, np.int64 if odd else np.float64), True),
            (np.ones(length), not odd),
        ):
            with pytest.raises(byteps_like.MismatchError) as error:
                bps.synchronize(bps.byteps_push_pull(array, average, "wëight"))
            assert (array == 1).all()
            messages.append(str(error.value))
        assert (bps.synchronize(bystander) == bps.size()).all()
    with pytest.raises(byteps_like.MismatchError) as error:
        bps.broadcast_parameters({"w": np.ones(3)}, root_rank=int(odd))
    assert bps.push_pull(np.ones(SMALL), False, "wëight")[0] == bps.size()
    return [*messages, str(error.value)]


@pytest.mark.parametrize("ranks", [3, [1, 1, 1], [1, 2]], ids=str)
def test_a_disagreement_fails_only_its_operation_and_names_both_sides(ranks):
    def message(aspect, most, last, name="wëight"):
        return (
            f'Ranks disagree on the {aspect} of "{name}": '
            f"rank 0 and 1 more have {most}, rank 2 has {last}."
        )

    wanted = []
    for length in (SMALL, LARGE):
        wanted += [
            message("shape", (length,), (length + 1,)),
            message("shape", (length,), (1, length)),
            message("type", "float64", "int64"),
            message("operation", "an average", "a sum"),
        ]
    roots = "a broadcast from rank 0", "a broadcast from rank 1"
    wanted.append(message("operation", *roots, "Parameter.w"))
    assert jobs.run(disagree, ranks=ranks) == [wanted] * 3
