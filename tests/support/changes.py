"""An elastic job of any framework that loses a worker in mid-step, and then gains one."""

import os
import signal

from jobs import Job, Program, wait_until

import byteps_like.numpy as bps
from byteps_like._job import state

STEPS = 12
KILL_STEP = 5  # Worker 0 dies in this step.
GROW_STEP = 8  # The survivor waits in this step until a new worker has registered.


def change_membership(step):
    """Kills or holds this rank if the step calls for it. Every rank calls this once a step."""
    if step == KILL_STEP and os.environ["DMLC_WORKER_ID"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    if step == GROW_STEP and bps.size() == 1:
        print("alone", flush=True)
        wait_until(lambda: state.job.node.has_newcomers)


def run(function, **variables):
    """Runs the job, and returns what `function` returned on the survivor and on the new rank."""
    program = Program(function)
    with Job(2, 1, BYTEPS_MIN_RANKS=1, BYTEPS_STALL_TIMEOUT=200, **variables) as job:
        victim, survivor = job.start_all(program.command).workers
        survivor.wait_for_output("alone")
        job.start("worker", program.command, DMLC_WORKER_ID=1)
        job.roles.remove(victim)
        job.succeed()
        assert victim.wait() == 128 + signal.SIGKILL
    return program.results()
