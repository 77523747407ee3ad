"""A recorded job whose tensors overlap, and have names that are awkward in HTML and JSON."""

import os
import time

import numpy as np
import pytest
from jobs import Job, Program
from planted import bps_json

import byteps_like.numpy as bps
from byteps_like import UsageError

NAMES = ["</script><script>document.title='x'</script>", "<img src=x> \"'&amp;", "a\0\x1b\n\u202eé"]


def overlapping(trace):
    with pytest.raises(UsageError, match="start_timeline"):
        bps.start_timeline("/proc/nowhere/trace.json")
    bps.push_pull([1.0], name="before")
    bps.start_timeline(trace, mark_cycles=True)
    for _ in range(8):
        time.sleep(0.03 * (1 + bps.rank()))
        tensors = {name: np.ones(20_000 << index, np.float32) for index, name in enumerate(NAMES)}
        handles = [bps.byteps_push_pull(tensors[name], name=name) for name in NAMES]
        assert all((bps.synchronize(handle) == 1).all() for handle in handles)
    bps.stop_timeline()
    bps.push_pull([1.0], name="after")


def record(folder):
    """Runs three workers and a server, and returns the job's own trace and `bps timeline`'s JSON.

    With root, the second worker's clock is a day ahead.
    """
    trace = folder / "trace.json"
    program = Program(overlapping, trace)
    ahead = ["unshare", "--time", "--monotonic", "86400", "--fork"] * (os.geteuid() == 0)
    with Job(3, 1, HOROVOD_TIMELINE="DYNAMIC") as job:
        job.start("scheduler")
        job.start("server")
        for worker in range(3):
            job.start("worker", [*ahead * (worker == 1), *program.command], DMLC_WORKER_ID=worker)
        job.succeed()
    return trace, bps_json("timeline", trace)
