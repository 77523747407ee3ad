"""The core's lines go through `logging`, and no reader of the log can hold a process up.

Each script is a rank whose scheduler never comes. Its core warns that it is still trying, and
then fails with a PeerLostError.
"""

import signal
import sys
import textwrap

import pytest
from jobs import Job

WARNING = "Still trying."
PRELUDE = """
import logging, os, sys, time
from contextlib import suppress
import byteps_like.numpy as bps
from byteps_like import PeerLostError

logger = logging.getLogger("byteps_like")

def wait_in_vain():
    with suppress(PeerLostError):
        bps.init()

def register_without_waiting():
    from byteps_like._config.settings import read_settings
    from byteps_like._roles import start
    return start.start_node(read_settings(os.environ))
"""


def run_script(script, status=0, **variables):
    """Return the lines of the script's standard output and error."""
    with Job(2, **{"BYTEPS_START_TIMEOUT": 3} | variables) as job:
        rank = job.start(
            "worker", ["-c", PRELUDE + textwrap.dedent(script)], launcher=[sys.executable]
        )
        assert rank.wait(120) == status, rank.output
        return rank.output.splitlines()


def is_default_warning(line):
    return line.startswith("byteps_like: Cannot reach the scheduler") and line.endswith(WARNING)


def test_lines_go_to_standard_error_before_the_error_does():
    lines = run_script("bps.init()", status=1)
    assert is_default_warning(lines[0])
    assert "PeerLostError" in lines[-1]


def test_a_replaced_stderr_gets_each_line_in_one_write():
    lines = run_script("""
        class Stream:
            def write(self, text):
                print(ascii(text))
            def flush(self):
                pass
        sys.stderr = Stream()
        wait_in_vain()
    """)
    assert lines
    for line in lines:
        assert line.startswith("'byteps_like: Cannot reach") and line.endswith(f"{WARNING}\\n'")


def test_a_script_redirects_and_formats_the_lines():
    lines = run_script("""
        logging.basicConfig(stream=sys.stdout, format="%(name)s/%(levelname)s/%(message)s")
        logger.handlers.clear()
        logger.propagate = True
        wait_in_vain()
    """)
    assert lines
    assert all(line.startswith("byteps_like/WARNING/Cannot reach") for line in lines)


@pytest.mark.parametrize(
    ("script_level", "variables", "level"),
    [
        ("ERROR", {}, "ERROR"),
        ("INFO", {}, "INFO"),
        ("ERROR", {"BYTEPS_LOG_LEVEL": "warning"}, "WARNING"),
        ("INFO", {"HOROVOD_LOG_LEVEL": "fatal"}, "ERROR"),
    ],
    ids=str,
)
def test_only_a_variable_that_is_set_overrides_the_scripts_level(script_level, variables, level):
    script = f"""
        logger.setLevel({script_level!r})
        wait_in_vain()
        print(logging.getLevelName(logger.level))
    """
    *warnings, final_level = run_script(script, **variables)
    assert final_level == level
    assert bool(warnings) == (level != "ERROR")


def test_the_core_follows_a_level_that_is_set_while_it_runs():
    lines = run_script("""
        logger.setLevel(logging.ERROR)
        node = register_without_waiting()
        logger.setLevel(logging.WARNING)
        with suppress(PeerLostError):
            node.wait_ended()
    """)
    assert is_default_warning(lines[0])


@pytest.mark.parametrize(
    "setup", ["pass", "logger.handlers = [logging.StreamHandler()]"], ids=["default", "own handler"]
)
def test_a_stalled_reader_does_not_hang_or_abort_the_exit(setup):
    lines = run_script(f"""
        {setup}
        reader, writer = os.pipe2(os.O_NONBLOCK)
        with suppress(BlockingIOError):
            while True:
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
        os.dup2(writer, 2)
        wait_in_vain()
        print("done")
    """)
    assert lines == ["done"]


@pytest.mark.parametrize("level", ["WARNING", "ERROR"])
def test_lines_appear_after_the_interpreter_has_ended_if_the_level_allows(level):
    script = f"""
        from byteps_like._native import core
        assert core.finish_at_exit(register_without_waiting())
        logger.setLevel({level!r})
    """
    lines = run_script(script, status=1)
    assert any(map(is_default_warning, lines)) == (level == "WARNING")


def test_a_forked_child_logs_through_the_logger_that_it_has_inherited():
    lines = run_script("""
        logger.handlers[0].setFormatter(logging.Formatter("%(process)d %(message)s"))
        if (child := os.fork()) == 0:
            wait_in_vain()
            os._exit(0)
        os.waitpid(child, 0)
        print(child)
    """)
    assert lines[0].startswith(f"{lines[-1]} Cannot reach")


def test_the_reason_for_a_forced_exit_appears_although_python_holds_the_gil(tmp_path):
    pipe = tmp_path / "pipe"  # A rank kills itself when its launcher's pipe vanishes.
    pipe.touch()
    script = """
        import ctypes
        node = register_without_waiting()
        sys.setswitchinterval(1000)
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        libc.unlink(os.environb[b"_BYTEPS_LAUNCHER_PIPE"])
        libc.sleep(1000)
    """
    lines = run_script(
        script, -signal.SIGKILL, _BYTEPS_LAUNCHER_PIPE=pipe, BYTEPS_START_TIMEOUT=600
    )
    assert lines[-1] == "byteps_like: This rank's launcher has died, so the rank stops too."


def test_the_logs_thread_ends_when_it_has_no_lines():
    lines = run_script("""
        from pathlib import Path
        def thread_names():
            with suppress(OSError):  # A thread has just ended.
                return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        def note_thread(record):
            print(Path("/proc/thread-self/comm").read_text(), end="")
        logger.addFilter(note_thread)
        wait_in_vain()
        while (names := thread_names()) is None or "bps-log\\n" in names:
            time.sleep(0.01)
    """)
    assert set(lines) == {"bps-log"}


def test_a_scripts_own_configuration_of_logging_does_not_silence_the_lines():
    script = """
        import logging.config
        node = register_without_waiting()
        logging.config.dictConfig({"version": 1})
        with suppress(PeerLostError):
            node.wait_started()
    """
    assert any(map(is_default_warning, run_script(script)))


def test_a_script_can_join_all_threads_after_a_line():
    script = """
        import threading
        wait_in_vain()
        for thread in threading.enumerate():
            if thread is not threading.main_thread():
                thread.join(10)
    """
    assert any(map(is_default_warning, run_script(script)))
