"""The fixtures that all tiers share, and the markers that follow from fixtures and folders."""

import os
import platform
import signal
from collections import defaultdict
from contextlib import ExitStack

import pytest
from jobs import ROOT
from needs import need
from netlab import Cluster
from programs import BUILD_TIMEOUT, build
from requirements import requirements_of

# A shell starts background jobs with SIGINT ignored, and the ranks would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests share the cores, so the idle threads of OpenMP and OpenBLAS must sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def pytest_itemcollected(item):
    """Sets the markers, which pyproject.toml describes."""
    has_own_timeout = item.get_closest_marker("timeout") is not None
    markers = {
        "root": "as_root" in item.fixturenames,
        "vm": "soft_roce" in item.fixturenames,
        "tensorflow": "tensorflow" in requirements_of(item.path),
        "slow": has_own_timeout or item.path.is_relative_to(ROOT / "tests/system"),
    }
    for name, applies in markers.items():
        if applies:
            item.add_marker(name)
    if "native" in item.fixturenames and not has_own_timeout:
        item.add_marker(pytest.mark.timeout(BUILD_TIMEOUT))


def pytest_collection_modifyitems(items):
    """Puts the files with the longest timeouts first, so that none runs alone at the end."""
    longest_timeout = defaultdict(int)
    for item in items:
        if marker := item.get_closest_marker("timeout"):
            longest_timeout[item.path] = max(longest_timeout[item.path], marker.args[0])
    items.sort(key=lambda item: -longest_timeout[item.path])


@pytest.fixture(scope="session")
def as_root():
    """Skips the test unless it runs as root."""
    need(os.geteuid() == 0, "this test needs root")


@pytest.fixture
def netlab(as_root):
    """A function that makes a `netlab.Cluster`, which lasts until the end of the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Cluster(*arguments, **options))


@pytest.fixture
def soft_roce():
    """Skips the test unless this machine can run the guest of support/guest.py."""
    if platform.machine() != "x86_64":
        pytest.skip("the guest is an x86-64 machine, and runs the host's programs")


@pytest.fixture(scope="session")
def native():
    """A function that builds one of the programs of tests/Makefile, and returns its path."""
    return build
