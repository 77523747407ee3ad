import re

import pytest
from jobs import Process


@pytest.mark.timeout(900)
@pytest.mark.parametrize("van", ["tcp", "shm"])
def test_van_conforms(native, van):
    with Process([native("conformance"), f"--gtest_filter=*/{van}"]) as suite:
        assert int(re.search(r"PASSED  \] (\d+)", suite.succeed())[1]) > 10
