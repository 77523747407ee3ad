"""Rows and dense arrays, for ranks that add to them without waiting for each other.

These tables take no steps. Each copy adds a change as it arrives, so the copies differ only in the
order of their additions. They end with their generation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import UsageError
from .._native import core
from .holders import Process
from .options import Options, digest
from .stored import Position, Request, StoredTable

Arrays = Mapping[str, NDArray[Any]]

_ROW_BYTES = 2048  # An array's last row is padded, so this is the most that an array wastes.


class _Packing(NamedTuple):
    """Where some arrays of one type lie in the rows of a batch."""

    batch: core.IdBatch
    rows_of: dict[str, NDArray[np.int64]]


class SharedRows:
    """One table that takes no steps. Every rank that uses it must give the same arguments.

    Each method takes one row for each distinct id, and overwrites it with what is then stored.

    Args:
        name: What `bps status` shows. With `serial`, it tells this table from all others.
        serial: A number for that purpose.
        processes: The processes that can hold rows.
        width: The number of values in a row.
        dtype: Their type.
    """

    def __init__(
        self, name: str, serial: int, processes: list[Process], width: int, dtype: np.dtype[Any]
    ) -> None:
        if not hasattr(core.DType, dtype.name) or width * dtype.itemsize > core.MAX_ROW_BYTES:
            raise UsageError(f'"{name}" cannot have rows of {width} values of type {dtype}.')
        self._table = StoredTable(Options(name, width, dtype.name), ends_with_generation=True)
        self._table.place(processes, Position(incarnation=serial))
        self._late: core.TableCall | None = None

    def seed(self, batch: core.IdBatch, rows: NDArray[Any]) -> None:
        """Store the rows that no rank has stored yet."""
        self._table.read(Request.SEED, detail=1, batch=batch, rows=rows, output=rows)
        # The copies get what the primaries have, which may be another rank's first values.
        self._table.write(Request.SEED, batch=batch, rows=rows)

    def add(self, batch: core.IdBatch, rows: NDArray[Any]) -> None:
        """Add to the rows, exactly once."""
        table = self._table
        sent = rows if table.routes().late is None else rows.copy()
        first, last = table.start_on_all(Request.ADD, detail=1, batch=batch, rows=sent, output=rows)
        if not table.wait(first):
            table.wait(last)
            self.read(batch, rows)
        if self._late is not None:
            table.wait(self._late)
        self._late = None if last is first else last

    def read(self, batch: core.IdBatch, rows: NDArray[Any]) -> None:
        self._table.read(Request.PULL, batch=batch, output=rows)

    def drop(self) -> None:
        self._table.drop()


class SharedArrays:
    """Named arrays of any shape, in one `SharedRows` for each type. It has those arguments too.

    Each method overwrites the arrays with what is then stored.
    """

    def __init__(self, name: str, serial: int, processes: list[Process]) -> None:
        self._name, self._serial, self._processes = name, serial, processes
        self._tables: dict[np.dtype[Any], SharedRows] = {}
        self._packings: dict[tuple[Any, ...], _Packing] = {}

    def seed(self, arrays: Arrays) -> None:
        """Store the arrays that no rank has stored yet."""
        self._exchange(SharedRows.seed, arrays)

    def add(self, changes: Arrays) -> None:
        """Add the changes, exactly once."""
        self._exchange(SharedRows.add, changes)

    def read(self, arrays: Arrays) -> None:
        self._exchange(SharedRows.read, arrays)

    def drop(self) -> None:
        """Delete all arrays. No rank may use them afterwards."""
        for table in self._tables.values():
            table.drop()

    def _table_for(self, name: str, dtype: np.dtype[Any]) -> SharedRows:
        if not hasattr(core.DType, dtype.name):
            raise UsageError(f'"{name}" has type {dtype}, which cannot be added up.')
        if dtype not in self._tables:
            self._tables[dtype] = SharedRows(
                f"{self._name} ({dtype})",
                self._serial,
                self._processes,
                _ROW_BYTES // dtype.itemsize,
                dtype,
            )
        return self._tables[dtype]

    def _packing(self, arrays: Arrays, width: int) -> _Packing:
        key = (width, *((name, array.size) for name, array in arrays.items()))
        if key not in self._packings:
            counts = [-(-array.size // width) for array in arrays.values()]
            ids = [
                np.arange(count, dtype=np.int64) + (digest(name) >> 2)
                for name, count in zip(arrays, counts, strict=True)
            ]
            batch = core.IdBatch(np.concatenate(ids))
            positions = np.split(batch.positions, np.cumsum(counts)[:-1])
            self._packings[key] = _Packing(batch, dict(zip(arrays, positions, strict=True)))
        return self._packings[key]

    def _exchange(self, method: Callable[..., None], arrays: Arrays) -> None:
        by_type: dict[np.dtype[Any], dict[str, NDArray[Any]]] = defaultdict(dict)
        for name, array in arrays.items():
            by_type[_carrier(array.dtype)][name] = array
        tables = [self._table_for(next(iter(some)), dtype) for dtype, some in by_type.items()]
        for table, (dtype, some) in zip(tables, by_type.items(), strict=True):
            width = _ROW_BYTES // dtype.itemsize
            batch, rows_of = self._packing(some, width)
            rows = np.empty((len(batch), width), dtype)
            for name, array in some.items():
                whole, rest = divmod(array.size, width)
                values, positions = array.reshape(-1), rows_of[name]
                rows[positions[:whole]] = values[: whole * width].reshape(whole, width)
                if rest:
                    rows[positions[-1]] = np.pad(values[-rest:], (0, width - rest))
            method(table, batch, rows)
            for name, array in some.items():
                array[...] = rows[rows_of[name]].reshape(-1)[: array.size].reshape(array.shape)


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which such values are kept."""
    return np.dtype(np.float32 if dtype.name == "bfloat16" else dtype.newbyteorder("="))
