"""The sections on `bps run` and `bps plan`."""

import itertools
import json
import statistics
import subprocess
import sys
import time

import contestants
import jobs
from contestants import Timing, Work
from jobs import BPS, Job
from netlab import Cluster
from report import Table, rate_text, time_text
from sshlab import SshLab

PRINTS_START_TIME = [
    sys.executable,
    "-c",
    "import time, byteps_like.numpy as b; b.init(); print(time.time())",
]


def _seconds_until_started(began, output):
    return (
        max(float(line.split()[-1]) for line in output.splitlines() if "byteps" not in line) - began
    )


def start(options):
    """The time until the last rank returns from init(). By hand, all roles start without ssh."""
    table = Table("Hosts", "By hand, ms", "`bps run`, ms", "Added, s", "Under")
    with Cluster(8) as lab, SshLab(lab) as cluster:
        hosts, by_hand, launched = ",".join(f"host{host}" for host in range(8)), [], []
        for _ in range(7):
            began = time.time()
            with Job(8, 0, lab) as job:
                job.start_all(PRINTS_START_TIME).succeed()
                by_hand.append(
                    _seconds_until_started(began, "".join(w.output for w in job.workers))
                )
            began = time.time()
            launched.append(
                _seconds_until_started(
                    began, cluster.bps("run", "-H", hosts, *PRINTS_START_TIME).succeed()
                )
            )
    added = statistics.median(launched) - statistics.median(by_hand)
    timings = (time_text(Timing(seconds, 0)) for seconds in (by_hand, launched))
    table.add(8, *timings, f"{added:.2f}", table.judge("3", added < 3))
    return table


def server_start(options):
    """The time that a server takes to start, while the other roles are already waiting."""
    seconds = []
    for _ in range(7):
        with Job(2, 1) as job:
            job.start("scheduler")
            workers = [job.start("worker", PRINTS_START_TIME) for _ in range(2)]
            time.sleep(2)
            began = time.time()
            job.start("server")
            job.succeed()
            seconds.append(
                _seconds_until_started(began, "".join(worker.output for worker in workers))
            )
    table = Table("From a server's command until its job runs, ms", "Under")
    table.add(time_text(Timing(seconds, 0)), table.judge("1,000", max(seconds) < 1))
    return table


def _train(model_name):
    import runpy

    import torch

    import byteps_like.torch as bps

    if model_name == "MLP":
        layers = ((torch.nn.Linear(1024, 1024), torch.nn.Tanh()) for _ in range(8))
        model, batch = torch.nn.Sequential(*itertools.chain(*layers)), torch.randn(128, 1024)
    else:
        model = runpy.run_path(str(jobs.ROOT / "example/pytorch/models.py"))["resnet50"]()
        batch = torch.randn(2, 3, 128, 128)
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1e-4))
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    ends = []
    for _ in range(16):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return [end - before for before, end in itertools.pairwise(ends[3:])]


def threads(options):
    """Two ranks on this machine. The settings take turns, so that they meet the same noise."""
    table = Table("Model", "Settings", "Step, ms", "The default is slower by", "At most")
    settings = {
        "default": {},
        "1 thread, not pinned": {"BYTEPS_NUMA_ON": 0, "OMP_NUM_THREADS": 1},
        "2 threads, not pinned": {"OMP_NUM_THREADS": 2},
        "2 threads that do not spin": {"OMP_NUM_THREADS": 2, "OMP_WAIT_POLICY": "passive"},
        "1 thread, 2 I/O threads": {"BYTEPS_IO_THREADS": 2},
    }
    for model in ("MLP", "ResNet-50"):
        steps = {label: [] for label in settings}
        for _, (label, variables) in itertools.product(range(3), settings.items()):
            steps[label] += jobs.run(_train, model, **variables)[0]
        timings = {label: Timing(seconds, 0) for label, seconds in steps.items()}
        for label, timing in timings.items():
            loss = timings["default"].median / timing.median - 1
            verdict = [f"{loss:.1%}", table.judge("5%", loss <= 0.05)]
            table.add(
                model, label, time_text(timing), *(verdict if label != "default" else ["", ""])
            )
    return table


def plan(options):
    """An MLP whose layers sleep, as beside an accelerator. The peer's row is DDP on Gloo."""
    table = Table(
        "Link",
        "n",
        "k",
        "Layers",
        "Computing, ms",
        "Planned, ms",
        "Measured, ms",
        "Error",
        "At most",
    )
    for mbit, workers, spares, layers, pauses in (
        (500, 4, (None, 0, 2, 4), 8, 0.3),
        (500, 4, (0, 4), 8, 1.2),
        (250, 6, (0, 3), 16, 0.05),
        (1000, 3, (0, 3), 24, 0.6),
    ):
        width = 1024 if layers == 8 else 512
        work = Work(
            workers,
            ({"widths": (width,) * (layers + 1), "batch": 1, "pauses": pauses},),
            (5,),
            1,
            "steps",
        )
        with Cluster(2 * workers, mbit) as lab:
            compute = contestants.ours(lab, work, 0, "unwrapped")[0].median
            flags = {"workers": workers, "link": f"{mbit}Mbit", "compute": f"{compute}s"}
            flags["parameters"] = layers * width * (width + 1)
            words = [f"--{name}={value}" for name, value in flags.items()]
            planned = json.loads(
                subprocess.check_output([BPS, "plan", "--json", *words], timeout=60)
            )
            for k in spares:
                if k is None:
                    (timing,) = contestants.gloo_once(lab, work, "cubic", bucket_mb=4)
                else:
                    (timing,) = contestants.ours(lab, work, k)
                step = planned["all_reduce_seconds"] if k is None else planned["step_seconds"][k]
                error = step / timing.median - 1
                table.add(
                    rate_text(mbit),
                    workers,
                    "Gloo" if k is None else k,
                    layers,
                    f"{compute * 1000:.0f}",
                    f"{step * 1000:,.0f}",
                    time_text(timing),
                    f"{error:+.1%}",
                    table.judge("10%", abs(error) <= 0.1),
                )
    return table
