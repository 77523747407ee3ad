"""The ranks' side of jobs.Program: run_rank.py FILE FUNCTION DIRECTORY."""

import pickle
import runpy
import sys
from pathlib import Path

import byteps_like.numpy as bps

if __name__ == "__main__":
    source, name, directory = sys.argv[1:]
    sys.path.append(str(Path(source).parent))
    function = runpy.run_path(source)[name]
    bps.init()
    result_file = Path(directory, f"rank{bps.rank()}")
    result = function(*pickle.loads(Path(directory, "arguments").read_bytes()))
    result_file.write_bytes(pickle.dumps(result))
