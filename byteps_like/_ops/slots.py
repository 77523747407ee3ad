"""Reads and writes slots: the arrays that hosts and servers keep for a tensor between operations.

There is one slot for each partition of a tensor. Slots hold a codec's state. An access to them
waits for no other rank.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._job.process_sets import ProcessSet, group_state
from .._job.state import job
from .._native import core
from .arrays import arrays
from .operations import Call, Kind, Operation

Access = core.Access
Field = core.Field


class SlotAddress(NamedTuple):
    """Together with a tensor's name, this identifies its slots.

    Attributes:
        process_set: The ranks that share the slots.
        serial: The number of the codec that owns them.
        partition_bytes: The size of each slot but the last.
        field: Which of a partition's arrays is meant.
        on_host: Whether the slots are on this rank's host. Otherwise they are on the servers.
    """

    process_set: ProcessSet
    serial: int
    partition_bytes: int
    field: Field
    on_host: bool = False

    def access(self, how: Access, values: Mapping[str, NDArray[Any]]) -> None:
        """Access the slots of these tensors, and wait. Whatever comes back overwrites `values`."""
        exchanges = {name: arrays.in_place(array, name) for name, array in values.items()}
        pendings = job.node.access(group_state(self.process_set).group, how, self, exchanges)
        Operation(pendings, exchanges, Call(Kind.ACCESS, self.process_set)).wait()
