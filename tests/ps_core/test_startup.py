"""How roles come together, and what they say when they cannot."""

import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from jobs import INIT, Job, Process, Program, all_fail_with, wait_until

import byteps_like.numpy as bps


def place():
    assert bps.push_pull(np.int32(1), average=False, name="count") == bps.size()
    return bps.rank(), bps.size(), bps.local_rank(), bps.local_size(), os.environ.get("MARK")


def test_roles_start_in_any_order_and_missing_ids_are_assigned():
    program = Program(place)
    with Job(3, 1) as job:
        job.start("worker", program.command, BYTEPS_LOCAL_SIZE=2, MARK="two")
        job.start("worker", program.command, DMLC_WORKER_ID=0, MARK="given")
        job.start("server", ["-c", "import byteps_like.server"], launcher=[sys.executable])
        time.sleep(1.5)
        job.start("scheduler", ["ignored", "command"])
        job.start("worker", program.command, BYTEPS_LOCAL_SIZE=2, MARK="two")
        job.succeed()
    pairs = [(rank, 5, (rank - 1) % 2, 2, "two") for rank in range(1, 5)]
    assert program.results() == [(0, 5, 0, 1, "given"), *pairs]


def test_global_rank_overrides_the_order():
    program = Program(place)
    with Job(2) as job:
        job.start("scheduler")
        for worker in range(2):
            ranks = {"DMLC_WORKER_ID": worker, "BYTEPS_GLOBAL_RANK": 2 - 2 * worker}
            job.start("worker", program.command, MARK=worker, BYTEPS_LOCAL_SIZE=2, **ranks)
        job.succeed()
    assert [result[4] for result in program.results()] == ["1", "1", "0", "0"]


@pytest.mark.parametrize("forced", [0, 1])
def test_one_worker_needs_the_other_roles_only_if_forced(forced):
    program = Program(place)
    with Job(1, 1, BYTEPS_FORCE_DISTRIBUTED=forced) as job:
        others = [job.start("scheduler"), job.start("server")]
        if not forced:
            for role in others:
                role.succeed()
        job.start("worker", program.command, BYTEPS_LOCAL_SIZE=2)
        job.succeed()
    assert [result[:2] for result in program.results()] == [(0, 2), (1, 2)]


def test_ranks_need_no_launcher():
    program = Program(place)
    with Job(1) as job:
        for rank in (1, 0):
            ranks = {"BYTEPS_LOCAL_RANK": rank, "BYTEPS_LOCAL_SIZE": 2}
            job.start("worker", program.command, launcher=[], **ranks)
        job.succeed()
    assert len(program.results()) == 2


@pytest.mark.parametrize(
    ("second", "texts"),
    [
        ({"DMLC_WORKER_ID": 0}, ["Two workers", "DMLC_WORKER_ID=0"]),
        ({"DMLC_NUM_WORKER": 3}, ["DMLC_NUM_WORKER is 3", "but 2 for the scheduler"]),
        ({"DMLC_NUM_SERVER": 0}, ["DMLC_NUM_SERVER is 0", "but 1 for the scheduler"]),
        ({"BYTEPS_ENABLE_IPC": 1}, ["BYTEPS_ENABLE_IPC is 1"]),
        ({"BYTEPS_GLOBAL_RANK": 0}, ["have rank 0", "BYTEPS_GLOBAL_RANK"]),
        ({"BYTEPS_GLOBAL_RANK": 2}, ["BYTEPS_GLOBAL_RANK is 2", "only 2 ranks"]),
    ],
    ids=str,
)
def test_roles_that_disagree_all_name_the_variable(second, texts):
    with Job(2, 1) as job:
        job.start("scheduler")
        job.start("server")
        job.start("worker", INIT, DMLC_WORKER_ID=0)
        job.start("worker", INIT, **({"DMLC_WORKER_ID": 1} | second))
        all_fail_with(job.roles, *texts)


@pytest.mark.parametrize(
    ("role", "variable"), [("scheduler", "DMLC_PS_ROOT_PORT"), ("server", "DMLC_PORT")]
)
def test_a_port_in_use(role, variable):
    with socket.create_server(("127.0.0.1", 0)) as taken, Job(2, 1) as job:
        port = taken.getsockname()[1]
        process = job.start(role, **{variable: port})
        all_fail_with(job.roles, f"127.0.0.1:{port}", "in use", variable)
        assert len(process.output.splitlines()) == 1


@pytest.mark.parametrize(
    ("role", "variable", "value", "text"),
    [
        ("scheduler", "DMLC_PS_ROOT_URI", "198.18.0.9", "must be an address of this host"),
        ("server", "DMLC_NODE_HOST", "198.18.0.9", "must be an address of this host"),
        ("server", "DMLC_INTERFACE", "ib0", "has only lo, eth0"),
        ("server", "DMLC_PS_ROOT_URI", "198.19.0.1", "no route"),
    ],
)
def test_an_address_that_cannot_work(netlab, role, variable, value, text):
    with Job(2, 1, netlab(1)) as job:
        job.start(role, **{variable: value})
        all_fail_with(job.roles, variable, text)


def test_a_role_that_peers_cannot_reach_is_named_with_its_address(netlab):
    with Job(2, 0, netlab(2)) as job:
        scheduler = job.start("scheduler", DMLC_USE_KUBERNETES=1)
        sockets = Path(f"/proc/{scheduler.popen.pid}/net/tcp")
        wait_until(lambda: f" 00000000:{job.port:04X} " in sockets.read_text())  # Any address.
        job.start("worker", INIT, 0, DMLC_WORKER_ID=0, DMLC_INTERFACE="eth0")
        job.start("worker", INIT, 1, DMLC_WORKER_ID=1, DMLC_INTERFACE="lo", DMLC_PORT=7000)
        all_fail_with(job.roles, "rank 1 (host1, 127.0.0.1) cannot be reached at 127.0.0.1:7000")


def test_an_address_that_accepts_and_says_nothing(netlab):
    lab = netlab(2)
    mute = "import socket, time; s = socket.create_server(('127.0.0.1', 7000))"
    with Job(2, 0, lab, BYTEPS_TIMEOUT=5) as job:
        command = [sys.executable, "-c", f"{mute}; print('up', flush=True); time.sleep(999)"]
        job.enter_context(Process(command, prefix=lab.prefix(0))).wait_for_output("up")
        job.start("scheduler")
        job.start("worker", INIT, 0, DMLC_WORKER_ID=0)
        job.start("worker", INIT, 1, DMLC_WORKER_ID=1, DMLC_INTERFACE="lo", DMLC_PORT=7000)
        all_fail_with(job.roles, "cannot be reached at 127.0.0.1:7000", "no answer in 5 s")


def test_the_start_timeout_says_who_is_missing():
    with Job(2, 1) as job:
        worker = job.start("worker", INIT, DMLC_WORKER_ID=1, BYTEPS_START_TIMEOUT=20)
        worker.wait_for_output("Cannot reach the scheduler")
        job.scheduler = job.start("scheduler", BYTEPS_START_TIMEOUT=4)
        all_fail_with(
            job.roles,
            "BYTEPS_START_TIMEOUT",
            "1 of 2 workers (DMLC_WORKER_ID 0)",
            "1 of 1 servers",
            "Here: worker 1 (",
        )
        assert "Waiting for the job since" in job.scheduler.output
        assert "Waiting for the job since" in worker.output


def test_a_scheduler_that_never_comes():
    with Job(2, BYTEPS_START_TIMEOUT=1) as job:
        job.start("worker", INIT)
        all_fail_with(job.roles, f"Cannot reach the scheduler at 127.0.0.1:{job.port}", "refused")


def test_a_script_that_crashes_before_init_ends_the_job():
    with Job(2) as job:
        job.start("scheduler")
        job.start("worker", INIT)
        job.start("worker", [sys.executable, "-c", "import sys; sys.exit(7)"])
        all_fail_with(job.roles, "exited with status 7")
