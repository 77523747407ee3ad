"""Runs suites under the Python that has MXNet, and with it the oldest supported NumPy."""

import pytest
from jobs import ROOT, Process
from needs import mxnet_python
from suites import run_pytest

# How many tests each has. None of them needs a GPU, so none may be skipped.
SUITES = {"mxnet/in_its_environment.py": 47, "mxnet/kvstore.py": 5, "numpy/test_numpy.py": 6}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("suite", SUITES)
def test_every_test_of_the_suite_passes(suite):
    count = SUITES[suite]
    output = run_pytest([mxnet_python()], [ROOT / "tests/integration" / suite], count, seconds=800)
    assert f"collected {count} items" in output


def test_that_python_has_the_oldest_numpy():
    with Process([mxnet_python(), "-c", "import numpy; print(numpy.__version__)"]) as process:
        assert process.succeed().startswith("1.23.")
