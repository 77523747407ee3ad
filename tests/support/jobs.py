"""Starts real jobs for tests and benchmarks, on loopback or on netlab hosts.

Most tests need only `run`, which calls a function of the test's file on every rank:

    def sum_of_ranks():
        return bps.allreduce(np.float32(bps.rank()), op=bps.Sum)

    def test_the_sum():
        assert jobs.run(sum_of_ranks, ranks=[2, 1], servers=1) == [3, 3, 3]

A test that signals a role or reads its output starts a `Job` itself, with a `Program`'s command.
"""

import inspect
import itertools
import os
import pickle
import re
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
BPS = str(Path(sysconfig.get_path("scripts"), "bps"))
BPSLAUNCH = str(Path(sysconfig.get_path("scripts"), "bpslaunch"))
MXNET_PYTHON = Path(os.environ.get("MXNET_PYTHON", ROOT / ".venv/mxnet/bin/python"))
# A command for ranks that only enter the job and leave it.
INIT = [sys.executable, "-c", "import byteps_like.numpy as bps; bps.init()"]
TOKEN = secrets.token_hex(32)
# The default limit of every wait, in seconds. Beside other tests, a job takes up to four times as
# long as it does alone.
WAIT_TIMEOUT = 480
# Schedulers' ports on netlab hosts. They lie below the ports that the kernel gives out, and below
# those that the product and the tests' scripts choose, which start at 20,000.
_LAB_PORTS = itertools.cycle(range(10_000, 15_000, 10))


def wait_until(condition, seconds=WAIT_TIMEOUT):
    """Polls `condition` until it is true, and fails the test after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(0.02)


def mebibytes(field):
    """Returns a field of this process's /proc status, such as "VmRSS", in MiB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def all_fail_with(roles, *texts, seconds=60):
    """Checks that each process fails within `seconds`, and that it has written all the texts."""
    for role in roles:
        assert role.wait(seconds) != 0, role.output
        for text in texts:
            assert text in role.output, role.output


class Process:
    """A running command. Leaving the `with` block kills the command and its descendants.

    The command runs in a temporary `directory`, and its `output` goes to a file there. `env` adds
    variables, except those whose value is None. `prefix` goes before the command.

    The job's token is TOKEN, unless `env` gives a BYTEPS_JOB_TOKEN or a HOME. If `env` sets
    BYTEPS_JOB_TOKEN to None and gives no HOME, the directory is the command's home, so that no
    test touches the token in the user's real home.
    """

    has_launcher = True  # If this is a worker, its ranks are its children.

    def __init__(self, command, env=None, prefix=()):
        # With PYTHONUNBUFFERED, ranks that share the output file would mix their lines.
        unwanted = ("DMLC_", "BYTEPS_", "FI_", "IBV_", "RDMAV_", "PYTHONUNBUFFERED")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        given = {name: str(value) for name, value in (env or {}).items() if value is not None}
        self._directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._directory.name)
        if not given.keys() & {"BYTEPS_JOB_TOKEN", "HOME"}:
            wants_none = "BYTEPS_JOB_TOKEN" in (env or {})
            given |= {"HOME": self._directory.name} if wants_none else {"BYTEPS_JOB_TOKEN": TOKEN}
        self._log = self.directory / "output"
        self.command = [*prefix, *map(str, command)]
        with self._log.open("wb") as log:
            self.popen = self._spawn(inherited | given, log)

    def _spawn(self, env, log):
        return subprocess.Popen(
            self.command,
            env=env,
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, seconds=WAIT_TIMEOUT):
        """Waits for the command to exit, and returns its status."""
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.command} runs after {seconds} s:\n{self.output}") from None

    def wait_for_output(self, text, count=1, seconds=WAIT_TIMEOUT):
        wait_until(
            lambda: self.output.count(text) >= count or self.popen.poll() is not None, seconds
        )
        assert self.output.count(text) >= count, self.output

    def succeed(self, seconds=WAIT_TIMEOUT):
        """Waits for the command to exit with status 0, and returns its output."""
        assert self.wait(seconds) == 0, f"{self.command} failed:\n{self.output}"
        return self.output

    def lines_of_ranks(self):
        """As `succeed`, but returns the lines that `bps run` has not written itself."""
        return [line for line in self.succeed().splitlines() if not line.startswith("bps: ")]

    def family(self):
        """Returns this process and all its descendants, as psutil's processes."""
        root = psutil.Process(self.popen.pid)
        return [root, *root.children(recursive=True)]

    def ranks(self):
        """Returns the ranks that this launcher has started, in the order of their local ranks."""
        children = psutil.Process(self.popen.pid).children()
        return sorted(children, key=lambda child: int(child.environ()["BYTEPS_LOCAL_RANK"]))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait(WAIT_TIMEOUT)
        self._directory.cleanup()


class Job(ExitStack):
    """A job whose roles the test starts through bpslaunch. Leaving the `with` block kills them.

    On a netlab cluster `lab`, the workers take the first hosts and the servers the next ones.
    Without one the job runs on loopback. Each worker and server then counts as a host of its own,
    unless the variables set BYTEPS_ENABLE_IPC.
    """

    scheduler_host = 0
    role_class = Process

    def __init__(self, workers, servers=0, lab=None, **variables):
        super().__init__()
        self.lab, self.roles = lab, []
        self.worker_count, self.server_count = workers, servers
        self.port = next(_LAB_PORTS) if lab else self._reserve_port()
        self.variables = {
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": servers,
            "DMLC_PS_ROOT_URI": lab.address(0) if lab else "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self.port,
            "BYTEPS_ENABLE_IPC": None if lab else 0,
            "OMP_NUM_THREADS": 1,
        } | variables

    def __exit__(self, kind, *details):
        """A role other than the one that a test waits for may have the cause of its failure."""
        for role in self.roles if kind is not None else ():
            with suppress(OSError):  # The test may have left that role's own block.
                print(f"--- {role.command}, status {role.popen.poll()}\n{role.output[-2000:]}")
        return super().__exit__(kind, *details)

    def _reserve_port(self):
        """A bound socket that does not listen keeps other tests off, but not the scheduler."""
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]

    def start(self, role, command=(), host=0, launcher=(BPSLAUNCH,), **variables):
        """Starts one role, and returns its `Process`. Only a worker runs the command."""
        env = self.variables | {"DMLC_ROLE": role} | variables
        prefix = self.lab.prefix(host) if self.lab else ()
        process = self.role_class([*launcher, *command], env, prefix)
        self.roles.append(self.enter_context(process))
        return process

    def start_all(self, command, ranks=1, server_hosts=None, **options):
        """Starts every role. `ranks` is each worker's number of ranks, or a list of numbers."""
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
        """Returns how often all the roles together have written this text."""
        return sum(role.output.count(text) for role in self.roles)

    def succeed(self, seconds=WAIT_TIMEOUT):
        for process in reversed(self.roles):
            process.succeed(seconds)


class Program:
    """A function of a test's file, as a `command` for ranks. Each calls it after init()."""

    def __init__(self, function, *arguments):
        self._directory = tempfile.TemporaryDirectory()
        self.path = Path(self._directory.name)
        (self.path / "arguments").write_bytes(pickle.dumps(arguments))
        runner = Path(__file__).with_name("run_rank.py")
        source = inspect.getfile(function)
        self.command = [sys.executable, runner, source, function.__name__, self.path]

    def results(self):
        """Returns what the function returned on each rank, in the order of the ranks."""
        files = sorted(self.path.glob("rank*"), key=lambda file: int(file.name[4:]))
        return [pickle.loads(file.read_bytes()) for file in files]


def run(function, *arguments, ranks=2, servers=0, lab=None, seconds=WAIT_TIMEOUT, **variables):
    """Calls `function(*arguments)` on every rank of a new job, and returns the ranks' results.

    If `ranks` is a number, `bps run` starts that many ranks on this machine. If it is a list, a
    `Job` starts one worker for each number in it, and `servers` spare servers.
    """
    program = Program(function, *arguments)
    if isinstance(ranks, int):
        with Process([BPS, "run", "-np", ranks, *program.command], variables) as launcher:
            launcher.succeed(seconds)
    else:
        with Job(len(ranks), servers, lab, **variables) as job:
            job.start_all(program.command, ranks).succeed(seconds)
    results = program.results()
    assert len(results) == (ranks if isinstance(ranks, int) else sum(ranks))
    return results
