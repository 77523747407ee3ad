"""What a test needs and a machine may lack. That skips the test, but fails it in CI."""

import os

from jobs import MXNET_PYTHON


def need(is_there, reason):
    if not is_there:
        import pytest  # Not before: see run_rank.py.

        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def mxnet_python():
    need(MXNET_PYTHON.exists(), "./dev test installs MXNet under Python 3.10 and 3.11 only")
    return MXNET_PYTHON
