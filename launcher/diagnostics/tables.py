"""The sizes of tables: those of a running job, and those that `bps plan` foresees."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from byteps_like._native import core
from byteps_like._text import printable, size_text

HEADINGS = ["Table", "Rows with copies", "Bytes", "Holders", "Balance"]
VALUE_BYTES = {"float32": 4, "bfloat16": 2}
# The floats of a row's state: so many for each of its values, and so many for the row.
STATE = {"sum": (0, 0), "sgd": (0, 0), "momentum": (1, 0), "adagrad": (1, 0)}
STATE |= {"rowwise_adagrad": (0, 1), "adam": (2, 0), "ftrl": (2, 0)}

_USABLE_MEMORY = 0.8  # The rest is for the steps under way, and for the system.


@dataclass(frozen=True)
class TableSize:
    """One table, with all its copies. These fields are part of the commands' JSON."""

    name: str
    rows: int
    bytes: int
    holders: int  # The processes that have any of its rows.
    balance: float  # The rows of the fullest of them, divided by their mean.

    def cells(self) -> list[str]:
        """The texts under HEADINGS."""
        counts = f"{self.rows:,}", size_text(self.bytes), str(self.holders)
        return [printable(self.name), *counts, f"{self.balance:.2f}"]


def tables_of(samples: Iterable[core.Sample]) -> list[TableSize]:
    """The tables that have rows, from one sample of each process."""
    uses = defaultdict(list)
    for sample in samples:
        for use in sample.tables:
            if use.rows:
                uses[use.name].append(use)
    sizes = []
    for name, parts in sorted(uses.items()):
        rows = [part.rows for part in parts]
        balance = max(rows) * len(rows) / sum(rows)
        sizes.append(
            TableSize(name, sum(rows), sum(one.bytes for one in parts), len(rows), balance)
        )
    return sizes


def bytes_of_a_row(width: int, dtype: str, optimizer: str) -> int:
    """The most that one copy of a row takes on a server."""
    for_each_value, for_the_row = STATE[optimizer]
    state = 4 * (for_each_value * width + for_the_row)
    return width * VALUE_BYTES[dtype] + state + core.ROW_OVERHEAD


def servers_for(size: float, copies: int, memory: float) -> int | None:
    """How many servers hold `copies` of `size` bytes, or None if a shard is too large for any.

    With copies there is one more, so that the others have room for all copies when one is lost.
    """
    for servers in range(copies, core.SHARDS + 1):
        most_shards = copies * math.ceil(core.SHARDS / servers)
        if size * most_shards / core.SHARDS <= _USABLE_MEMORY * memory:
            return servers + (copies > 1)
    return None
