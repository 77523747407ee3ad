"""On one machine, a thread that waits does its operation's work. That must change no result."""

import ctypes
import platform
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import numpy as np
import pytest

import byteps_like.numpy as bps
from byteps_like._ops.operations import Call, Exchange, Kind, start

LENGTHS = (1, 1000, 20_000, 300_000)  # With the match request, in a slot, and in chunks.


def sum_in_many_threads():
    def work(thread):
        for step in range(40):
            values = np.arange(LENGTHS[(thread + step) % len(LENGTHS)]) + step
            own, name = values + bps.rank(), f"thread {thread}"
            if (thread + step + bps.rank()) % 3:
                bps.push_pull_inplace(own, False, name)
            else:
                bps.synchronize(bps.byteps_push_pull(own, False, name))
            assert np.array_equal(own, bps.size() * values + sum(range(bps.size())))
        return step + 1

    with ThreadPoolExecutor(4) as pool:
        return work(4) + sum(pool.map(work, range(4)))


@pytest.mark.parametrize(("ranks", "io_threads"), [(2, 1), (3, 2)])
def test_callers_and_io_threads_take_turns(ranks, io_threads):
    assert jobs.run(sum_in_many_threads, ranks=ranks, BYTEPS_IO_THREADS=io_threads) == [200] * ranks


def sum_while_rounding_up():
    libm = ctypes.CDLL("libm.so.6")
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    tensors = [np.full(length, 2.0 ** (-30 * bps.rank()), np.float32) for length in LENGTHS * 10]
    assert libm.fesetround(upward) == 0
    sums = [bps.allreduce(tensor, op=bps.Sum) for tensor in tensors]
    return all((total == 1).all() for total in sums), libm.fegetround() == upward


def test_the_scripts_rounding_mode_changes_no_bit_and_is_kept():
    assert jobs.run(sum_while_rounding_up) == [(True, True)] * 2


def leave_before_the_wait():
    """Rank 0 is as if an exception had come between a blocking call's submission and its wait."""
    tensors = {name: np.ones(1, np.int32) for name in "abcd"}  # Some are matched on each rank.
    for name, tensor in tensors.items():
        operation = start(Call(Kind.ALLREDUCE), {name: Exchange(tensor)}, blocks=True)
        while bps.rank() == 0 and not operation.pendings[0].poll():
            time.sleep(0.01)
        operation.wait()
    return [tensor.item() for tensor in tensors.values()]


def test_a_blocking_call_that_is_never_awaited_still_ends():
    assert jobs.run(leave_before_the_wait) == [[2] * 4] * 2
