import pytest
from jobs import Process


@pytest.mark.timeout(900)
def test_policies(native):
    with Process([native("policies")]) as suite:
        assert "PASSED" in suite.succeed()
