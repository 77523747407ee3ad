"""Real processes that die, freeze, leave or keep the others waiting."""

import ctypes
import os
import signal
import sys
import time

import jobs
import numpy as np
import pytest
from jobs import BPS, Job, Process, Program, all_fail_with

import byteps_like
import byteps_like.numpy as bps


def sum_for_ever(victim=None, fate=None):
    tensor = np.ones(2_000_000, np.float32)
    for step in range(10**9):
        handle = bps.byteps_push_pull(tensor, name="layer.weight")
        if step == 5:
            print("running", flush=True)
            if bps.rank() == victim and fate == "raises":
                raise ValueError("bad batch")
            if bps.rank() == victim:
                os.kill(os.getpid(), fate)
        bps.synchronize(handle)
        assert tensor[0] == tensor[-1] == 1


@pytest.mark.parametrize(
    ("fate", "text"),
    [
        (signal.SIGKILL, "is gone"),
        (signal.SIGSTOP, "stopped answering"),
        ("raises", "stopped with ValueError: bad batch"),
    ],
    ids=["killed", "frozen", "raises"],
)
def test_a_lost_rank_ends_the_job_on_every_host_by_name(netlab, fate, text):
    program = Program(sum_for_ever, 3, fate)
    with Job(2, 1, netlab(3), BYTEPS_TIMEOUT=5) as job:
        job.start_all(program.command, ranks=2)
        all_fail_with(job.roles, f"worker rank 3 (host1, 198.18.0.2) {text}")
        assert job.workers[0].output.count("byteps_like.PeerLostError") == 2


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_on_one_machine(victim):
    program = Program(sum_for_ever, victim, signal.SIGKILL)
    with Process([BPS, "run", "-np", 3, *program.command]) as launcher:
        assert launcher.wait(60) == 128 + signal.SIGKILL
        assert launcher.output.count(f"PeerLostError: worker rank {victim} (") == 2
        assert f"Local rank {victim} on" in launcher.output.splitlines()[-1]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(("index", "name"), [(0, "the scheduler at 127.0.0.1"), (1, "server 0 (")])
def test_a_lost_scheduler_or_server(index, name, how):
    program = Program(sum_for_ever)
    with Job(2, 1, BYTEPS_TIMEOUT=5) as job:
        job.start_all(program.command).workers[0].wait_for_output("running")
        job.roles.pop(index).popen.send_signal(how)
        all_fail_with(job.roles, name)


def test_an_unplugged_host(netlab):
    lab, program = netlab(3), Program(sum_for_ever)
    with Job(3, 0, lab, BYTEPS_TIMEOUT=5) as job:
        job.start_all(program.command).workers[2].wait_for_output("running")
        lab.unplug(2)
        all_fail_with(job.roles[:-1], "worker rank 2 (host2, 198.18.0.3)")
        assert job.workers[2].wait(60) != 0


def one_dies_while_another_computes():
    if bps.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1000)


def test_the_launcher_stops_ranks_that_are_busy_when_the_job_fails():
    program = Program(one_dies_while_another_computes)
    with Job(2) as job:
        all_fail_with(job.start_all(program.command).workers[:1], "worker rank 1 (")


def hold_the_gil():
    if bps.rank() == 1:
        ctypes.PyDLL(None).sleep(8)
    return bps.push_pull(np.ones(1), average=False, name="x").item()


def test_a_busy_rank_is_not_lost():
    assert jobs.run(hold_the_gil, ranks=[1, 1], BYTEPS_TIMEOUT=4) == [2, 2]


def one_step_too_many():
    for step in range(3 + bps.rank()):
        bps.push_pull(np.ones(1), name=f"step{step}")


def test_a_rank_that_has_finished_while_another_needs_it():
    program = Program(one_step_too_many)
    with Job(2) as job:
        job.start_all(program.command)
        all_fail_with(job.roles, 'still needs it for "step3"')
        assert "worker rank 0 (" in job.scheduler.output


def leave_with_another_tensor_in_flight():
    handle = bps.byteps_push_pull(np.ones(1), name=f"of rank {bps.rank()}")
    if bps.rank() == 1:
        bps.synchronize(handle)


def test_a_rank_that_has_finished_after_as_many_calls_but_other_ones():
    program = Program(leave_with_another_tensor_in_flight)
    with Process([BPS, "run", "-np", 2, *program.command], {"BYTEPS_TIMEOUT": 5}) as launcher:
        all_fail_with([launcher], 'still needs it for "of rank 1"')


def a_finished_rank_has_done_its_part():
    if bps.rank() == 2:
        time.sleep(2)
    handle = bps.byteps_push_pull(np.ones(1), False, "wanted")
    if bps.rank() == 1:
        bps.byteps_push_pull(np.ones(1), name="never awaited")
    return bps.rank() and bps.synchronize(handle).item()


def test_a_rank_that_has_finished_is_not_blamed_for_a_late_one():
    assert jobs.run(a_finished_rank_has_done_its_part, ranks=3) == [0, 3, 3]


def different_names():
    with pytest.raises(byteps_like.StallError):
        bps.push_pull(np.ones(1), name="odd" if bps.rank() == 2 else "even")
    with pytest.raises(byteps_like.StallError):
        bps.push_pull(np.ones(1), name="later")
    print("caught", flush=True)


def test_a_stall_is_reported_and_then_ends_the_job():
    program = Program(different_names)
    limits = {"BYTEPS_STALL_WARNING": 1, "BYTEPS_STALL_TIMEOUT": 5}
    with Process([BPS, "run", "-np", 3, *program.command], limits) as launcher:
        assert launcher.wait(60) == 1
        lines = launcher.output.splitlines()
    warnings = [line for line in lines if "has waited" in line and "STALL_TIMEOUT" not in line]
    assert 1 <= len(warnings) <= 4
    assert 'is waiting for "odd"' in warnings[0] or 'is waiting for "even"' in warnings[0]
    assert "\n".join(lines).count("caught") == 3
    assert "BYTEPS_STALL_TIMEOUT" in lines[-1]


def wait_for_nothing():
    print("waiting", flush=True)
    bps.push_pull(np.ones(1), name=f"only rank {bps.rank()} has this")


def test_ctrl_c_stops_a_waiting_rank_and_its_job():
    program = Program(wait_for_nothing)
    with Job(2) as job:
        job.start("scheduler")
        rank = job.start("worker", program.command, launcher=[], DMLC_WORKER_ID=0)
        other = job.start("worker", program.command, DMLC_WORKER_ID=1)
        rank.wait_for_output("waiting")
        rank.popen.send_signal(signal.SIGINT)
        assert rank.wait(10) == -signal.SIGINT
        all_fail_with([other], "stopped with KeyboardInterrupt")


def test_ctrl_c_stops_roles_that_wait_for_the_start():
    with Job(2, 1) as job:
        script = "import byteps_like.numpy as bps; bps.init()"
        worker = job.start("worker", ["-c", script], launcher=[sys.executable])
        for role in (worker, job.start("server")):
            role.wait_for_output("Still trying")
            role.popen.send_signal(signal.SIGINT)
            assert role.wait(10) != 0
