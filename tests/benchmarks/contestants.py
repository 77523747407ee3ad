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

from jobs import MXNET_PYTHON, Job, Process, wait_until
from netlab import INTERFACE

RUN_TIMEOUT = 1800
MIB = 1 << 20
MLP = {"widths": (1024, 2048, 2048, 1024, 256), "batch": 8}  # 35 MB
WITHOUT_CODER = {"BYTEPS_LOSSLESS": "off"}


@dataclass(frozen=True)
class Work:
    """What every contestant is to do: run each case of a task for some iterations.

    `task` names a function of `script`, in the folder `ranks`. That function says what a case is.
    """

    hosts: int
    cases: tuple
    iterations: tuple  # For each case, the number that is timed. The warm-up comes before them.
    ranks_per_host: int = 1
    task: str = "sums"
    warm_up: int = 2
    script: str = "rank_torch.py"


def one_tensor(hosts, size, iterations, ranks_per_host=1):
    """Returns the work of summing `size` bytes of random bits."""
    return Work(hosts, ([size // 4],), (iterations,), ranks_per_host)


def each_of(hosts, task, cases, iterations, **options):
    """Returns the work of running each case for the same number of iterations."""
    return Work(hosts, tuple(cases), (iterations,) * len(cases), task=task, **options)


@dataclass(frozen=True)
class Timing:
    """The times of one case. An iteration's time is that of its slowest rank."""

    seconds: list
    cpu_seconds: float  # Of all processes, for one iteration.
    setting: str = ""

    @property
    def median(self):
        return statistics.median(self.seconds)


@contextmanager
def _prepared(work, library, python=sys.executable, **options):
    """Yields the ranks' command, and a function that reads their results."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "work")
        cases = [(c, r + work.warm_up) for c, r in zip(work.cases, work.iterations, strict=True)]
        file.write_text(json.dumps({"cases": cases, "task": work.task, **options}))

        def read(setting=""):
            ranks = [json.loads(path.read_text()) for path in Path(directory).glob("*.json")]
            assert len(ranks) == work.hosts * work.ranks_per_host
            timings = []
            for case in zip(*ranks, strict=True):
                iterations = list(zip(*case, strict=True))[work.warm_up :]
                seconds = [max(wall for wall, _ in each) for each in iterations]
                cpu = statistics.median(sum(cpu for _, cpu in each) for each in iterations)
                timings.append(Timing(seconds, cpu, setting))
            return timings

        script = Path(__file__).with_name("ranks") / work.script
        yield [str(python), str(script), library, str(file)], read


def _best(runs):
    """For each case, the fastest of the settings that were tried."""
    return [min(case, key=lambda timing: timing.median) for case in zip(*runs, strict=True)]


def in_turns(turns, *contestants):
    """Lets the contestants take turns, so that changes in the machine's state affect all alike.

    A contestant is a list of runs, one for each setting. A setting's iterations from all turns
    are pooled. Returns each contestant's best timing for each case.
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


def ours(lab, work, spares=0, library="ours", python=sys.executable, variables=None, **options):
    """Times byteps_like with its default settings, but for `variables`.

    The servers' CPU time includes their start.
    """
    with (
        _prepared(work, library, python, **options) as (command, read),
        Job(work.hosts, spares, lab, **(variables or {})) as job,
    ):
        job.start_all(command, work.ranks_per_host)
        for worker in job.workers:
            worker.succeed(RUN_TIMEOUT)
        before = os.times()
        for server in job.servers:
            server.succeed()
        serving = sum(os.times()[2:4]) - sum(before[2:4])
        if work.hosts > 1:  # A single worker needs no scheduler, which waits out its timeout.
            job.succeed()
        extra = serving / sum(iterations + work.warm_up for iterations in work.iterations)
        return [replace(timing, cpu_seconds=timing.cpu_seconds + extra) for timing in read()]


@contextmanager
def _congestion_control(lab, name):
    lab.use_congestion_control(name)
    try:
        yield
    finally:
        lab.use_congestion_control(None)


def _peer_rank(lab, host, command, variables):
    """Starts a rank in a session of its own, as ours are. Linux may share the cores by session."""
    return Process(["setsid", *command], variables, lab.prefix(host))


def gloo_once(lab, work, algorithm, **options):
    with _prepared(work, "gloo", **options) as (command, read), ExitStack() as stack:
        stack.enter_context(_congestion_control(lab, algorithm))
        size = work.hosts * work.ranks_per_host
        env = {"MASTER_ADDR": lab.address(0), "MASTER_PORT": 29500, "WORLD_SIZE": size}
        env["GLOO_SOCKET_IFNAME"] = INTERFACE
        ranks = [
            stack.enter_context(
                _peer_rank(lab, rank // work.ranks_per_host, command, env | {"RANK": rank})
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.succeed(RUN_TIMEOUT)
        return read(", ".join([algorithm, *(f"{key}={value}" for key, value in options.items())]))


def _finer(work):
    return {"bucket_mb": 4} if work.task == "steps" else {"pieces": 8}


def gloo_runs(lab, work, tries_bbr=True):
    """Returns Gloo's settings to try: CUBIC or BBR, 1 or 8 calls, and buckets of 25 or 4 MB."""
    settings = [("cubic", {}), *[("cubic", _finer(work))] * (work.task != "rows")]
    settings += [("bbr", {})] * tries_bbr
    return [partial(gloo_once, lab, work, algorithm, **options) for algorithm, options in settings]


def gloo(lab, work, tries_bbr=True):
    return _best([run() for run in gloo_runs(lab, work, tries_bbr)])


def lossy_gloo(lab, work):
    """Times Gloo with DDP's hook that rounds gradients to bfloat16, with its finer setting."""
    return gloo_once(lab, work, "cubic", hook="bf16", **_finer(work))


def _multi_worker_once(lab, work, algorithm, pack):
    with _prepared(work, "strategy", pack=pack) as (command, read), ExitStack() as stack:
        stack.enter_context(_congestion_control(lab, algorithm))
        cluster = {"worker": [f"{lab.address(host)}:29500" for host in range(work.hosts)]}
        ranks = []
        for host in range(work.hosts):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": host}})
            process = _peer_rank(lab, host, command, {"TF_CONFIG": config})
            ranks.append(stack.enter_context(process))
        for process in ranks:
            process.succeed(RUN_TIMEOUT)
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
        stack.enter_context(Process([*mpiexec, *command], env, lab.prefix(0))).succeed(RUN_TIMEOUT)
        return read(f"{algorithm}, " + (f"fusion={fusion}" if fusion else f"pieces={pieces}"))


def horovod(lab, work, prefix):
    """Times Horovod over MPICH and TCP, from the conda environment at `prefix`.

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
            process.succeed(RUN_TIMEOUT)
        return read(f"algorithm {algorithm}, pieces={pieces}")


def open_mpi_runs(lab, work):
    """Returns Open MPI's algorithms to try: its choice (0), a ring (4), a segmented ring (5)."""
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


def ps_lite(lab, work, spares, threads):
    """Times MXNet's dist_sync, whose roles all run the script. `threads` is for its operators."""
    variables = {"DMLC_INTERFACE": INTERFACE, "OMP_NUM_THREADS": threads}
    with (
        _prepared(work, "ps-lite", MXNET_PYTHON) as (command, read),
        _congestion_control(lab, "cubic"),
        Job(work.hosts, spares, lab, **variables) as job,
    ):
        for worker in job.start_all(command, launcher=["setsid"]).workers:
            worker.succeed(RUN_TIMEOUT)
        return read(f"OMP_NUM_THREADS={threads}")
