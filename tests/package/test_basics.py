"""A rank's life: init, forks, shutdown and exit."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jobs
import numpy as np
import pytest
from jobs import Job, Process, Program

import byteps_like
import byteps_like.numpy as bps


def test_plain_python_is_a_job_of_one_rank():
    script = (
        "import byteps_like.numpy as bps; bps.init(); bps.init(lazy=False);"
        "print(bps.rank(), bps.size(), bps.local_rank(), bps.local_size(),"
        " bps.push_pull([3.0], name='x'))"
    )
    with Process([sys.executable, "-c", script]) as process:
        assert process.succeed() == "0 1 0 1 [3.]\n"


def test_calls_before_init():
    for call in (bps.rank, bps.size, lambda: bps.push_pull([1.0], name="x")):
        with pytest.raises(byteps_like.UsageError, match=r"Call init\(\) first"):
            call()
    bps.shutdown()


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"DMLC_ROLE": "scheduler", "DMLC_NUM_WORKER": "1"}, "DMLC_ROLE is scheduler"),
        ({"BYTEPS_LOCAL_SIZE": "2"}, "BYTEPS_LOCAL_RANK is not set"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is 2, .* would train alone"),
        ({"HOROVOD_SIZE": "2"}, "HOROVOD_SIZE is 2, .* would train alone"),
    ],
)
def test_init_in_the_wrong_place(monkeypatch, variables, text):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(byteps_like.ConfigError, match=text):
        bps.init()


def finish(explicitly):
    tensor = np.ones(8_000_000, np.float32)
    handle = bps.byteps_push_pull(tensor, False, "last")
    if bps.rank() != 0:  # Rank 0 leaves at once, with a share of the sum still to serve.
        assert (bps.synchronize(handle) == bps.size()).all()
        time.sleep(0.5)
    threading.Thread(target=bps.synchronize, args=[handle], daemon=True).start()
    if explicitly:
        bps.shutdown()
        bps.shutdown()


@pytest.mark.parametrize("explicitly", [False, True])
def test_every_role_exits_cleanly_and_leaves_nothing(netlab, tmp_path, explicitly):
    lab, program = netlab(3), Program(finish, explicitly)
    with Job(2, 1, lab, TMPDIR=tmp_path, BYTEPS_JOB_TOKEN="secret") as job:
        job.start_all(program.command, ranks=2).succeed()
        greeting = "byteps_like: 4 ranks on 2 hosts and 1 server, over tcp on eth0.\n"
        assert [role.output for role in job.roles] == ["", "", greeting, ""]
        assert len(program.results()) == 4
        assert not list(tmp_path.iterdir())
        for host in range(3):
            sockets = [
                *lab.prefix(host),
                "ss",
                "-Hxt",
                "state",
                "listening",
                "state",
                "established",
            ]
            assert subprocess.check_output(sockets, timeout=30) == b""


def again():
    for _ in range(3):
        bps.shutdown()
        with pytest.raises(byteps_like.UsageError):
            bps.rank()
        bps.init()
        assert bps.push_pull(np.ones(100_000), False, "x")[0] == 3


def test_a_job_on_one_machine_can_start_again():
    jobs.run(again, ranks=3)


def forks():
    tensor = np.ones(4_000_000, np.float32)
    handle = bps.byteps_push_pull(tensor, False, "in flight")
    rank = bps.rank()
    if (child := os.fork()) == 0:
        assert bps.rank() == rank
        for call in (lambda: bps.push_pull(tensor, name="x"), lambda: bps.synchronize(handle)):
            with pytest.raises(byteps_like.UsageError, match="child of a rank"):
                call()
        links = [os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()]
        assert not any(link.startswith("socket") for link in links)
        bps.shutdown()
        sys.exit(0)  # With every exit handler and destructor.
    assert os.waitpid(child, 0)[1] == 0
    assert (bps.synchronize(handle) == bps.size()).all()
    assert (bps.push_pull(tensor, name="afterwards") == bps.size()).all()


@pytest.mark.parametrize("ranks", [2, [2, 1]], ids=str)
def test_a_forked_child_does_no_harm(ranks):
    jobs.run(forks, ranks=ranks)


def starts_python():
    script = "import byteps_like.numpy as bps; bps.init(); print(bps.rank(), bps.size())"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=100)
    assert bps.push_pull(np.ones(1), False, "x") == 2
    return output


def test_a_spawned_child_that_calls_init_again_does_no_harm():
    assert jobs.run(starts_python) == ["0 2\n", "1 2\n"]


def rank_of_multiprocessing(rank, launch):
    os.environ.update(BYTEPS_LOCAL_RANK=str(rank), BYTEPS_LOCAL_SIZE="2", DMLC_PS_ROOT_PORT=launch)
    bps.init()
    assert bps.push_pull(np.ones(1), False, "x") == 2
    time.sleep(rank)
    assert bps.size() == 2
    if rank == 1:
        bps.shutdown()  # Would raise if rank 0 had vanished without a word.


def test_ranks_that_multiprocessing_forks_leave_in_order():
    with Job(1) as job:
        context = multiprocessing.get_context("fork")
        ranks = [
            context.Process(target=rank_of_multiprocessing, args=(rank, str(job.port)), daemon=True)
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
    assert [process.exitcode for process in ranks] == [0, 0]
