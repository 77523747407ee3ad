"""Memory and idle cost. The benchmark reports the figures; these tests guard the bounds."""

import os
import re
import time
from pathlib import Path

import jobs
import numpy as np
import pytest

import byteps_like.numpy as bps


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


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
    for phase, rounds in enumerate((1000, 10_000)):
        for number in range(rounds):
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
