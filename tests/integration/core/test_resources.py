"""Memory, descriptors and idle cost. The benchmark reports the figures; these guard the bounds."""

import os
import re
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import numpy as np
import pytest
from jobs import BPS, INIT, Job, Process, Program, all_fail_with, mebibytes

import byteps_like
import byteps_like.numpy as bps


def wake_ups():
    texts = [(task / "status").read_text() for task in Path("/proc/self/task").iterdir()]
    return sum(int(count) for text in texts for count in re.findall(r"switches:\s+(\d+)", text))


def use_and_measure():
    large = np.ones(256 << 20, np.uint8)
    before = mebibytes("VmRSS")
    if bps.rank() == 1:
        time.sleep(1)  # What the others have ready must not pile up anywhere meanwhile.
    bps.synchronize(bps.byteps_push_pull(large, False, "large"))
    peak = mebibytes("VmHWM") - before
    readings = []
    for phase, iterations in enumerate((1000, 10_000)):
        for number in range(iterations):
            bps.push_pull(large[: 100_000 if number % 2 else 100], False, f"{phase} {number}")
        readings.append((mebibytes("VmRSS"), len(os.listdir("/proc/self/fd"))))
    woken, cpu = wake_ups(), time.process_time()
    time.sleep(2)
    return peak, np.diff(readings, axis=0)[0], wake_ups() - woken, time.process_time() - cpu


@pytest.mark.parametrize("job", [{"ranks": 2}, {"ranks": [2, 1], "servers": 1}], ids=str)
def test_memory_is_small_and_flat_and_an_idle_rank_sleeps(job):
    for peak, (growth, descriptors), woken, cpu in jobs.run(use_and_measure, **job):
        assert peak < 64
        assert growth < 2
        assert descriptors == 0
        assert woken < 200
        assert cpu < 0.2


def own_switches():
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


def sum_beside_waiting_threads():
    """Returns the most that a waiting thread has slept, for each 100 ms and each 100 sums."""

    def wait(number):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        bps.push_pull(np.ones(1), name=f"late {number}")
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        sleeps = pool.map(wait, range(8)) if bps.rank() == 0 else None
        for _ in range(1000):
            bps.push_pull(np.ones(1), name="busy")
        return max(sleeps or pool.map(wait, range(8))) / ((time.monotonic() - began) / 0.1 + 10)


def test_a_completion_wakes_only_the_thread_that_waits_for_it():
    assert jobs.run(sum_beside_waiting_threads, ranks=[1, 1])[0] < 10


def come_last():
    """Returns the fewest context switches of a call that the other rank has already made."""
    switches = []
    for number in range(40):
        time.sleep(0.01 * bps.rank())
        before = own_switches()
        bps.push_pull(np.ones(1), name=str(number))
        switches.append(own_switches() - before)
    return min(switches)


def test_a_blocking_call_on_one_machine_needs_no_other_thread():
    assert jobs.run(come_last)[1] == 0


def gather_without_room():
    part = np.ones(100 << 20, np.uint8)
    bps.barrier()
    if bps.rank() == 1:
        limit = int(mebibytes("VmSize") + 50) << 20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with pytest.raises(byteps_like.Error, match=r"worker rank 1 .* has run out of memory"):
        bps.allgather(part)
    print("caught", flush=True)


def test_running_out_of_memory():
    program = Program(gather_without_room)
    with Process([BPS, "run", "-np", 2, *program.command]) as launcher:
        all_fail_with([launcher], "ulimit -v")
        assert launcher.output.count("caught") == 2


WITH_FEW_DESCRIPTORS = """
import os, resource, sys
import byteps_like.numpy as bps
if os.environ["BYTEPS_LOCAL_RANK"] == "2":
    limit = len(os.listdir("/proc/self/fd")) + int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
bps.init()
"""


@pytest.mark.parametrize("spare", range(1, 13))
def test_a_rank_runs_out_of_descriptors_at_any_point_of_its_start(spare):
    command = [BPS, "run", "-np", 4, sys.executable, "-c", WITH_FEW_DESCRIPTORS, spare]
    with Process(command, {"BYTEPS_IO_THREADS": 1}) as launcher:
        all_fail_with([launcher], "has run out of file descriptors", "Raise `ulimit -n`")


def test_the_scheduler_runs_out_of_descriptors():
    with Job(1, BYTEPS_FORCE_DISTRIBUTED=1) as job:
        job.start("scheduler", launcher=["prlimit", "--nofile=10", jobs.BPSLAUNCH])
        job.start("worker", INIT, BYTEPS_LOCAL_SIZE=6, BYTEPS_START_TIMEOUT=10)
        all_fail_with(job.roles[:1], "The scheduler has run out of file descriptors", "which is 10")
        all_fail_with(job.roles)
