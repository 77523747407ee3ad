"""Starts real jobs for tests and benchmarks, on loopback or on netlab hosts."""

import inspect
import os
import pickle
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
BPS = str(Path(sysconfig.get_path("scripts"), "bps"))
BPSLAUNCH = str(Path(sysconfig.get_path("scripts"), "bpslaunch"))
MXNET_PYTHON = Path(os.environ.get("MXNET_PYTHON", ROOT / ".venv/mxnet/bin/python"))
INIT = [sys.executable, "-c", "import byteps_like.numpy as bps; bps.init()"]
PATIENCE = 480  # Beside other tests, a job takes up to four times as long as alone.


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def all_fail_with(roles, *texts, seconds=60):
    for role in roles:
        assert role.wait(seconds) != 0, role.output
        for text in texts:
            assert text in role.output, role.output


class Process:
    """A command with its output in a file. Leaving the block kills it and its descendants."""

    def __init__(self, command, env=None, prefix=()):
        # Unbuffered, ranks that share the file would mix their lines.
        unwanted = ("DMLC_", "BYTEPS_", "FI_", "IBV_", "RDMAV_", "PYTHONUNBUFFERED")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        given = {name: str(value) for name, value in (env or {}).items() if value is not None}
        self._directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._directory.name)
        self._log = self.directory / "output"
        self.command = [*prefix, *map(str, command)]
        with self._log.open("wb") as log:
            self.popen = subprocess.Popen(
                self.command,
                env=inherited | given,
                cwd=self._directory.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, seconds=PATIENCE):
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.command} runs after {seconds} s:\n{self.output}") from None

    def wait_for_output(self, text, count=1, seconds=PATIENCE):
        wait_until(
            lambda: self.output.count(text) >= count or self.popen.poll() is not None, seconds
        )
        assert self.output.count(text) >= count, self.output

    def succeed(self, seconds=PATIENCE):
        assert self.wait(seconds) == 0, f"{self.command} failed:\n{self.output}"
        return self.output

    def family(self):
        root = psutil.Process(self.popen.pid)
        return [root, *root.children(recursive=True)]

    def ranks(self):
        """The processes that this launcher has started, by their local ranks."""
        children = psutil.Process(self.popen.pid).children()
        return sorted(children, key=lambda child: int(child.environ()["BYTEPS_LOCAL_RANK"]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait(PATIENCE)
        self._directory.cleanup()


class Job(ExitStack):
    """Roles under DMLC_* variables. On a lab, workers take the first hosts and servers the next.

    On loopback each worker and server counts as a host of its own, unless the variables say no.
    """

    scheduler_host = 0

    def __init__(self, workers, servers=0, lab=None, **variables):
        super().__init__()
        self.lab, self.roles = lab, []
        self.worker_count, self.server_count = workers, servers
        # Bound but not listening, the port is kept from others and still free for the scheduler.
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        self.port = reservation.getsockname()[1]
        self.variables = {
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": servers,
            "DMLC_PS_ROOT_URI": lab.address(0) if lab else "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self.port,
            "BYTEPS_ENABLE_IPC": None if lab else 0,
            "OMP_NUM_THREADS": 1,
        } | variables

    def start(self, role, command=(), host=0, launcher=(BPSLAUNCH,), **variables):
        env = self.variables | {"DMLC_ROLE": role} | variables
        process = Process([*launcher, *command], env, self.lab.prefix(host) if self.lab else ())
        self.roles.append(self.enter_context(process))
        return process

    def start_all(self, command, ranks=1, server_hosts=None, **options):
        """`ranks` is the number on each worker, or a list of them."""
        counts = [ranks] * self.worker_count if isinstance(ranks, int) else ranks
        hosts = server_hosts or range(self.worker_count, self.worker_count + self.server_count)
        self.scheduler = self.start("scheduler", command, self.scheduler_host, **options)
        self.servers = [self.start("server", command, host, **options) for host in hosts]
        self.workers = [
            self.start("worker", command, i, DMLC_WORKER_ID=i, BYTEPS_LOCAL_SIZE=count, **options)
            for i, count in enumerate(counts)
        ]
        return self

    def count(self, text):
        """How often the roles have written that, all together."""
        return sum(role.output.count(text) for role in self.roles)

    def succeed(self, seconds=PATIENCE):
        for process in reversed(self.roles):
            process.succeed(seconds)


class Program:
    """A function of a test module, as a command for ranks. It runs between init() and the exit."""

    def __init__(self, function, *arguments):
        self._directory = tempfile.TemporaryDirectory()
        self.path = Path(self._directory.name)
        (self.path / "arguments").write_bytes(pickle.dumps(arguments))
        runner = Path(__file__).with_name("run_rank.py")
        source = inspect.getfile(function)
        self.command = [sys.executable, runner, source, function.__name__, self.path]

    def results(self):
        """What each rank returned."""
        files = sorted(self.path.glob("rank*"), key=lambda file: int(file.name[4:]))
        return [pickle.loads(file.read_bytes()) for file in files]


def run(function, *arguments, ranks=2, servers=0, lab=None, **variables):
    """Run `function` on `ranks` ranks of one machine, or on workers with that list of ranks."""
    program = Program(function, *arguments)
    if isinstance(ranks, int):
        with Process([BPS, "run", "-np", ranks, *program.command], variables) as launcher:
            launcher.succeed()
    else:
        with Job(len(ranks), servers, lab, **variables) as job:
            job.start_all(program.command, ranks).succeed()
    results = program.results()
    assert len(results) == (ranks if isinstance(ranks, int) else sum(ranks))
    return results
