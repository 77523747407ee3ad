"""The sections on CPU time and memory."""

import os
import re
import tempfile
import time
from pathlib import Path

import contestants
import numpy as np
import psutil
from contestants import MIB, WITHOUT_CODER, one_tensor
from jobs import Job, Program
from netlab import Cluster
from report import Table

import byteps_like.numpy as bps


def cpu(options):
    """Without the coder. Gloo's figure is that of the setting that takes the least CPU time."""
    table = Table("Set-up", "byteps_like, s/GB", "Gloo, s/GB", "Ratio", "At most")
    for hosts, ranks, mbit, rows in (
        (4, 1, 1000, {"n=4, k=0, 1 Gbit/s": 0, "n=k=4, 1 Gbit/s": 4}),
        (2, 1, None, {"2 hosts, no limit": 0}),
        (1, 2, None, {"2 ranks on one host": 0}),
    ):
        work, gigabytes = one_tensor(hosts, 64 * MIB, 12, ranks), hosts * ranks * 64 * MIB / 1e9
        with Cluster(hosts + max(rows.values()), mbit) as lab:
            gloo = min(run()[0].cpu_seconds for run in contestants.gloo_runs(lab, work))
            for label, spares in rows.items():
                (ours,) = contestants.ours(lab, work, spares, variables=WITHOUT_CODER)
                ratio = ours.cpu_seconds / gloo
                figures = ours.cpu_seconds / gigabytes, gloo / gigabytes, ratio
                table.add(label, *(f"{each:.2f}" for each in figures), table.judge(1, ratio <= 1))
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
    """Averages the same values on all ranks. They shrink as gradients do, so the coder works."""
    small = np.random.default_rng(0).standard_normal(MIB // 16, np.float32)
    values, large = small.copy(), np.tile(small, 256)
    directory = Path(directory, str(bps.rank()))
    for stage, tensor, iterations in (
        ("large", large, 10),
        ("early", small, 1000),
        ("late", small, 10000),
    ):
        for number in range(iterations):
            bps.synchronize(bps.byteps_push_pull(tensor, name=f"{stage}{number}"))
        for block in tensor.reshape(-1, len(values)):
            assert np.allclose(block, values, bps.size() * iterations * 2.0**-23, 0)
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
            Job(hosts, spares, lab, BYTEPS_FORCE_DISTRIBUTED=1, BYTEPS_LOSSLESS="on") as job,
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
