"""Weights that the servers hold, and that ranks change without waiting for each other."""

import sys
import time

import jobs
import numpy as np
import pytest

import byteps_like
import byteps_like.numpy as bps


def uneven_steps(flag):
    """Rank 0 takes all its steps before any other rank has taken one."""
    rank, size = bps.rank(), bps.size()
    weights = {"large": np.full((size, 100_003), 5, np.float32), "scalar": np.array(0)}
    shared = bps.AsyncWeights(weights)
    for _ in range(2):
        if rank != 0:
            jobs.wait_until(flag.exists, 60)
        before = weights["large"][rank, 0]
        for step in range(20 + rank):
            shared.add({"large": np.eye(size)[rank, :, None] * np.ones(100_003), "scalar": 1})
            assert (weights["large"][rank] == before + step + 1).all()
        flag.touch()
        bps.finish_async()
        assert (weights["large"] == 25 + np.arange(size)[:, None]).all()
        assert weights["scalar"] == sum(range(20, 20 + size))
        weights["large"][...], weights["scalar"][...] = 5, 0  # As from a checkpoint.

    with pytest.raises(byteps_like.UsageError, match='"scalar" is not among'):
        shared.add({"scalar": [1, 2]})
    if size > 1:
        bps.finish_async()
        for own, text in (
            ({"w": np.ones(1 + rank)}, 'type of "w"'),
            ({f"{rank}": np.ones(1)}, "names"),
        ):
            if rank == 0:
                bps.AsyncWeights(own)
            bps.barrier()
            if rank != 0:
                with pytest.raises(byteps_like.MismatchError, match=text):
                    bps.AsyncWeights(own)
        with pytest.raises(byteps_like.MismatchError, match="Rank 1 has not trained the same"):
            bps.finish_async()


@pytest.mark.parametrize(
    ("ranks", "servers"), [([2, 1], 2), ([1, 1, 1], 0), (2, 0), (1, 0)], ids=str
)
def test_no_rank_waits_and_each_change_counts_once(tmp_path, ranks, servers):
    jobs.run(uneven_steps, tmp_path / "flag", ranks=ranks, servers=servers, BYTEPS_IO_THREADS=2)


def leads():
    """How far this rank is ahead of the slow one, after each step. That one stops early."""
    rank, weights, found = bps.rank(), {"steps": np.zeros(2)}, []
    shared = bps.AsyncWeights(weights)
    for _ in range(10 if rank else 30):
        time.sleep(0.05 * rank)
        shared.add({"steps": np.eye(2)[rank]})
        if weights["steps"][1] < 10:
            found.append(weights["steps"][0] - weights["steps"][1])
    bps.finish_async()
    assert weights["steps"].tolist() == [30, 10]
    return max(found)


def test_staleness_is_bounded():
    assert jobs.run(leads, ranks=[1, 1], BYTEPS_ASYNC_STALENESS=2)[0] == 3


def shrink():
    """Rank 2 goes, and with it a member of the second weights' process set."""
    weights = {"steps": np.zeros(1)}
    shared = bps.AsyncWeights(weights)
    if bps.rank() != 1:
        bps.AsyncWeights({"other": np.zeros(1)}, bps.ProcessSet([0, 2]))
    shared.add({"steps": [1]})
    bps.suspend()
    assert weights["steps"] == 3
    if bps.rank() == 2:
        return None
    bps.resume(2, 0)
    for _ in range(5 + bps.rank()):
        shared.add({"steps": [1]})
    bps.finish_async()
    return weights["steps"].item()


def test_a_job_with_a_bound_on_staleness_can_change_its_size():
    assert jobs.run(shrink, ranks=[1, 1, 1], BYTEPS_ASYNC_STALENESS=1) == [14, 14, None]


def suspend_while_another_rank_ends():
    weights = {"steps": np.zeros(1)}
    shared = bps.AsyncWeights(weights)
    time.sleep(0.3 * bps.rank())
    shared.add({"steps": [1]})
    if bps.rank() == 0:
        bps.suspend()
        bps.resume(1, 0)
        return weights["steps"].item()
    return None


def test_a_rank_that_is_no_longer_wanted_may_just_end():
    assert jobs.run(suspend_while_another_rank_ends, ranks=[1, 1]) == [2, None]


def test_a_rank_that_takes_no_more_steps_is_named():
    script = """
import numpy as np, byteps_like.numpy as bps
bps.init()
shared = bps.AsyncWeights({"w": np.zeros(1)})
while bps.rank() == 0:
    shared.add({"w": [1]})
__import__("time").sleep(60)
"""
    with jobs.Job(2, BYTEPS_ASYNC_STALENESS=1, BYTEPS_STALL_TIMEOUT=2) as job:
        job.start_all([sys.executable, "-c", script])
        jobs.all_fail_with(job.workers[:1], "StallError: Rank 1 has taken no step")
