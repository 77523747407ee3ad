"""`bps run` on one machine: arguments, variables, signals, exit statuses and bad input."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
from jobs import BPS, Process, wait_until

import byteps_like

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def run(*arguments, **variables):
    return Process([BPS, "run", *arguments], variables)


def gone(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(running, processes))


def test_arguments_arrive_unchanged_and_another_jobs_variables_do_not():
    words = ["two words", "$HOME", "it's", "", "-np", "--help", "*", ";"]
    with run("-np", 2, "A=b c", sys.executable, "-c", SHOW, *words, DMLC_NUM_WORKER=4) as launcher:
        ranks = [json.loads(line) for line in launcher.lines_of_ranks()]
    assert sorted(environ["BYTEPS_LOCAL_RANK"] for _, environ in ranks) == ["0", "1"]
    for arguments, environ in ranks:
        assert arguments == words
        assert (environ["A"], environ["DMLC_NUM_WORKER"]) == ("b c", "1")


@pytest.mark.parametrize("given", [None, 7])
def test_one_word_goes_to_a_shell_and_ranks_share_the_cores(monkeypatch, given):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with run("-np", 2, "echo $OMP_NUM_THREADS | cat", OMP_NUM_THREADS=given) as launcher:
        share = given or max(len(os.sched_getaffinity(0)) // 2, 1)
        assert launcher.lines_of_ranks() == [str(share)] * 2


def test_the_exec_helper_leaves_no_trace_in_a_rank():
    """A Python with this PYTHONHOME could not start, and any Python ignores SIGPIPE."""
    flags = ["-np", 1, "-x", "PYTHONHOME=/nowhere", "-x", "LC_CTYPE=C"]
    with run(*flags, "cat", "/proc/self/status", "/proc/self/environ") as launcher:
        output = launcher.succeed()
    ignored = int(re.search(r"SigIgn:\s*(\w+)", output)[1], 16)
    assert not any(ignored >> (number - 1) & 1 for number in (signal.SIGPIPE, signal.SIGXFSZ))
    assert "PYTHONHOME=/nowhere\0" in output and "LC_CTYPE=C\0" in output
    assert "_BYTEPS_TASK_" not in output


def test_the_first_failure_stops_the_rest_and_sets_the_status():
    script = (
        'if [ $BYTEPS_LOCAL_RANK = 1 ]; then exit 5; fi; trap "" TERM; sleep 1000 & echo $!; wait'
    )
    with run("-np", 2, script) as launcher:
        assert launcher.wait(60) == 5
        sleeper, message = launcher.output.splitlines()
    assert message.startswith("bps: Local rank 1 on ")
    wait_until(
        lambda: not psutil.pid_exists(int(sleeper)) or gone([psutil.Process(int(sleeper))]), 30
    )


def test_a_ranks_own_status_survives_the_jobs_failure():
    script = (
        "import sys, byteps_like.numpy as bps; bps.init();"
        "sys.exit(3) if bps.rank() else bps.push_pull([1.0], name='x')"
    )
    with run("-np", 2, sys.executable, "-c", script) as launcher:
        assert launcher.wait(60) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("behind_a_shell", [False, True])
def test_no_rank_outlives_the_launcher(number, behind_a_shell):
    script = (
        "import time, byteps_like.numpy as bps; bps.init(); print('up', flush=True);time.sleep(999)"
    )
    command = [sys.executable, "-c", script]
    with run(
        "-np", 2, *([shlex.join(command) + "; true"] if behind_a_shell else command)
    ) as launcher:
        launcher.wait_for_output("up", 2)
        family = launcher.family()
        launcher.popen.send_signal(number)
        assert launcher.wait(20) in (128 + number, -signal.SIGKILL)
        wait_until(lambda: gone(family), 20)


def test_a_killed_launcher_takes_even_processes_that_have_not_called_init():
    with run("-np", 2, "sleep 999 & echo up; wait") as launcher:
        launcher.wait_for_output("up", 2)
        family = launcher.family()
        launcher.popen.kill()
        assert len(family) == 5
        wait_until(lambda: gone(family), 20)


# The handlers use os.write(), because a handler cannot print while another print is under way. The
# sleeps are short, because a signal that comes just before a sleep is handled only after it.
SAVES = r"""
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"noticed\n"))
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), os.write(1, b"saved\n"), sys.exit()))
os.write(1, b"up\n")
while True: time.sleep(0.1)
"""


def test_signals_reach_ranks_behind_a_shell_and_leave_time_to_save():
    command = "trap : USR1; " + shlex.join([sys.executable, "-c", SAVES]) + "; true"
    with run("-np", 2, command) as launcher:
        launcher.wait_for_output("up", 2)
        family = launcher.family()
        launcher.popen.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(process.status() == "stopped" for process in family), 20)
        launcher.popen.send_signal(signal.SIGCONT)
        launcher.popen.send_signal(signal.SIGUSR1)
        launcher.wait_for_output("noticed", 2)
        launcher.popen.send_signal(signal.SIGTERM)
        assert launcher.wait(60) == 128 + signal.SIGTERM
        assert launcher.output.count("saved") == 2


def test_a_rank_that_ends_without_init():
    script = "import os, byteps_like.numpy as b; int(os.environ['BYTEPS_LOCAL_RANK']) or b.init()"
    with run("-np", 2, sys.executable, "-c", script) as launcher:
        assert launcher.wait(60) == 1
        assert "ended without calling init()" in launcher.output


def test_two_jobs_share_a_machine():
    script = (
        "import sys, time, byteps_like.numpy as bps; bps.init(); time.sleep(1);"
        "assert bps.push_pull([int(sys.argv[1])], name='x') == int(sys.argv[1])"
    )
    command = ["-np", 2, sys.executable, "-c", script]
    with run(*command, 10) as first, run(*command, 20) as second:
        assert first.succeed() == second.succeed()
        assert first.output == "byteps_like: 2 ranks on 1 host and 0 servers, over shared memory.\n"


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        (["-np", "0", "true"], {}, "'0' is not a whole number"),
        (["true"], {}, "-np"),
        (["-np", "3", "-H", "localhost:2", "true"], {}, "only 2 slots"),
        (["-H=-oProxyCommand=id", "true"], {}, "is no host name"),
        (["-np", "2", "--max-np", "4", "true"], {}, "Give --min-np too"),
        (["-np", "2", "--host-discovery-script", "exit 3", "true"], {}, "exited with status 3"),
        (["-np", "2", "--mpi-args=-x A", "true"], {}, "not supported"),
        (["-np", "2", "-x", "NOT_SET_HERE", "true"], {}, "is not set here"),
        (["-np", "2"], {}, "A command is needed"),
        (["-np", "2", "no-such-program", "x"], {}, "Cannot run 'no-such-program'"),
        (["-np", "2", "true"], {"BYTEPS_TIMEOUT": "soon"}, "BYTEPS_TIMEOUT is 'soon'"),
    ],
)
def test_bad_input(arguments, variables, text):
    with run(*arguments, **variables) as launcher:
        assert launcher.wait(30) != 0
        assert text in launcher.output.splitlines()[-1]
        assert "Traceback" not in launcher.output


def test_horovodruns_flags_become_variables():
    flags = ["--no-stall-check", "--log-level", "INFO", "--fusion-threshold-mb=32", "--autotune"]
    with run("-np", 1, *flags, "echo $BYTEPS_STALL_WARNING $BYTEPS_LOG_LEVEL $HOROVOD_SIZE") as job:
        assert job.succeed() == "0 INFO 1\n"


def test_a_flood_of_output_arrives_whole_and_in_order():
    with run("-H", "localhost:2", "seq 500000") as launcher:
        lines = launcher.succeed().splitlines()
    for label in ("[0] ", "[1] "):
        assert [int(x[4:]) for x in lines if x.startswith(label)] == list(range(1, 500001))


@pytest.mark.parametrize("reader", ["stalled", "gone"])
def test_ctrl_c_leaves_time_to_save_whatever_the_reader_does(tmp_path, reader):
    saves = f"sleep 1; echo saving; touch {tmp_path}/saved; exit"
    script = f"trap '{saves}' INT; touch {tmp_path}/up; " + (
        "yes" if reader == "stalled" else "while :; do sleep 0.1; done"
    )
    command = [BPS, "run", "-H", "localhost", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        try:
            wait_until((tmp_path / "up").exists, 60)
            if reader == "gone":
                launcher.stdout.close()
            else:
                launcher.stdout.peek()
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(60) == 130
        finally:
            launcher.kill()
    assert (tmp_path / "saved").exists()


def test_the_wait_for_the_job_begins_with_the_first_init():
    script = "import time; time.sleep(5); import byteps_like.numpy as bps; bps.init()"
    with run("-np", 1, "--min-np", 1, sys.executable, "-c", script, BYTEPS_START_TIMEOUT=3) as job:
        assert "Waiting" not in job.succeed()


def test_a_host_file_from_windows(tmp_path):
    (tmp_path / "hosts").write_text("# mine\r\nLOCALHOST\tslots = 2\r\n", "utf-16")
    with run("--hostfile", tmp_path / "hosts", "echo $RANK") as launcher:
        assert sorted(launcher.lines_of_ranks()) == ["[0] 0", "[1] 1"]


def test_every_command_has_help_with_an_example():
    with Process([BPS, "--help"]) as overview:
        commands = re.findall(r"^    (\w+) ", overview.succeed(), re.M)
    assert {"run", "doctor", "plan", "bench"} <= set(commands)
    for command in commands:
        with Process([BPS, command, "--help"]) as process:
            assert re.search(rf"examples?:\s+.*bps {command}", process.succeed())


def test_version():
    with Process([BPS, "--version"]) as process:
        assert process.succeed() == f"{byteps_like.__version__}\n"


def test_a_large_environment_reaches_the_ranks():
    """It takes over half of the 2 MiB that Linux allows by default."""
    variables = {f"LARGE{number}": str(number % 10) * 100_000 for number in range(11)}
    with Process([BPS, "run", "-np", 1, "sh", "-c", "echo ${#LARGE3}"], variables) as launcher:
        assert launcher.succeed().split() == ["100000"]


VANISHES = """
import os, sys, byteps_like.numpy as bps
bps.init()
bps.barrier()
if bps.rank() == 1:
    print("my last words", file=sys.stderr, flush=True)
    os._exit(0)
bps.barrier()
"""


def test_the_last_words_of_a_rank_that_vanishes_with_status_0_are_repeated():
    with Process([BPS, "run", "-H", "localhost:2", sys.executable, "-c", VANISHES]) as launcher:
        assert launcher.wait(120) != 0
        assert "my last words" in launcher.output.partition("The last that [1] wrote to stderr")[2]
