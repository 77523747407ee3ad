"""Reads and writes what hosts and servers keep for a tensor. No call waits for another rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from . import _basics
from ._arrays import arrays
from ._operations import Operation
from ._process_sets import ProcessSet, circle_of
from ._roles import core

Access = core.Access
Field = core.Field


class Place(NamedTuple):
    process_set: ProcessSet
    serial: int
    partition_bytes: int
    field: Field
    on_host: bool = False

    def access(self, how: Access, values: Mapping[str, NDArray[Any]]) -> None:
        """What comes back lands in the arrays."""
        exchanges = {name: arrays.in_place(array, name) for name, array in values.items()}
        pendings = _basics.node().access(
            circle_of(self.process_set).group,
            how,
            self.field,
            self.on_host,
            self.serial,
            self.partition_bytes,
            [(name, one.input, None, one.type_code, 0) for name, one in exchanges.items()],
        )
        Operation(pendings, list(exchanges.values())).wait()
