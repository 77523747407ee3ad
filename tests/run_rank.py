"""The ranks' side of jobs.Program: run_rank.py FILE FUNCTION DIRECTORY.

Importing pytest would nearly double the start of a rank, and the tests start thousands. So a rank
leaves out the file's tests, marks and fixtures, and imports pytest when it first uses it.
Collecting garbage among a framework's modules would add another half, so they are kept from that.
"""

import ast
import gc
import importlib
import os
import pickle
import re
import sys
import types
from pathlib import Path

FOR_PYTEST = re.compile(r"def test_|import pytest$|\w+ = pytest\.mark\.|@pytest\.fixture")


class LatePytest:
    def __getattr__(self, name):
        if name.startswith("_"):  # Frameworks look a function's globals over.
            raise AttributeError(name)
        return getattr(importlib.import_module("pytest"), name)


def load(source):
    text = Path(source).read_text()
    lines, tree = text.split("\n"), ast.parse(text, source)

    def is_for_pytest(statement):
        heads = [statement, *getattr(statement, "decorator_list", ())]
        return any(FOR_PYTEST.match(lines[head.lineno - 1]) for head in heads)

    tree.body = [statement for statement in tree.body if not is_for_pytest(statement)]
    sys.path.append(str(Path(source).parent))
    module = types.ModuleType("ranks_of_a_test")  # AutoGraph and pickle look a function's up.
    sys.modules[module.__name__], module.__file__, module.pytest = module, source, LatePytest()
    exec(compile(tree, source, "exec"), vars(module))
    return module


if __name__ == "__main__":
    gc.disable()
    import byteps_like.numpy as bps

    source, name, directory = sys.argv[1:]
    function = getattr(load(source), name)
    gc.freeze()
    gc.enable()
    bps.init()
    first_rank = bps.rank()
    result = function(*pickle.loads(Path(directory, "arguments").read_bytes()))
    rank = bps.rank() if os.environ.get("BYTEPS_MIN_RANKS") else first_rank
    Path(directory, f"rank{rank}").write_bytes(pickle.dumps(result))
