"""The RDMA vans on Soft-RoCE devices, in the emulated machine of support/guest.py."""

from pathlib import Path

import pytest
from guest import ADDRESSES, PYTHON, in_guest
from jobs import ROOT
from suites import gtest_cases, run_gtest, run_pytest

CONFORMANCE_CASES = gtest_cases(ROOT / "tests/integration/transports/conformance.cc")


@pytest.mark.timeout(2700)
def test_jobs_on_soft_roce(soft_roce):
    """Runs on_soft_roce.py, all of whose tests share one boot."""
    # The default folder in /tmp may be the host's, which the guest's root does not own.
    arguments = ["--basetemp=/run/pytest", "--durations=0"]
    arguments.append(Path(__file__).with_name("on_soft_roce.py"))
    print(run_pytest(PYTHON, arguments, 21, start=in_guest(2400, devices=2), seconds=2500))


@pytest.mark.parametrize(("van", "devices"), [("verbs", 1), ("verbs", 2), ("fabric", 2)])
def test_van_conforms_on_soft_roce(soft_roce, native, van, devices):
    variables = {"LISTEN_ON": f"{ADDRESSES['rxe0']}:0", "FI_UNIVERSE_SIZE": 16}
    start = in_guest(600, devices)
    run_gtest(native("conformance"), CONFORMANCE_CASES, van, variables, start, seconds=700)
