"""Builds the arguments with which a launcher runs the user's command, or a module of ours."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence


def as_arguments(command: Sequence[str]) -> list[str]:
    """Turn the user's command into arguments for exec.

    A single word that is not a file is a command line for the shell. Several words reach the
    program exactly as they are, except that leading NAME=VALUE words set variables.
    """
    if len(command) == 1 and not os.path.isfile(command[0]):
        return ["/bin/sh", "-c", command[0]]
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        return ["env", *command]
    return list(command)


def module_arguments(name: str) -> tuple[str, str]:
    """Return Python's arguments for running a module.

    They act like `-m`, except that a clone in the current folder cannot hide the installed package.
    """
    search = "import sys; sys.path[:] = filter(None, sys.path)"
    return "-c", f"{search}; import runpy; runpy.run_module({name!r}, run_name='__main__')"
