"""An elastic job of any framework that loses a worker in mid-step, and then gains one."""

import os
import signal

from jobs import Job, Program, wait_until

import byteps_like.numpy as bps
from byteps_like import _basics

STEPS, DEATH, WELCOME = 12, 5, 8


def meddle(step):
    """Call it once in each step."""
    if step == DEATH and os.environ["DMLC_WORKER_ID"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    if step == WELCOME and bps.size() == 1:
        print("alone", flush=True)
        wait_until(lambda: _basics.node().has_newcomers)


def run(function):
    """What the survivor and the newcomer return."""
    program = Program(function)
    with Job(2, 1, BYTEPS_MIN_RANKS=1, BYTEPS_STALL_TIMEOUT=200) as job:
        victim, survivor = job.start_all(program.command).workers
        survivor.wait_for_output("alone")
        job.start("worker", program.command, DMLC_WORKER_ID=1)
        job.roles.remove(victim)
        job.succeed()
        assert victim.wait() == 128 + signal.SIGKILL
    return program.results()
