"""Builds the programs of tests/Makefile."""

import fcntl
import functools
import os
import subprocess
import sys

from jobs import ROOT

# `make` may have to compile the whole core.
BUILD_TIMEOUT = 1800


@functools.cache
def build(name):
    """Builds one program or library, and returns its path."""
    command = ["make", "-s", f"-j{len(os.sched_getaffinity(0))}"]
    command += [f"PYTHON={sys.executable}", f"../build/native/{name}"]
    with open(ROOT / "tests/Makefile") as lock:  # Other tests may be building too.
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(command, cwd=ROOT / "tests", check=True, timeout=BUILD_TIMEOUT)
    return ROOT / "build/native" / name
