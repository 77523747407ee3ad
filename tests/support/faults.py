"""A job that checks every bit of its results while a test or the soak injects faults."""

import tempfile
import time
from pathlib import Path

import numpy as np
from jobs import WAIT_TIMEOUT, Job, Program, wait_until

import byteps_like.numpy as bps
from byteps_like._job.state import job

LENGTHS = (3, 5000, 60_001, 400_003)
# Parts of what a job logs when it loses a server, when a new server replaces the lost one, and
# when a rank succeeds the scheduler.
TAKEN_OVER = "take over the server's share"
REPLACED = "in place of the one that was lost"
SUCCEEDED = "has taken over as the scheduler"


def in_the_jobs_order(parts):
    """Sums the ranks' parts as the job does: first the ranks of each host, and then the hosts."""
    return sum(sum(parts[rank] for rank in host) for host in job.node.ranks_by_host)


def gradients_of(rank):
    generator = np.random.default_rng(rank)
    dense = [generator.standard_normal(length, np.float32) for length in LENGTHS]
    return [*dense, dense[-1] * np.repeat(generator.random(401) < 0.1, 1000)[: LENGTHS[-1]]]


def check_step(step, own, totals):
    """Sums this rank's gradients `own` and some rows, and checks the results bit for bit."""
    # A power of two changes no rounding, and gives neighbouring steps different results.
    factor = np.float32(2 ** (step % 7))
    tensors = [gradient * factor for gradient in own]
    handles = [bps.byteps_push_pull(t, False, f"layer {i}") for i, t in enumerate(tensors)]
    ids = np.arange(2000) * 2 + bps.rank() % 2
    merged, rows = bps.push_pull_rows(ids, np.full((2000, 8), step + 1.0), 4000, False, "rows")
    for handle, tensor, total in zip(handles, tensors, totals, strict=True):
        bps.synchronize(handle)
        assert (tensor == total * factor).all(), f"a wrong sum in step {step}"
        tensor[:] = np.nan  # The core must not read the tensor again.
    users = (bps.size() + 1 - merged % 2) // 2
    assert (users * (step + 1) == rows.T).all(), f"a wrong sum of rows in step {step}"


def prepare():
    """Returns this rank's gradients, and their sums over all ranks."""
    everybody = [gradients_of(rank) for rank in range(bps.size())]
    return everybody[bps.rank()], [in_the_jobs_order(p) for p in zip(*everybody, strict=True)]


def train(directory, steps=10**9):
    """Takes steps until the directory has a file "stop", and returns the number of steps."""
    own, totals = prepare()
    for step in range(steps):
        check_step(step, own, totals)
        if directory is not None and must_stop(directory):
            return step + 1
    return steps


def log_step(directory):
    with open(directory / f"steps{bps.rank()}", "a") as log:
        print(time.monotonic(), file=log)


def must_stop(directory):
    """Logs the time at which this step ended. Returns whether any rank has seen "stop"."""
    log_step(directory)
    return bps.allreduce(np.int32((directory / "stop").exists()), op=bps.Max, name="stop")


def train_elastically(directory):
    """Like `train`. The state counts each step's start and end, to expose a half-restored step."""

    @bps.elastic.run
    def loop(state):
        own, totals = prepare()
        while True:
            state.begun += 1
            check_step(state.ended, own, totals)
            state.ended += 1
            assert state.begun == state.ended
            state.commit()
            if must_stop(directory):
                return state.ended

    return loop(bps.elastic.ObjectState(begun=0, ended=0))


class Training(Job):
    """A job that trains until `finish`. Its waits fail if a role exits that is not in `lost`."""

    def begin(self, ranks=1, function=train, *arguments, waits=True):
        """Starts every role and, with `waits`, waits for the first steps."""
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.program = Program(function, self.directory, *arguments)
        self.lost = []
        self.start_all(self.program.command, ranks)
        if waits:
            self.wait_for_steps()
        return self

    def step_times(self):
        """Returns the times at which rank 0's steps have ended."""
        log = self.directory / "steps0"
        return [float(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def wait_until(self, condition, seconds=WAIT_TIMEOUT):
        def is_met():
            for role in self.roles:
                assert role in self.lost or role.popen.poll() is None, role.output
            return condition()

        wait_until(is_met, seconds)

    def wait_for_steps(self, steps=3):
        wanted = len(self.step_times()) + steps
        self.wait_until(lambda: len(self.step_times()) >= wanted)

    def wait_until_still(self):
        """Waits until no step has ended for a while."""
        self.wait_until(lambda: time.monotonic() - self.step_times()[-1] > 0.3)

    def survive(self, role, fault, text=TAKEN_OVER):
        """Calls `fault`, which strikes `role`. Waits until the job logs `text` and trains again."""
        before = self.count(text)
        self.lost.append(role)
        fault()
        self.wait_until(lambda: self.count(text) > before)
        self.wait_for_steps()

    def lose(self, server, how):
        """Sends a server the signal `how`, and waits until the job trains without it."""
        self.survive(server, lambda: server.popen.send_signal(how))

    def replace(self, host=0, **variables):
        """Starts a server, waits until it has replaced a lost one, and returns it."""
        before = self.count(REPLACED)
        server = self.start("server", (), host, **variables)
        self.wait_until(lambda: self.count(REPLACED) > before)
        self.wait_for_steps()
        return server

    def finish(self):
        """Stops the training, checks that the roles succeed, and returns the ranks' results."""
        (self.directory / "stop").touch()
        for role in self.roles:
            if role not in self.lost:
                role.succeed()
        return self.program.results()
