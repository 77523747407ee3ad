"""The sizes of a job's tables, from the samples of the processes that hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from byteps_like._native import core
from byteps_like._text import printable, size_text

HEADINGS = ["Table", "Rows with copies", "Bytes", "Holders", "Balance"]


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
