"""The sections on CPU time and memory."""

import os
import re
import tempfile
import time
from pathlib import Path

import contestants
import numpy as np
import psutil
from jobs import Job, Program
from netlab import Cluster
from report import Table
from speed import MIB, one_tensor

import byteps_like.numpy as bps


def cpu(options):
    table = Table("Set-up", "byteps_like, s/GB", "Gloo, s/GB")
    for label, hosts, ranks, spares, mbit in (
        ("n=4, k=0, 1 Gbit/s", 4, 1, 0, 1000),
        ("n=k=4, 1 Gbit/s", 4, 1, 4, 1000),
        ("2 hosts, no limit", 2, 1, 0, None),
        ("2 ranks on one host", 1, 2, 0, None),
    ):
        work = one_tensor(hosts, 64 * MIB, 12, ranks)
        with Cluster(hosts + spares, mbit) as lab:
            timings = contestants.ours(lab, work, spares) + contestants.gloo(lab, work)
        gigabytes = hosts * ranks * 64 * MIB / 1e9
        table.add(label, *(f"{timing.cpu_seconds / gigabytes:.2f}" for timing in timings))
    return table


def memory_of(pid, field):
    """In MiB. VmHWM is the most that was ever resident, shared memory included."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def pause(directory, stage):
    """Stand still until the benchmark has taken its readings."""
    bps.push_pull(np.zeros(0), name="barrier")
    print(stage, flush=True)
    with open(Path(directory, stage)) as gate:  # Opening a pipe blocks until its other end opens.
        gate.read()


def load_then_rest(directory):
    large, small = np.ones(16 * MIB, np.float32), np.ones(MIB // 16, np.float32)
    directory = Path(directory, str(bps.rank()))
    for stage, tensor, rounds in (
        ("large", large, 10),
        ("early", small, 1000),
        ("late", small, 10000),
    ):
        for number in range(rounds):
            bps.synchronize(bps.byteps_push_pull(tensor, name=f"{stage}{number}"))
        assert tensor.min() == tensor.max() == 1
        pause(directory, stage)


def _cpu_seconds(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _idle_share(processes):
    before = [_cpu_seconds(process) for process in processes]
    time.sleep(10)
    return max(_cpu_seconds(p) - start for p, start in zip(processes, before, strict=True)) / 10


def _readings(job, ranks, gates):
    """For each stage, every process's peak and current memory. Then the idle cost."""
    readings = {}
    for stage in ("large", "early", "late"):
        for worker in job.workers:
            worker.wait_for_output(stage, ranks)
        workers = [child for worker in job.workers for child in worker.family()[1:]]
        others = [psutil.Process(role.popen.pid) for role in job.roles]
        # A rank's own tensor is not the product's.
        peaks = [memory_of(p.pid, "VmHWM") - 64 for p in workers]
        readings[stage] = (
            max(peaks + [memory_of(p.pid, "VmHWM") for p in others]),
            np.array([memory_of(p.pid, "VmRSS") for p in workers + others]),
        )
        if stage == "late":
            idle = _idle_share(workers + others)
        for gate in gates.glob(f"*/{stage}"):
            gate.write_text("")
    return readings["late"][0], max(readings["late"][1] - readings["early"][1]), idle


def memory(options):
    table = Table(
        "Set-up", "Peak, MiB (at most 256)", "Growth, MiB (at most 4)", "Idle, of a core (under 1%)"
    )
    for hosts, ranks, spares in ((1, 4, 0), (2, 2, 1), (4, 1, 1), (12, 1, 1)):
        with (
            Cluster(hosts + spares) as lab,
            Job(hosts, spares, lab, BYTEPS_FORCE_DISTRIBUTED=1) as job,
        ):
            gates = Path(job.enter_context(tempfile.TemporaryDirectory()))
            for rank in range(hosts * ranks):
                (gates / str(rank)).mkdir()
                for stage in ("large", "early", "late"):
                    os.mkfifo(gates / str(rank) / stage)
            program = Program(load_then_rest, gates)
            peak, growth, idle = _readings(job.start_all(program.command, ranks), ranks, gates)
            job.succeed()
        table.add(
            f"n={hosts}, k={spares}, {ranks} on each host",
            table.judge(f"{peak:.0f}", peak <= 2 * 64 + 128),
            table.judge(f"{growth:.1f}", growth <= 4),
            table.judge(f"{idle:.2%}", idle < 0.01),
        )
    return table
