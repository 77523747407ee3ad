"""The sections of docs/scaling.md: what grows with the hosts, the tensors and the bytes."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from jobs import ROOT, Job, Program
from netlab import Cluster
from report import Table, size_text
from resources import memory_of
from speed import MIB

import byteps_like.numpy as bps

PAGE = ROOT / "docs/scaling.md"
PATIENCE = 900


def _usage(process):
    return memory_of(process.pid, "VmHWM"), process.num_threads(), process.num_fds()


def _exchange(tensors, floats, rounds, new_names, gate):
    """Checks every sum. Returns when it joined, its last round's time, and its resident memory."""
    joined, size, memory = time.time(), bps.size(), []
    table = np.empty((tensors, floats), np.float32)
    for number in range(rounds):
        table[:] = bps.rank() + number
        prefix = f"{number if new_names else ''}/layer"
        bps.barrier()
        began = time.perf_counter()
        handles = [bps.byteps_push_pull(row, False, f"{prefix}{i}") for i, row in enumerate(table)]
        for handle in handles:
            bps.synchronize(handle)
        seconds = time.perf_counter() - began
        assert table.min() == table.max() == size * (size - 1) / 2 + size * number
        memory.append(memory_of("self", "VmRSS"))
    print("done", flush=True)
    while not os.path.exists(gate):
        time.sleep(0.5)
    return joined, seconds, memory


def _run(hosts, ranks, spares, tensors, floats, rounds=3, new_names=False):
    """The start, a round, each role's worst usage, and the ranks' memory after each round."""
    with (
        Cluster(hosts + spares) as lab,
        Job(hosts, spares, lab, BYTEPS_JOB_TOKEN="scaling") as job,
        tempfile.TemporaryDirectory() as folder,
    ):
        program = Program(_exchange, tensors, floats, rounds, new_names, Path(folder, "go"))
        began = time.time()
        job.start_all(program.command, ranks)
        for worker in job.workers:
            worker.wait_for_output("done", ranks, PATIENCE)
        roles = {
            "rank": [rank for worker in job.workers for rank in worker.ranks()],
            "server": [psutil.Process(server.popen.pid) for server in job.servers],
            "scheduler": [psutil.Process(job.scheduler.popen.pid)],
        }
        usage = {role: np.max([*map(_usage, found)], 0) for role, found in roles.items()}
        usage["rank"][0] -= tensors * floats * 4 / MIB
        scheduling = sum(roles["scheduler"][0].cpu_times()[:2])
        Path(folder, "go").touch()
        job.succeed()
    joined, seconds, memory = zip(*program.results(), strict=True)
    return max(joined) - began, max(seconds), usage, scheduling, np.array(memory)


def _usage_texts(usage):
    return ["{:.0f} / {:.0f} / {:.0f}".format(*figures) for figures in usage.values()]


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
        start, _, usage, scheduling, _ = _run(count, ranks, spares, 4, MIB // 4)
        each = 1000 * start / (count * ranks + spares + 1)
        shape = f"{count} × {ranks} + {spares}"  # noqa: RUF001
        table.add(shape, f"{start:.1f}", f"{each:.0f}", *_usage_texts(usage), f"{scheduling:.2f}")
    return table


def tensors(options):
    table = Table(
        "In flight at once", "Start, s", "A round, ms", "Rank", "Server", "Scheduler", page=PAGE
    )
    cases = [(count, 256) for count in (1000, 10_000, 100_000)]
    for count, floats in (*cases, *((1, size * MIB // 4) for size in (10, 100, 1024))):
        start, seconds, usage, _, _ = _run(4, 1, 1, count, floats)
        label = f"{count:,} of {size_text(4 * floats)}"
        table.add(label, f"{start:.1f}", f"{seconds * 1000:,.0f}", *_usage_texts(usage))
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
    _, _, usage, _, memory = _run(2, 2, 1, 1000, 4, 1000, new_names=True)
    growth = max(memory[:, -1] - memory[:, 99])
    table.add("1,000,000", f"{growth:.1f}", table.judge("4", growth <= 4), *_usage_texts(usage))
    return table
