"""Runs one piece of work with byteps_like or with a peer, on the same lab."""

import json
import os
import shlex
import statistics
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jobs import Job, Process, wait_until
from netlab import INTERFACE

PATIENCE = 1800


@dataclass(frozen=True)
class Work:
    """What a case is depends on the task, which is a function of the script.

    For "sums" it is a list of tensor lengths in floats.
    """

    hosts: int
    cases: tuple
    rounds: tuple  # Timed, for each case.
    ranks_per_host: int = 1
    task: str = "sums"
    warm_up: int = 2
    script: str = "rank.py"


@dataclass(frozen=True)
class Timing:
    """Of one case. Each round counts with its slowest rank."""

    seconds: list
    cpu_seconds: float  # Of all processes, for one round.
    setting: str = ""

    @property
    def median(self):
        return statistics.median(self.seconds)


@contextmanager
def _prepared(work, library, python=sys.executable, **options):
    """Yields the ranks' command, and a function that reads their results."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "work")
        cases = [(c, r + work.warm_up) for c, r in zip(work.cases, work.rounds, strict=True)]
        file.write_text(json.dumps({"cases": cases, "task": work.task, **options}))

        def read(setting=""):
            ranks = [json.loads(path.read_text()) for path in Path(directory).glob("*.json")]
            assert len(ranks) == work.hosts * work.ranks_per_host
            timings = []
            for case in zip(*ranks, strict=True):
                rounds = list(zip(*case, strict=True))[work.warm_up :]
                seconds = [max(wall for wall, _ in each) for each in rounds]
                cpu = statistics.median(sum(cpu for _, cpu in each) for each in rounds)
                timings.append(Timing(seconds, cpu, setting))
            return timings

        yield [str(python), str(Path(__file__).with_name(work.script)), library, str(file)], read


def _best(runs):
    """For each case, the fastest of the settings that were tried."""
    return [min(case, key=lambda timing: timing.median) for case in zip(*runs, strict=True)]


def in_turns(turns, *contestants):
    """For work whose time follows the machine's changing state, which all then meet alike.

    A contestant is a list of runs, one for each setting. A setting's rounds of all turns count.
    """

    def pooled(timings):
        seconds = [each for timing in timings for each in timing.seconds]
        cpu = statistics.median(timing.cpu_seconds for timing in timings)
        return Timing(seconds, cpu, timings[0].setting)

    results = {run: [] for runs in contestants for run in runs}
    for _ in range(turns):
        for run, so_far in results.items():
            so_far.append(run())
    return [
        _best([[pooled(case) for case in zip(*results[run], strict=True)] for run in runs])
        for runs in contestants
    ]


def ours(lab, work, spares=0, library="ours", python=sys.executable, **options):
    """With the default settings. The servers' whole CPU time counts, start-up included."""
    with (
        _prepared(work, library, python, **options) as (command, read),
        Job(work.hosts, spares, lab) as job,
    ):
        job.start_all(command, work.ranks_per_host)
        for worker in job.workers:
            worker.succeed(PATIENCE)
        before = os.times()
        for server in job.servers:
            server.succeed()
        serving = sum(os.times()[2:4]) - sum(before[2:4])
        job.succeed()
        extra = serving / sum(rounds + work.warm_up for rounds in work.rounds)
        return [replace(timing, cpu_seconds=timing.cpu_seconds + extra) for timing in read()]


@contextmanager
def _congestion_control(lab, name):
    lab.use_congestion_control(name)
    try:
        yield
    finally:
        lab.use_congestion_control(None)


def gloo_once(lab, work, algorithm, **options):
    with _prepared(work, "gloo", **options) as (command, read), ExitStack() as stack:
        stack.enter_context(_congestion_control(lab, algorithm))
        size = work.hosts * work.ranks_per_host
        env = {"MASTER_ADDR": lab.address(0), "MASTER_PORT": 29500, "WORLD_SIZE": size}
        env["GLOO_SOCKET_IFNAME"] = INTERFACE
        ranks = [
            stack.enter_context(
                Process(command, env | {"RANK": rank}, lab.prefix(rank // work.ranks_per_host))
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.succeed(PATIENCE)
        return read(", ".join([algorithm, *(f"{key}={value}" for key, value in options.items())]))


def gloo_runs(lab, work):
    """CUBIC or BBR; one call or eight at once; DDP's buckets of 25 MB or of 4."""
    finer = {"bucket_mb": 4} if work.task == "steps" else {"pieces": 8}
    settings = [("cubic", {}), *[("cubic", finer)] * (work.task != "rows"), ("bbr", {})]
    return [partial(gloo_once, lab, work, algorithm, **options) for algorithm, options in settings]


def gloo(lab, work):
    return _best([run() for run in gloo_runs(lab, work)])


def _multi_worker_once(lab, work, algorithm, pack):
    with _prepared(work, "strategy", pack=pack) as (command, read), ExitStack() as stack:
        stack.enter_context(_congestion_control(lab, algorithm))
        cluster = {"worker": [f"{lab.address(host)}:29500" for host in range(work.hosts)]}
        ranks = []
        for host in range(work.hosts):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": host}})
            process = Process(command, {"TF_CONFIG": config}, lab.prefix(host))
            ranks.append(stack.enter_context(process))
        for process in ranks:
            process.succeed(PATIENCE)
        return read(f"{algorithm}, bytes_per_pack={pack}")


def multi_worker(lab, work):
    """TensorFlow's MultiWorkerMirroredStrategy: all gradients in one pack, or in several."""
    settings = [("cubic", 0), ("cubic", 1 << 20), ("bbr", 0)]
    return _best([_multi_worker_once(lab, work, *setting) for setting in settings])


def _horovod_once(lab, work, prefix, algorithm, pieces=1, fusion=0):
    with ExitStack() as stack:
        command, read = stack.enter_context(
            _prepared(work, "horovod", prefix / "bin/python", pieces=pieces)
        )
        stack.enter_context(_congestion_control(lab, algorithm))
        # mpiexec calls this in place of ssh.
        enter = Path(stack.enter_context(tempfile.TemporaryDirectory()), "enter")
        cases = "".join(
            f'{lab.address(host)}) shift; exec {shlex.join(lab.prefix(host))} sh -c "$*";;\n'
            for host in range(work.hosts)
        )
        enter.write_text(f'#!/bin/sh\n[ "$1" = -x ] && shift\ncase "$1" in\n{cases}esac\nexit 1\n')
        enter.chmod(0o755)
        hosts = ",".join(lab.address(host) for host in range(work.hosts))
        mpiexec = [prefix / "bin/mpiexec", "-launcher", "ssh", "-launcher-exec", enter]
        mpiexec += ["-iface", INTERFACE, "-hosts", hosts, "-n", work.hosts]
        env = {"MPIR_CVAR_NOLOCAL": 1, "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
        env |= {"FI_TCP_IFACE": INTERFACE, "HOROVOD_FUSION_THRESHOLD": fusion}
        stack.enter_context(Process([*mpiexec, *command], env, lab.prefix(0))).succeed(PATIENCE)
        return read(f"{algorithm}, " + (f"fusion={fusion}" if fusion else f"pieces={pieces}"))


def horovod(lab, work, prefix):
    """Over MPICH and TCP, from the conda environment at `prefix`.

    A sum is in one piece or in 64, with no copy for fusion. A step is with fusion or without.
    """
    other = ("cubic", 1, 128 << 20) if work.task == "steps" else ("cubic", 64)
    settings = [("cubic", 1), other, ("bbr", 1)]
    return _best([_horovod_once(lab, work, prefix, *setting) for setting in settings])


def _open_mpi_once(lab, work, algorithm, pieces):
    with _prepared(work, "openmpi", pieces=pieces) as (command, read):
        mpirun = ["mpirun.openmpi", "--allow-run-as-root", "-np", work.ranks_per_host]
        mpirun += ["--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader"]
        mpirun += ["--mca", "coll_tuned_use_dynamic_rules", 1]
        mpirun += ["--mca", "coll_tuned_allreduce_algorithm", algorithm]
        with Process([*mpirun, *command], prefix=lab.prefix(0)) as process:
            process.succeed(PATIENCE)
        return read(f"algorithm {algorithm}, pieces={pieces}")


def open_mpi_runs(lab, work):
    """Through shared memory: its own choice (0), a ring (4) or a segmented ring (5)."""
    settings = [(0, 1), (4, 1), (5, 1), (0, 64)]
    return [partial(_open_mpi_once, lab, work, *setting) for setting in settings]


def iperf3(lab, both_ways=False, streams=1):
    """Bytes each second that arrive from host 0 at host 1, or the mean of the two directions."""
    server = Process(["iperf3", "-s", "-1", "--forceflush"], prefix=lab.prefix(1))
    with server:
        wait_until(lambda: "listening" in server.output, 10)
        command = ["iperf3", "-c", lab.address(1), "-J", "-t", 3, "-O", 1, "-C", "cubic"]
        command += ["-P", streams, *["--bidir"] * both_ways]
        with Process(command, prefix=lab.prefix(0)) as client:
            end = json.loads(client.succeed(60))["end"]
    keys = ["sum_received", *["sum_received_bidir_reverse"] * both_ways]
    return statistics.mean(end[key]["bits_per_second"] for key in keys) / 8
