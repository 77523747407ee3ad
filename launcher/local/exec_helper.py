"""Prepares a new process, and then replaces it with a task's command.

    python -S exec_helper.py LAUNCHER_PID DEATH_PIPE NOTICE_PIPE CPUS COMMAND...

These steps must run in the child, before the command can start other processes. Popen's
`preexec_fn` could run them, but it may deadlock in a launcher that has threads.

The helper starts with the launcher's own variables, under which this Python is known to work. The
task's variables come behind a prefix, so that they reach the command exactly as they were given.
A long value that the launcher has too comes only once, since an environment's size is limited.
Every rank waits for this script, so it imports as little as it can.
"""

import ctypes
import fcntl
import os
import sys

VARIABLE_PREFIX = "_BYTEPS_TASK_"
SHARED_PREFIX = "_BYTEPS_SHARED_"  # The task has the launcher's value of this variable.
_PR_SET_PDEATHSIG = 1
# These are Linux's numbers. The module `signal` is too slow to import here.
_SIGKILL, _SIGPIPE, _SIGXFSZ = 9, 13, 25
_libc = ctypes.CDLL(None)


def _die_with_launcher(launcher_pid: int, death_pipe: int) -> None:
    """Have the kernel kill this process, and all that it starts, when the launcher dies."""
    _libc.prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    # That covers only this process. But the launcher holds the only write end of the pipe, and when
    # that end closes, O_ASYNC sends a signal of our choice to our whole process group.
    try:
        fcntl.fcntl(death_pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(death_pipe, fcntl.F_SETSIG, _SIGKILL)
        fcntl.fcntl(death_pipe, fcntl.F_SETFL, os.O_ASYNC)
    except OSError:  # Some sandboxes do not support it.
        pass
    if os.getppid() != launcher_pid:  # It has died already.
        sys.exit(1)


def _bind_to(cpus: str) -> None:
    try:  # noqa: SIM105, since contextlib is slow to import.
        os.sched_setaffinity(0, map(int, cpus.split(",")))
    except OSError:  # Some sandboxes forbid it.
        pass


def main() -> None:
    launcher_pid, death_pipe, notice_pipe, cpus, *command = sys.argv[1:]
    for number in (_SIGPIPE, _SIGXFSZ):  # Python ignores these, and the command would inherit that.
        _libc.signal(number, None)  # A null handler is SIG_DFL.
    _die_with_launcher(int(launcher_pid), int(death_pipe))
    if cpus:
        _bind_to(cpus)
    environment = {}
    for name, value in os.environ.items():
        if name.startswith(VARIABLE_PREFIX):
            environment[name.removeprefix(VARIABLE_PREFIX)] = value
        elif name.startswith(SHARED_PREFIX):
            shared = name.removeprefix(SHARED_PREFIX)
            environment[shared] = os.environ[shared]
    os.set_inheritable(int(notice_pipe), False)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        # This is `Notice.EXEC_FAILED` in supervisor.py.
        os.write(int(notice_pipe), f"E{os.getpid()} {error.errno}\0".encode())
        sys.exit(127)


if __name__ == "__main__":
    main()
