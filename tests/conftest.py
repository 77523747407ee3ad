import fcntl
import os
import platform
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from jobs import ROOT
from needs import need
from netlab import Cluster

# A shell starts background jobs with SIGINT ignored, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Files with long tests go first, so that none is left running alone at the end."""
    long = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture
def netlab():
    """Makes one emulated cluster for the test."""
    need(os.geteuid() == 0, "netlab needs root")
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Cluster(*arguments, **options))


@pytest.fixture
def soft_roce():
    if platform.machine() != "x86_64":
        pytest.skip("the guest runs this machine's programs, and is an x86-64")


@pytest.fixture(scope="session")
def native():
    """Builds one of the Makefile's programs, and returns its path."""

    def build(name):
        command = ["make", "-s", f"-j{len(os.sched_getaffinity(0))}", f"PYTHON={sys.executable}"]
        with open(ROOT / "tests/Makefile") as lock:  # Tests run side by side.
            fcntl.flock(lock, fcntl.LOCK_EX)
            command.append(f"../build/native/{name}")
            subprocess.run(command, cwd=ROOT / "tests", check=True, timeout=900)
        return ROOT / "build/native" / name

    return build
