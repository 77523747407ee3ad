"""A job that gets SIGTERM writes its checkpoint, whichever of its processes the signal reaches."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from cluster_labs import Slurm
from jobs import BPS, ROOT, Job, Process, Program, wait_until
from sshlab import SshLab

import byteps_like.numpy as bps

SERVER_MODULE = [sys.executable, "-m", "byteps_like.server"]


def train_until_asked(checkpoint):
    """Saving needs every role, and takes longer than a failed job's ranks would get."""
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    bps.barrier()
    os.write(1, b"training\n")
    while not bps.allreduce(np.int32(len(asked)), op=bps.Sum, name="stop"):
        time.sleep(0.05)
    os.write(1, b"saving\n")
    time.sleep(4)
    total = bps.allreduce(np.full(1 << 18, bps.rank() + 1.0), op=bps.Sum, name="state")
    if bps.rank() == 0:
        checkpoint.write_text(json.dumps([total.min(), total.max()]))


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"


def assert_is_saved(checkpoint, ranks, output):
    assert checkpoint.exists(), output
    assert json.loads(checkpoint.read_text()) == [ranks * (ranks + 1) / 2] * 2
    assert "take over the server's share" not in output and "Traceback" not in output, output


def send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize("whom", ["everybody", "the first host"])
def test_roles_that_were_started_by_hand(checkpoint, whom):
    program = Program(train_until_asked, checkpoint)
    with Job(2, 2) as job:
        scheduler = job.start("scheduler")
        servers = [job.start("server"), job.start("server", launcher=SERVER_MODULE)]
        workers = [job.start("worker", program.command, DMLC_WORKER_ID=i) for i in range(2)]
        for worker in workers:
            worker.wait_for_output("training")
        roles = job.roles if whom == "everybody" else [scheduler, workers[0]]
        processes = [process for role in roles for process in role.family()]
        send(signal.SIGUSR1, processes)
        send(signal.SIGTERM, processes)
        workers[1].wait_for_output("saving")
        send(signal.SIGTERM, processes)  # As a wrapper passes it on, and systemd follows it up.
        send(signal.SIGHUP, [role.family()[0] for role in roles])
        statuses = [role.wait(120) for role in (scheduler, *servers, *workers)]
        assert_is_saved(checkpoint, 2, "".join(role.output for role in job.roles))
    assert statuses == [0, 0, 0, 143, 143 if whom == "everybody" else 0]


@pytest.mark.parametrize("hosts", [(0, 1, 2, 3), (0,), (2,)], ids=str)
def test_bps_run_when_every_process_of_some_hosts_gets_it(netlab, checkpoint, hosts):
    """SIGTERM also reaches the ssh clients on host0, and the sessions of sshd elsewhere."""
    program = Program(train_until_asked, checkpoint)
    with SshLab(netlab(4), hosts=[1, 2, 3]) as cluster:
        command = shlex.join(map(str, program.command)) + "; true"  # The shell dies at once.
        launcher = cluster.bps("run", "-H", "host1,host0,host2", "--servers", "host3", command)
        launcher.wait_for_output("training", 3)
        clients = [process for process in launcher.family() if process.name() == "ssh"]
        pids = [pid for host in hosts for pid in cluster.lab.processes(host)]
        send(signal.SIGTERM, [psutil.Process(pid) for pid in reversed(pids)])
        launcher.wait_for_output("saving", 3)
        if hosts == (0,):
            assert [client.status() != psutil.STATUS_ZOMBIE for client in clients] == [True] * 3
        assert launcher.wait(120) == 143, launcher.output
        assert_is_saved(checkpoint, 3, launcher.output)
        assert launcher.output.endswith(" was stopped by SIGTERM.\n")
        wait_until(lambda: not cluster.leftovers(), 30)


def test_the_slurm_example_when_its_steps_get_it(netlab, checkpoint, tmp_path):
    program, log = Program(train_until_asked, checkpoint), tmp_path / "log"
    with Slurm(netlab(3), tmp_path) as slurm:
        script = ROOT / "example/slurm/train.sbatch"
        sbatch = ["sbatch", "--parsable", "--ntasks-per-node=1", f"--output={log}", script]
        number = slurm.boot().start([*sbatch, *program.command]).succeed().strip()
        wait_until(lambda: log.exists() and log.read_text().count("training") == 2)
        slurm.start(["scancel", "--signal=TERM", number]).succeed()
        wait_until(lambda: time.sleep(0.5) or not slurm.start(["squeue", "--noheader"]).succeed())
        assert_is_saved(checkpoint, 2, log.read_text())


def train_with_a_helper(checkpoint):
    """The helper stands for a DataLoader's worker, whose death makes PyTorch raise."""
    helper = subprocess.Popen(["sleep", "999"])
    train_until_asked(checkpoint)
    assert helper.poll() is None


def test_a_ranks_own_processes_get_the_signal_only_after_it_has_ended(checkpoint):
    program = Program(train_with_a_helper, checkpoint)
    command = [BPS, "run", "-np", 2, shlex.join(map(str, program.command)) + "; true"]
    with Process(command, {"BYTEPS_GRACE_PERIOD": 999}) as launcher:
        launcher.wait_for_output("training", 2)
        launcher.popen.terminate()
        assert launcher.wait(120) == 143
        assert_is_saved(checkpoint, 2, launcher.output)
    assert len(program.results()) == 2


def test_a_ranks_own_processes_are_spared_by_a_launcher_that_was_held_up(checkpoint):
    """It then finds the signal and the rank's first notice at the same moment."""
    program = Program(train_with_a_helper, checkpoint)
    script = f"kill -STOP $PPID; {shlex.join(map(str, program.command))}; true"
    with Process([BPS, "run", "-np", 1, script], {"BYTEPS_GRACE_PERIOD": 999}) as launcher:
        launcher.wait_for_output("training")
        launcher.popen.terminate()
        launcher.popen.send_signal(signal.SIGCONT)
        assert launcher.wait(120) == 143
        assert_is_saved(checkpoint, 1, launcher.output)


def never_stops():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.write(1, b"training\n")
    time.sleep(999)


def test_the_grace_period_ends_each_role():
    program = Program(never_stops)
    with Job(2, 1, BYTEPS_GRACE_PERIOD=1) as job:
        job.start_all(program.command)
        for worker in job.workers:
            worker.wait_for_output("training")
        for role in (job.servers[0], job.scheduler):
            asked_at = time.monotonic()
            role.popen.terminate()
            assert role.wait(25) == 143 and time.monotonic() - asked_at >= 1
            assert role.output.endswith(" was stopped by SIGTERM.\n")


@pytest.mark.parametrize("hosts", [["-np", 1], ["-H", "localhost"]], ids=["alone", "agent"])
@pytest.mark.parametrize(("period", "second"), [(3, signal.SIGTERM), (999, signal.SIGINT)])
def test_the_grace_period_or_ctrl_c_ends_the_ranks(hosts, period, second):
    script = "trap 'echo asked' TERM INT; echo up; while :; do sleep 0.1; done"
    with Process([BPS, "run", *hosts, script], {"BYTEPS_GRACE_PERIOD": period}) as launcher:
        launcher.wait_for_output("up")
        launcher.popen.terminate()
        launcher.wait_for_output("asked")
        launcher.popen.send_signal(second)
        assert launcher.wait(25) == 143
        assert launcher.output.count("asked") == 1


def test_roles_do_not_wait_for_a_job_that_has_not_begun():
    with Job(2, 1, BYTEPS_GRACE_PERIOD=999, BYTEPS_START_TIMEOUT=999) as job:
        scheduler, server = job.start("scheduler"), job.start("server")
        wait_until(lambda: server.family()[0].net_connections())
        with socket.socket() as probe:
            wait_until(lambda: probe.connect_ex(("127.0.0.1", job.port)) == 0)
        for role in (server, scheduler):
            role.popen.terminate()
            assert role.wait(60) == 143, role.output
