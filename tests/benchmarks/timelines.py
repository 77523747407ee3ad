"""The section on what recording costs."""

import os
import tempfile
import time
from statistics import median

import jobs
import numpy as np
from contestants import Timing
from netlab import Cluster
from ranks import noise
from report import Table, time_text

import byteps_like.numpy as bps
from byteps_like._job.state import job

PAIRS = 30


def alternate(folder, sizes, steps, width):
    """Times steps with recording off and on in turn, and returns the two lists of seconds.

    It calls the core directly, since stop_timeline() would merge a trace between the turns.
    """
    tensors = {f"layer{i}.weight": noise.floats(size) for i, size in enumerate(sizes)}
    matrix = np.ones((width, width), np.float32)
    seconds = {False: [], True: []}
    for turn in range(2 * PAIRS + 2):
        is_on = turn % 4 in (1, 2)
        if is_on:
            job.node.record(os.fsencode(folder), 0, 1 << 62)
        time.sleep(0.02)
        bps.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            matrix @ matrix
            for handle in [bps.byteps_push_pull(tensors[name], name=name) for name in tensors]:
                bps.synchronize(handle)
        seconds[is_on].append((time.perf_counter() - began) / steps)
        job.node.stop_recording()
    for tensor in tensors.values():  # Averaging two equal values changes no bit.
        noise.check(tensor, 1, 2)
    return seconds[False][1:], seconds[True][1:]


def timeline(options):
    table = Table("A step", "Off, ms", "On, ms", "Cost", "At most")
    for name, *work in (
        ("One tensor of 4 bytes", [1], 2000, 1),
        ("200 tensors of 1 KiB", [256] * 200, 50, 1),
        ("A product of matrices, and 40 tensors of 10 MiB in all", [256, 1 << 17] * 20, 10, 700),
    ):
        with Cluster(2) as lab, tempfile.TemporaryDirectory() as folder:
            (off, on), _ = jobs.run(alternate, folder, *work, ranks=[1, 1], lab=lab)
        cost = median(a / b for a, b in zip(on, off, strict=True)) - 1
        times = (time_text(Timing(seconds, 0)) for seconds in (off, on))
        table.add(name, *times, f"{cost:.1%}", table.judge("3%", cost < 0.03))
    return table
