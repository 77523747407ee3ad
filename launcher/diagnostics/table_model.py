"""A model of the memory that tables take on their servers, for `bps plan`."""

from __future__ import annotations

import math

from byteps_like._native import core
from byteps_like._tables.options import Options
from byteps_like._tables.rules import RuleKind

# "sum" adds the gradients to the rows. Like SGD, it keeps no state.
OPTIMIZERS = {"sum": RuleKind.SGD} | {kind.name.lower(): kind for kind in RuleKind}
DTYPES = ("float32", "bfloat16")
_USABLE_MEMORY = 0.8  # The rest is for the steps under way, and for the system.


def bytes_of_a_row(width: int, dtype: str, optimizer: str) -> int:
    """The most that one copy of a row takes on a server."""
    return OPTIMIZERS[optimizer].bytes_for_a_row(Options("", width, dtype))


def servers_for(size: float, copies: int, memory: float) -> int | None:
    """How many servers hold `copies` of `size` bytes, or None if a shard is too large for any.

    With copies there is one more, so that the others have room for all copies when one is lost.
    """
    for servers in range(copies, core.SHARDS + 1):
        most_shards = copies * math.ceil(core.SHARDS / servers)
        if size * most_shards / core.SHARDS <= _USABLE_MEMORY * memory:
            return servers + (copies > 1)
    return None
