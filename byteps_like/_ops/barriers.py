"""`barrier` and `join`, the two collectives that take no tensor."""

from __future__ import annotations

import array

from .._job import basics
from .._job.process_sets import ProcessSet, global_process_set, group_state
from .._job.state import job
from .operations import Call, Exchange, Kind, start


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called `barrier`.

    Args:
        process_set: The ranks that take part. By default they are all of the job's.

    Raises:
        PeerLostError: A rank has died, or has left without making the call.
        StallError: A rank did not make the call within `BYTEPS_STALL_TIMEOUT`.
        UsageError: `init()` has not been called, or this rank is not in the set.
    """
    nothing = Exchange(array.array("i"))
    start(Call(Kind.ALLREDUCE, process_set), {"barrier()": nothing}, blocks=True).wait_or_cancel()


def join(device: int = -1) -> int:
    """Let the other ranks go on without this one, and wait until all have called `join`.

    Use it when the ranks have different amounts of data. Meanwhile this rank counts as zero in
    sums and averages, and an average is still divided by the number of all ranks. Other operations
    leave it out. Operations on a process set other than the global one still wait for it.

    Example:
        ```python
        for batch in own_batches:  # Their number may differ between the ranks.
            train_on(batch)
        last = bps.join()
        ```

    Args:
        device: Accepted for Horovod's scripts. It has no effect.

    Returns:
        The rank that called `join` last.

    Raises:
        PeerLostError: A rank has died, or has left without making the call.
        StallError: The other ranks have submitted nothing for `BYTEPS_STALL_TIMEOUT`.
        UsageError: `init()` has not been called.
    """
    job.flush_components()
    last = array.array("i", [basics.rank()])
    operation = start(Call(Kind.JOIN), {"join()": Exchange(last)})
    # The ranks have made different numbers of calls, so the numbered names start anew.
    everybody = group_state(global_process_set)
    everybody.joins += 1
    everybody.unnamed = 0
    everybody.named.clear()
    operation.wait()
    job.rejoin_components(last[0])
    return last[0]
