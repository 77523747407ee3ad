"""Skips a test on a machine that lacks something. In CI the test fails instead."""

import os

from jobs import MXNET_PYTHON


def need(is_there, reason):
    """Skips the test unless `is_there`, or fails it if the variable CI is set."""
    if not is_there:
        import pytest  # Ranks import this module too, and must not pay for importing pytest.

        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def mxnet_python():
    """Returns the interpreter of the environment that has MXNet and the oldest TensorFlow."""
    need(MXNET_PYTHON.exists(), "./dev test installs MXNet under Python 3.10 and 3.11 only")
    return MXNET_PYTHON
