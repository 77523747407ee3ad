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


@pytest.mark.parametrize("program", ["mxnet_program.py", "gluon_program.py"])
def test_training_resumes_in_mxnet(program):
    run_program(mxnet_python(), program, "resume")


WHOLE_COMPRESSORS = """
import pathlib, pickle, sys

compressors = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())

import numpy as np, byteps_like.numpy as bps

bps.init()
values = np.zeros(16, "f4")
values[:2] = 4097, 1026
print([bps.allreduce(values, name="x", compression=one)[:2].tolist() for one in compressors])
"""


def test_whole_compressors_open_before_any_plugin_is_imported():
    command = [sys.executable, "-c", WHOLE_COMPRESSORS, FOLDER / "whole-compressors.pickle"]
    with Process([BPS, "run", "-np", 2, *command]) as job:
        unchanged, fp16, bf16, topk = (
            [4097.0, 1026.0],
            [4096.0, 1026.0],
            [4096.0, 1024.0],
            [4097.0, 0.0],
        )
        assert job.succeed().count(str([unchanged, fp16, bf16, topk])) == 2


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
