"""Writes tests/data/0.1.0/. Run it with version 0.1.0 installed, as tests/data/README.md says."""

import shutil
import sys

from jobs import BPS, Job, Process
from released import FOLDER, run_program

import byteps_like

RECORDED = """
import numpy as np, byteps_like.numpy as bps

bps.init()
bps.broadcast_parameters({"weight": np.zeros(4)}, 0)
for _ in range(4):
    bps.push_pull(np.ones(100_000, "f4"), name="weight")
    bps.allgather(np.ones(2), name="loss")
"""


def record():
    with Job(2, 1, BYTEPS_TRACE_ON=1, BYTEPS_TRACE_START_STEP=1) as job:
        job.start_all([sys.executable, "-c", RECORDED]).succeed()
        (FOLDER / "recordings").mkdir()
        for role in job.roles:
            for file in role.directory.rglob("*.bpstrace"):
                shutil.copy(file, FOLDER / "recordings")
    with Process([BPS, "timeline", FOLDER / "recordings", "--output", ".", "--json"]) as timeline:
        (FOLDER / "bps-timeline.json").write_text(timeline.succeed())
        shutil.copy(timeline.directory / "timeline.json", FOLDER / "trace.json")


def main(mxnet_python):
    assert byteps_like.__version__ == "0.1.0"
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    record()
    for program in ("numpy_program.py", "torch_program.py", "keras_program.py"):
        run_program(sys.executable, program, "write")
    run_program(mxnet_python, "mxnet_program.py", "write")
    for is_asynchronous in (0, 1):
        run_program(mxnet_python, "gluon_program.py", "write", BYTEPS_ENABLE_ASYNC=is_asynchronous)


if __name__ == "__main__":
    main(*sys.argv[1:])
