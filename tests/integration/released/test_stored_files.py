"""What version 0.1.0 has stored opens, and gives the results that it gave there.

tests/data/README.md says how the files were written.
"""

import json
import sys

import pytest
from jobs import BPS, Process
from needs import mxnet_python
from released import FOLDER, run_program


@pytest.mark.parametrize("program", ["numpy_program.py", "torch_program.py", "keras_program.py"])
def test_training_resumes(program):
    run_program(sys.executable, program, "resume")


def test_training_resumes_in_mxnet():
    run_program(mxnet_python(), "mxnet_program.py", "resume")


def check_contains(new, old, path="the document"):
    """Checks that a JSON document has all of an older one. Its objects may have more fields."""
    if isinstance(old, dict):
        for field, value in old.items():
            check_contains(new[field], value, f"{path}.{field}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            check_contains(*pair, f"{path}[{index}]")
    else:
        assert new == pytest.approx(old), path


def test_recordings_give_the_same_figures_and_the_same_trace():
    with Process([BPS, "timeline", FOLDER / "recordings", "--output", ".", "--json"]) as timeline:
        figures = json.loads(timeline.succeed())
        trace = json.loads((timeline.directory / "timeline.json").read_text())
    check_contains(figures, json.loads((FOLDER / "bps-timeline.json").read_text()))
    check_contains(trace, json.loads((FOLDER / "trace.json").read_text()))
