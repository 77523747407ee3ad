"""The operations that exchange no tensor."""

from __future__ import annotations

import array
from collections.abc import Callable

from . import _basics
from ._operations import Call, Exchange, Kind, start
from ._process_sets import ProcessSet, circle_of, global_process_set

# Each makes sure that what was submitted before a join() has been offered to the other ranks.
before_join: list[Callable[[], None]] = []


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of the set has called this."""
    start(Call(Kind.ALLREDUCE, process_set), {"barrier()": Exchange(array.array("i"))}).wait()


def join(device: int = -1) -> int:
    """Let the others go on without this rank until all have called this. Return the last one.

    Meanwhile it counts as zero in the whole job's sums and averages, and as absent in its other
    operations. `device` has no effect.
    """
    for errand in before_join:
        errand()
    last = array.array("i", [_basics.rank()])
    operation = start(Call(Kind.JOIN), {"join()": Exchange(last)})
    everybody = circle_of(global_process_set)
    everybody.joins += 1
    everybody.unnamed = 0
    operation.wait()
    return last[0]
