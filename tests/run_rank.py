"""The ranks' side of jobs.Program: run_rank.py FILE FUNCTION DIRECTORY."""

import os
import pickle
import sys
import types
from pathlib import Path

import byteps_like.numpy as bps

if __name__ == "__main__":
    source, name, directory = sys.argv[1:]
    sys.path.append(str(Path(source).parent))
    module = types.ModuleType("ranks_of_a_test")  # AutoGraph and pickle look a function's up.
    sys.modules[module.__name__], module.__file__ = module, source
    exec(compile(Path(source).read_bytes(), source, "exec"), vars(module))
    function = getattr(module, name)
    bps.init()
    first_rank = bps.rank()
    result = function(*pickle.loads(Path(directory, "arguments").read_bytes()))
    rank = bps.rank() if os.environ.get("BYTEPS_MIN_RANKS") else first_rank
    Path(directory, f"rank{rank}").write_bytes(pickle.dumps(result))
