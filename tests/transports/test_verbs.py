import re

import pytest
from guest import PYTHON, run_in_guest
from jobs import ROOT


@pytest.mark.timeout(2700)
def test_jobs_on_soft_roce(soft_roce):
    """One boot serves all of on_soft_roce.py."""
    tests = ROOT / "tests/transports/on_soft_roce.py"
    command = [*PYTHON, "-m", "pytest", "-p", "no:cacheprovider", "--durations=0", tests]
    command.append("--basetemp=/run/pytest")  # That in /tmp may be the host's, and not root's.
    output = run_in_guest(command, 2400, devices=2)
    print(output)
    assert re.search(r"= \d\d passed in ", output)
