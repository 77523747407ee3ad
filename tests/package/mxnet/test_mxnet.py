import re
from pathlib import Path

import pytest
from jobs import ROOT, Process
from needs import mxnet_python


@pytest.mark.timeout(900)
def test_mxnet_and_the_numpy_api_under_the_old_numpy():
    python = mxnet_python()
    tests = [
        Path(__file__).with_name("in_its_environment.py"),
        ROOT / "tests/package/test_numpy.py",
    ]
    with Process([python, "-m", "pytest", "-p", "no:cacheprovider", *tests]) as process:
        assert re.search(r"= \d\d passed", process.succeed(800))
    with Process([python, "-c", "import numpy; print(numpy.__version__)"]) as process:
        assert process.succeed().startswith("1.23.")
