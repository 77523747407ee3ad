"""A job that checks every bit of its results while a test or the soak does things to it."""

import tempfile
import time
from pathlib import Path

import numpy as np
from jobs import Job, Program, wait_until

import byteps_like.numpy as bps
from byteps_like import _basics

LENGTHS = (3, 5000, 60_001, 400_003)
TAKEN_OVER, JOINED = "take over the server's share", "in place of the one that was lost"


def in_the_jobs_order(parts):
    """Each host's ranks, and then the hosts."""
    return sum(sum(parts[rank] for rank in host) for host in _basics.node().ranks_by_host)


def gradients_of(rank):
    generator = np.random.default_rng(rank)
    dense = [generator.standard_normal(length, np.float32) for length in LENGTHS]
    return [*dense, dense[-1] * np.repeat(generator.random(401) < 0.1, 1000)[: LENGTHS[-1]]]


def check_step(step, own, totals):
    """A power of two changes no rounding, and gives neighbouring steps different results."""
    factor = np.float32(2 ** (step % 7))
    tensors = [gradient * factor for gradient in own]
    handles = [bps.byteps_push_pull(t, False, f"layer {i}") for i, t in enumerate(tensors)]
    ids = np.arange(2000) * 2 + bps.rank() % 2
    merged, rows = bps.push_pull_rows(ids, np.full((2000, 8), step + 1.0), 4000, False, "rows")
    for handle, tensor, total in zip(handles, tensors, totals, strict=True):
        bps.synchronize(handle)
        assert (tensor == total * factor).all(), f"a wrong sum in step {step}"
        tensor[:] = np.nan  # Nothing may read it any more.
    users = (bps.size() + 1 - merged % 2) // 2
    assert (users * (step + 1) == rows.T).all(), f"a wrong sum of rows in step {step}"


def prepare():
    """This rank's gradients, and their sums."""
    everybody = [gradients_of(rank) for rank in range(bps.size())]
    return everybody[bps.rank()], [in_the_jobs_order(p) for p in zip(*everybody, strict=True)]


def train(directory, steps=10**9):
    """Until there is a file "stop". Each rank notes when its steps end. Returns their number."""
    own, totals = prepare()
    for step in range(steps):
        check_step(step, own, totals)
        if directory is not None and must_stop(directory):
            return step + 1
    return steps


def must_stop(directory):
    with open(directory / f"steps{bps.rank()}", "a") as log:
        print(time.monotonic(), file=log)
    return bps.allreduce(np.int32((directory / "stop").exists()), op=bps.Max, name="stop")


def train_elastically(directory):
    """The state counts the steps twice, so that one which is half kept would show."""

    @bps.elastic.run
    def go_on(state):
        own, totals = prepare()
        while True:
            state.begun += 1
            check_step(state.ended, own, totals)
            state.ended += 1
            assert state.begun == state.ended
            state.commit()
            if must_stop(directory):
                return state.ended

    return go_on(bps.elastic.ObjectState(begun=0, ended=0))


class Training(Job):
    def begin(self, ranks=1, function=train, *arguments, waits=True):
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.program = Program(function, self.directory, *arguments)
        self.lost = []
        self.start_all(self.program.command, ranks)
        if waits:
            self.go_on()
        return self

    def step_times(self):
        log = self.directory / "steps0"
        return [float(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def wait_until(self, condition):
        def has_come():
            for role in self.roles:
                assert role in self.lost or role.popen.poll() is None, role.output
            return condition()

        wait_until(has_come)

    def go_on(self, steps=3):
        wanted = len(self.step_times()) + steps
        self.wait_until(lambda: len(self.step_times()) >= wanted)

    def outlive(self, role, fault, text=TAKEN_OVER):
        """Cause the fault, and wait until the job has said so and trains again."""
        before = self.count(text)
        self.lost.append(role)
        fault()
        self.wait_until(lambda: self.count(text) > before)
        self.go_on()

    def lose(self, server, how):
        self.outlive(server, lambda: server.popen.send_signal(how))

    def replace(self, host=0, **variables):
        before = self.count(JOINED)
        server = self.start("server", (), host, **variables)
        self.wait_until(lambda: self.count(JOINED) > before)
        self.go_on()
        return server

    def finish(self):
        (self.directory / "stop").touch()
        for role in self.roles:
            if role not in self.lost:
                role.succeed()
        return self.program.results()
