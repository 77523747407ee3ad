"""Runs the backend tests that the installed PyTorch ships.

    python pytorchs_tests.py BACKEND RANKS [TEST...]

It prints each test's outcome and the totals, and exits with 1 if a test fails. The tests are
imported once, and each gets ranks of its own by a fork.
"""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

import torch

SECONDS_FOR_A_TEST = 300
FORK = multiprocessing.get_context("fork")


class AlsoGloo(str):
    """A backend's name that passes a test's check for "gloo" too."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def load(backend, ranks):
    """The tests' class, with all the tests that PyTorch would run on Gloo.

    Many tests are only for a backend named "gloo". Their decorators read the name at the import,
    so the real name is given only afterwards.
    """
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), INIT_METHOD="file://")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    decorators = importlib.import_module("torch.testing._internal.common_distributed")
    # These would start ranks only to find that there is no GPU.
    decorators.skip_if_no_gpu = needs_a_gpu = unittest.skip("needs a GPU")
    decorators.skip_if_lt_x_gpu = lambda _: needs_a_gpu
    # PyTorch runs the tests of subgroups from 8 ranks on, though 3 are enough for them.
    decorators.skip_if_small_worldsize = unittest.skipIf(ranks < 3, "needs a subgroup")
    theirs = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    theirs.BACKEND, os.environ["BACKEND"] = AlsoGloo(backend), backend
    # Each rank would import these again.
    for module in ("torch._dynamo", "byteps_like.torch._backend.creation"):
        importlib.import_module(module)
    return theirs, type("Tests", (theirs.TestDistBackend, theirs.DistributedTest._DistTestBase), {})


def run_rank(tests, name, rank, folder):
    with open(folder / "output", "ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    unused_end, pipe = FORK.Pipe()  # PyTorch's own runner asks for stack traces through it.
    with unused_end:
        tests._run(rank, name, str(folder / "store"), pipe)


def exit_statuses(processes):
    """Once a rank has failed or skipped, the others are not worth waiting for."""
    deadline = time.monotonic() + SECONDS_FOR_A_TEST
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if time.monotonic() > deadline or any(each.exitcode for each in processes):
            break
        multiprocessing.connection.wait(running, deadline - time.monotonic())
    for process in processes:
        process.kill()
        process.join()
    return {process.exitcode for process in processes}


def run(theirs, tests, name, ranks):
    """The outcome, and what the ranks have written."""
    if getattr(getattr(tests, name), "__unittest_skip__", False):
        return "skipped", ""
    skips = {skip.exit_code for skip in theirs.TEST_SKIPS.values()}
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        for needed in ("barrier", "test_dir"):
            (folder / needed).mkdir()
        os.environ["TEMP_DIR"] = directory
        theirs.INIT_METHOD = f"file://{folder}/second_store"
        processes = [
            FORK.Process(target=run_rank, args=(tests, name, rank, folder)) for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        statuses = exit_statuses(processes)
        output = (folder / "output").read_text(errors="replace")
    if statuses == {0}:
        return "passed", output
    return "skipped" if statuses & skips else "failed", output


def main(backend, ranks, *names):
    torch.set_num_threads(1)
    theirs, tests = load(backend, int(ranks))
    gc.freeze()  # Or each rank's collections would copy all of PyTorch's pages.
    totals = Counter()
    for name in names or unittest.TestLoader().getTestCaseNames(tests):
        began = time.monotonic()
        outcome, output = run(theirs, tests, name, int(ranks))
        totals[outcome] += 1
        seconds = f"({time.monotonic() - began:.1f} s)"
        print(outcome, name, seconds, output if outcome == "failed" else "", flush=True)
    print(", ".join(f"{totals[each]} {each}" for each in ("passed", "skipped", "failed")))
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
