"""Shows each operation in torch.profiler, from its submission to its end."""

from __future__ import annotations

import threading

import torch

from .._ops.operations import Kind, Operation
from . import _internals

# As in the names of Gloo's events.
_EVENTS = {
    Kind.ALLREDUCE: "all_reduce",
    Kind.ROWS: "sparse_all_reduce",
    Kind.REDUCESCATTER: "reduce_scatter",
    Kind.BROADCAST: "broadcast",
    Kind.ALLGATHER: "all_gather",
    Kind.ALLTOALL: "all_to_all",
    Kind.JOIN: "join",
}


def record(operation: Operation) -> None:
    """Begin the operation's event, if this thread is being profiled."""
    if _internals.is_profiling():
        _begin_event(operation)


def _begin_event(operation: Operation) -> None:
    ended: torch.futures.Future[None] = torch.futures.Future()
    with torch.profiler.record_function(f"byteps:{_EVENTS[operation.call.kind]}") as event:
        _internals.end_event_with(event, ended)
    lock = threading.RLock()

    def end() -> None:
        with lock:
            if not ended.done():
                ended.set_result(None)

    # A wait may return before the completion thread runs, and the script may then stop profiling.
    operation.after_wait = end
    operation.when_ended(end)
