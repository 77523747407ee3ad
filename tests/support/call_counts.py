"""Counts the copies and the system calls of a job's sums. The ranks preload call_counter.cc."""

import ctypes
from typing import NamedTuple

import jobs
import numpy as np

import byteps_like.numpy as bps
from byteps_like._job.state import job

TENSOR_BYTES = 32 << 20
STEPS = 3


class Counts(NamedTuple):
    """What the ranks of the first host have done together."""

    copies: float  # Of each byte of one rank's tensor.
    system_calls: float  # For each MiB of that tensor.


def _sum_and_count(is_pinned):
    """The tensor is float64, which the lossless code leaves alone."""
    memory = np.ones(TENSOR_BYTES // 8 + 2048)
    tensor = memory[1024:-1024]
    if is_pinned:
        job.node.keep_tensors_in(memory)
    counter = ctypes.CDLL(None)
    counter.counted_bytes.restype = counter.counted_system_calls.restype = ctypes.c_uint64
    for step in range(2 * STEPS):
        if step == STEPS:
            bps.barrier()
            counter.start_counting()
            bps.barrier()
        tensor[:] = bps.rank() + step
        bps.synchronize(bps.byteps_push_pull(tensor, False, "counted"))
        assert (tensor == sum(range(bps.size())) + step * bps.size()).all()
    bps.barrier()
    return counter.counted_bytes(), counter.counted_system_calls()


def count(library, ranks, servers, variables, is_pinned=False):
    """Runs a job on two hosts of `ranks` ranks. `library` is the built call_counter.cc.

    With `is_pinned`, the tensors lie in memory that stays mapped, as a GPU's staged tensors do.
    """
    preloads = f"{library} {variables.get('LD_PRELOAD', '')}"
    variables = variables | {"LD_PRELOAD": preloads}
    counts = jobs.run(_sum_and_count, is_pinned, ranks=[ranks] * 2, servers=servers, **variables)
    copied, calls = np.sum(counts[:ranks], axis=0) / (STEPS * TENSOR_BYTES)
    return Counts(copied, calls * (1 << 20))
