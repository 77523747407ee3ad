"""A training loop in which tests plant faults, and the commands that must find those faults."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import jobs
import numpy as np

import byteps_like.numpy as bps


def _burn(seconds):
    """Keep a CPU busy. Hashing releases the GIL, as a framework's kernels do."""
    block, end = bytes(1 << 18), time.monotonic() + seconds
    while time.monotonic() < end:
        hashlib.sha256(block)


def train(stop, size=1 << 16, compute=(0.05,), threads=0, last_step=None):
    """Step until the file `stop` exists, or until `last_step`. Returns the number of steps.

    A step of rank r takes `compute[r % len(compute)]` seconds. The rank sleeps for that time, or
    keeps `threads` threads busy.
    """
    for _ in range(threads - 1):
        threading.Thread(target=_burn, args=[jobs.WAIT_TIMEOUT], daemon=True).start()
    seconds = compute[bps.rank() % len(compute)]
    bps.broadcast(np.ones(size // 2, np.float32), 0, name="weights")
    step = 0
    while step != last_step:
        step += 1
        (_burn if threads else time.sleep)(seconds)
        gradients = {"fc.weight": np.ones(size // 4, np.float32), "fc.bias": np.ones(8, np.float32)}
        handles = [bps.byteps_push_pull(gradients[name], name=name) for name in gradients]
        assert all((bps.synchronize(handle) == 1).all() for handle in handles)
        if step == 2 and bps.rank() == 0:
            print("under way", flush=True)
        if bps.push_pull([float(Path(stop).exists())], name="stop")[0]:
            break
    return step


@contextmanager
def training(lab, folder, ranks, servers=0, variables=None, **work):
    """Start a recorded job, and yield it once it steps. After the block it must end well."""
    program = jobs.Program(train_with, folder / "stop", work)
    recorded = {"HOROVOD_TIMELINE": folder / "trace.json", "BYTEPS_JOB_TOKEN": "secret"}
    with jobs.Job(len(ranks), servers, lab, **recorded | (variables or {})) as job:
        job.start_all(program.command, ranks).workers[0].wait_for_output("under way")
        yield job
        (folder / "stop").touch()
        job.succeed()


def train_with(stop, work):
    return train(stop, **work)


def bps_json(*arguments, env=None, prefix=()):
    """Run a `bps` command with --json, and return its document."""
    with jobs.Process([jobs.BPS, *arguments, "--json"], env, prefix) as process:
        return json.loads(process.succeed().splitlines()[-1])


def status(job, interval=1.5, *options):
    prefix = job.lab.prefix(0) if job.lab else ()
    options = options or ("--timeout", 60)
    return bps_json("status", "--interval", interval, *options, env=job.variables, prefix=prefix)


def blamed(answer):
    """Map the kind of each finding to its culprit."""
    return {finding["kind"]: finding["culprit"] for finding in answer["findings"]}
