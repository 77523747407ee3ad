"""`bps status`: finding jobs, and what it shows of them at each stage."""

import signal
import socket
import time
from pathlib import Path

import jobs
import pytest
from jobs import BPS, Job, Process, Program
from planted import blamed, bps_json, status, train_with

import byteps_like.numpy as bps


def refusal(*arguments, env=None, prefix=()):
    with Process([BPS, "status", *arguments], env, prefix) as process:
        assert process.wait() == 1
        (line,) = process.output.splitlines()
        return line


def test_it_finds_the_jobs_of_this_machine(netlab, tmp_path):
    here = netlab(1).prefix(0)
    assert "No job of yours" in refusal(prefix=here)
    program = Program(train_with, tmp_path / "stop", {})
    with Process([BPS, "run", "-np", 2, *program.command], None, here) as first:
        first.wait_for_output("under way")
        with Process([BPS, "status", "--interval", 0.3, "--timeout", 60], None, here) as asker:
            lines = asker.succeed().splitlines()
        assert lines[0] == "The job is running."
        assert lines[2].split()[:4] == ["Role", "Host", "State", "Step"]
        assert lines[4].split()[:4] == ["rank", "1", "host0", "running"]
        variables = {"DMLC_NUM_WORKER": 2, "DMLC_PS_ROOT_URI": "127.0.0.1"}
        variables |= {"DMLC_ROLE": "scheduler", "DMLC_PS_ROOT_PORT": 9000, "BYTEPS_JOB_TOKEN": "x"}
        with Process([jobs.BPSLAUNCH], variables, here) as second:
            sockets = Path(f"/proc/{first.popen.pid}/net/unix")
            jobs.wait_until(lambda: f"-{second.popen.pid}-" in sockets.read_text())
            listed = bps_json("status", "--timeout", 60, prefix=here)["jobs"]
            assert {job["stage"]: job["ranks"] for job in listed} == {"running": 2, "gathering": 0}
            assert bps_json("status", second.popen.pid, prefix=here)["stage"] == "gathering"
        (tmp_path / "stop").touch()
        first.succeed()


def one_rank_is_late(go):
    bps.push_pull([1.0], name="first")
    print("under way", flush=True)
    while bps.rank() == 1 and not go.exists():
        time.sleep(0.05)
    return bps.push_pull([float(bps.rank())], name="odd\x1b[2J", average=False)[0]


def test_no_question_disturbs_a_job_and_the_missing_are_named(tmp_path):
    program = Program(one_rank_is_late, tmp_path / "go")
    with Job(2, BYTEPS_JOB_TOKEN="secret") as job:
        job.start("scheduler")
        first = job.start("worker", program.command, DMLC_WORKER_ID=0)
        jobs.wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", job.port)) == 0)
        assert "another BYTEPS_JOB_TOKEN" in refusal(f"127.0.0.1:{job.port}", "--timeout", 60)
        assert status(job)["stage"] == "gathering"
        second = job.start("worker", program.command, DMLC_WORKER_ID=1)
        first.wait_for_output("under way")
        second.wait_for_output("under way")

        answer = status(job, 5)
        assert blamed(answer) == {"stuck-rank": "rank 1"} and answer["behind"] == [1]
        assert '"odd\\x1b[2J"' in answer["verdict"]
        (pending,) = answer["pending"]
        assert (pending["name"], pending["ranks"], pending["matched"]) == ("odd\x1b[2J", [0], False)
        assert [round(role["waiting_for_others"]) for role in answer["roles"]] == [1, 0]

        (rank,) = second.ranks()
        rank.send_signal(signal.SIGSTOP)
        answer = status(job, 0.1, "--timeout", 2)
        rank.send_signal(signal.SIGCONT)
        assert [role["state"] for role in answer["roles"]] == ["running", "silent"]
        assert blamed(answer) == {"silent": "rank 1"}
        (tmp_path / "go").touch()
        job.succeed()
    assert program.results() == [1, 1]


def pause(go):
    bps.suspend()
    print("suspended", flush=True)
    jobs.wait_until(go.exists)
    bps.resume(1, 0)
    return bps.push_pull([2.0], name="x")[0]


def test_a_job_that_is_regrouping(tmp_path):
    program = Program(pause, tmp_path / "go")
    with Job(1, BYTEPS_FORCE_DISTRIBUTED=1, BYTEPS_LOG_LEVEL="error") as job:
        job.start_all(program.command).workers[0].wait_for_output("suspended")
        answer = status(job)
        assert (answer["stage"], answer["roles"][0]["state"]) == ("regrouping", "away")
        (tmp_path / "go").touch()
        job.succeed()
        assert job.count("byteps_like:") == 0
    assert program.results() == [2]


@pytest.mark.parametrize(("job", "text"), [("a b", "neither HOST:PORT"), (None, "does not answer")])
def test_what_is_no_job(job, text):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert text in refusal(job or f"127.0.0.1:{unused.getsockname()[1]}")


def one_of_a_pair_is_late():
    print("under way", flush=True)
    if bps.rank() == 0:
        bps.allreduce([1.0], name="x", process_set=bps.ProcessSet([0, 1]))
    time.sleep(999)


def test_only_members_of_a_process_set_are_behind():
    program = Program(one_of_a_pair_is_late)
    with Job(1, BYTEPS_FORCE_DISTRIBUTED=1) as job:
        job.start_all(program.command, 3).workers[0].wait_for_output("under way", 3)
        jobs.wait_until(lambda: status(job, 0.3)["behind"], 60)
        assert status(job, 0.3)["behind"] == [1]
