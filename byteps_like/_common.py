"""The names that every plugin offers as they are."""

from ._basics import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from ._collectives import Adasum, Average, Max, Min, Product, Sum
from ._meetings import barrier, join
from ._objects import allgather_object, broadcast_object
from ._operations import declare, poll, synchronize
from ._process_sets import ProcessSet, add_process_set, global_process_set, init, remove_process_set

__all__ = [
    "Adasum",
    "Average",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "declare",
    "global_process_set",
    "init",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "remove_process_set",
    "shutdown",
    "size",
    "synchronize",
]
