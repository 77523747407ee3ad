"""The sections of docs/reference/scaling.md: how a job grows with its hosts and its tensors."""

import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from contestants import MIB
from jobs import ROOT, Job, Program
from netlab import Cluster
from programs import build
from ranks import noise
from report import Table, size_text
from resources import memory_of

import byteps_like.numpy as bps

PAGE = ROOT / "docs/reference/scaling.md"
TIMEOUT = 900


@dataclass
class Measurement:
    start_seconds: float  # From the first process's start until the last rank has left init().
    iteration_seconds: float  # The last iteration, on the slowest rank.
    usage: dict  # For a rank, a server and the scheduler: the worst MiB, threads and descriptors.
    scheduler_cpu_seconds: float
    memory: np.ndarray  # Resident MiB, with a row for each rank and a column for each iteration.

    def usage_cells(self):
        return ["{:.0f} / {:.0f} / {:.0f}".format(*figures) for figures in self.usage.values()]


def _usage(process):
    return memory_of(process.pid, "VmHWM"), process.num_threads(), process.num_fds()


def _exchange(tensors, floats, iterations, new_names, gate):
    """Runs on each rank: sums and checks the tensors, and then waits until the file `gate` exists.

    Returns the time at which it left init(), the seconds of its last iteration, and its resident
    memory after each iteration.
    """
    entered, size, memory = time.time(), bps.size(), []
    table = np.empty((tensors, floats), np.float32)
    for number in range(iterations):
        noise.fill(table, noise.factor_of(bps.rank(), number))
        prefix = f"{number if new_names else ''}/layer"
        bps.barrier()
        began = time.perf_counter()
        handles = [bps.byteps_push_pull(row, False, f"{prefix}{i}") for i, row in enumerate(table)]
        for handle in handles:
            bps.synchronize(handle)
        seconds = time.perf_counter() - began
        noise.check_sum(table, size, number)
        memory.append(memory_of("self", "VmRSS"))
    print("done", flush=True)
    while not os.path.exists(gate):
        time.sleep(0.5)
    return entered, seconds, memory


def _run(hosts, ranks, spares, tensors, floats, iterations=3, new_names=False):
    """Runs a job with `ranks` ranks on each host, and returns its Measurement."""
    with (
        Cluster(hosts + spares) as lab,
        Job(hosts, spares, lab, BYTEPS_JOB_TOKEN="scaling") as job,
        tempfile.TemporaryDirectory() as folder,
    ):
        program = Program(_exchange, tensors, floats, iterations, new_names, Path(folder, "go"))
        began = time.time()
        job.start_all(program.command, ranks)
        for worker in job.workers:
            worker.wait_for_output("done", ranks, TIMEOUT)
        roles = {
            "rank": [rank for worker in job.workers for rank in worker.ranks()],
            "server": [psutil.Process(server.popen.pid) for server in job.servers],
            "scheduler": [psutil.Process(job.scheduler.popen.pid)],
        }
        usage = {role: np.max([*map(_usage, found)], 0) for role, found in roles.items()}
        usage["rank"][0] -= tensors * floats * 4 / MIB
        scheduler_cpu_seconds = sum(roles["scheduler"][0].cpu_times()[:2])
        Path(folder, "go").touch()
        job.succeed()
    entered, seconds, memory = zip(*program.results(), strict=True)
    return Measurement(
        start_seconds=max(entered) - began,
        iteration_seconds=max(seconds),
        usage=usage,
        scheduler_cpu_seconds=scheduler_cpu_seconds,
        memory=np.array(memory),
    )


def hosts(options):
    headings = "Hosts × ranks + spares", "Start, s", "For each process, ms"  # noqa: RUF001
    table = Table(*headings, "Rank", "Server", "Scheduler", "Its CPU, s", page=PAGE)
    for count, ranks, spares in (
        (2, 1, 1),
        (12, 1, 4),
        (12, 4, 4),
        (24, 1, 4),
        (128, 1, 4),
        (240, 1, 4),
    ):
        measured = _run(count, ranks, spares, tensors=4, floats=MIB // 4)
        start, cpu = measured.start_seconds, measured.scheduler_cpu_seconds
        each = 1000 * start / (count * ranks + spares + 1)
        shape = f"{count} × {ranks} + {spares}"  # noqa: RUF001
        table.add(shape, f"{start:.1f}", f"{each:.0f}", *measured.usage_cells(), f"{cpu:.2f}")
    return table


def briefings(options):
    """The bytes grow in a line or a parabola. CPU time follows the members, and then the bytes."""
    program, sizes, largest = build("roster"), np.array([128, 256, 512]), 4096

    def measure(size):
        return json.loads(subprocess.check_output([program, str(size)], timeout=TIMEOUT))

    runs = [[measure(size) for _ in range(3)] for size in sizes]
    figures = {
        name: [np.median([run[name] for run in repeats]) for repeats in runs] for name in runs[0][0]
    }
    for name, degree in (("largest", 1), ("whole", 1), ("total", 2)):
        figures[name].append(np.polyval(np.polyfit(sizes, figures[name], degree), largest))
    figures["registering"].append(figures["registering"][-1] * largest / sizes[-1])
    causes = np.array([[*sizes, largest], figures["total"]]).T
    costs = np.linalg.lstsq(causes[:-1], figures["briefing"], rcond=None)[0]
    figures["briefing"].append(causes[-1] @ costs)
    headings = "Hosts", "Largest briefing", "Whole roster", "All briefings"
    table = Table(*headings, "CPU time to register, s", "To brief, s", page=PAGE)
    for row, label in enumerate((*sizes, f"{largest:,}, projected")):
        amounts = (size_text(round(figures[name][row])) for name in ("largest", "whole", "total"))
        times = (f"{figures[name][row]:.2f}" for name in ("registering", "briefing"))
        table.add(label, *amounts, *times)
    return table


def tensors(options):
    table = Table(
        "In flight at once",
        "Start, s",
        "An iteration, ms",
        "Rank",
        "Server",
        "Scheduler",
        page=PAGE,
    )
    cases = [(count, 256) for count in (1000, 10_000, 100_000)]
    for count, floats in (*cases, *((1, size * MIB // 4) for size in (10, 100, 1024))):
        measured = _run(hosts=4, ranks=1, spares=1, tensors=count, floats=floats)
        start, seconds = measured.start_seconds, measured.iteration_seconds
        label = f"{count:,} of {size_text(4 * floats)}"
        table.add(label, f"{start:.1f}", f"{seconds * 1000:,.0f}", *measured.usage_cells())
    return table


def names(options):
    table = Table(
        "Operations",
        "A rank's growth after the first tenth, MiB",
        "At most",
        "Rank",
        "Server",
        "Scheduler",
        page=PAGE,
    )
    measured = _run(
        hosts=2, ranks=2, spares=1, tensors=1000, floats=4, iterations=1000, new_names=True
    )
    growth = max(measured.memory[:, -1] - measured.memory[:, 99])
    table.add("1,000,000", f"{growth:.1f}", table.judge("4", growth <= 4), *measured.usage_cells())
    return table
