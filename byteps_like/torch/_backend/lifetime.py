"""Two hacks that keep a Work's Python object alive for as long as PyTorch's C++ code needs it.

A reference from C++ keeps only the C++ half of a Python subclass. If the Python half is freed,
`wait()` is the base class's again, and never returns.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch.distributed as dist

from .. import _internals


def is_needed_by_cpp(work: dist.Work) -> bool:
    """Whether C++ code has called the group for this Work, and would not keep it alive."""
    return not _internals.CPP_KEEPS_WORK and _internals.cpp_references_to(work) > 1


@functools.cache
def let_reducers_keep_their_work() -> None:
    """Under `join()`, DDP's forward pass hands its C++ reducer a Work for the backward pass."""
    reducer_class, name = _internals.REDUCER_TAKES_WORK
    stock = getattr(reducer_class, name)
    work_by_reducer: weakref.WeakKeyDictionary[Any, dist.Work] = weakref.WeakKeyDictionary()

    def hand_over(reducer: Any, work: dist.Work, uses_static_world_size: bool) -> None:
        stock(reducer, work, uses_static_world_size)
        work_by_reducer[reducer] = work

    setattr(reducer_class, name, hand_over)
