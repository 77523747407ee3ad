"""The script that each rank of a jobs.Program runs.

    run_rank.py FILE FUNCTION DIRECTORY

The tests start thousands of ranks, so this script keeps their start short in two ways. Importing
pytest would nearly double it, so a rank leaves out the file's tests, marks and fixtures, and
imports pytest only on first use. Garbage collection among a framework's modules would add another
half, so the collector is off during the imports and ignores their objects afterwards.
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


class LazyPytest:
    """Stands in for the module pytest, and imports it when an attribute is needed."""

    def __getattr__(self, name):
        if name.startswith("_"):  # Frameworks inspect a function's globals.
            raise AttributeError(name)
        return getattr(importlib.import_module("pytest"), name)


def load(source):
    """Runs a test's file without the statements that are for pytest, and returns its module."""
    text = Path(source).read_text()
    lines, tree = text.split("\n"), ast.parse(text, source)

    def is_for_pytest(statement):
        heads = [statement, *getattr(statement, "decorator_list", ())]
        return any(FOR_PYTEST.match(lines[head.lineno - 1]) for head in heads)

    tree.body = [statement for statement in tree.body if not is_for_pytest(statement)]
    sys.path.append(str(Path(source).parent))
    # AutoGraph and pickle look a function's module up in sys.modules.
    module = types.ModuleType("ranks_of_a_test")
    sys.modules[module.__name__], module.__file__, module.pytest = module, source, LazyPytest()
    exec(compile(tree, source, "exec"), vars(module))
    return module


if __name__ == "__main__":
    gc.disable()
    import byteps_like.numpy as bps

    source, name, directory = sys.argv[1:]
    function = getattr(load(source), name)
    gc.freeze()
    if sys.modules.keys() & {"torch", "tensorflow", "jax"}:
        # These go on importing and tracing, which makes millions of objects that stay alive.
        gc.set_threshold(50_000)
    gc.enable()
    bps.init()
    first_rank = bps.rank()
    result = function(*pickle.loads(Path(directory, "arguments").read_bytes()))
    rank = bps.rank() if os.environ.get("BYTEPS_MIN_RANKS") else first_rank
    Path(directory, f"rank{rank}").write_bytes(pickle.dumps(result))
