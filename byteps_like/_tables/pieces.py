"""Pieces: the parts of a shard that a scan returns and a load takes.

`PieceHeader` in `ps_core/tables/messages.h` has the format.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .options import Options
from .rules import RuleKind

END = 2 << 32  # The cursor after a shard's last piece.
_HEADER = struct.Struct("<QIB?xx")


class Piece(NamedTuple):
    """Some rows, or some ids that await admission. Each array has one item for each id.

    Attributes:
        steps: The step that has last changed each.
        values: The rows, with bfloat16 as its bits. For ids that await admission, one column that
            counts their steps so far.
        state: The optimizer's state.
    """

    ids: NDArray[Any]
    steps: NDArray[Any]
    values: NDArray[Any]
    state: NDArray[Any]


def formats(options: Options, rule: RuleKind, awaits: bool) -> list[tuple[Any, tuple[int, ...]]]:
    """The type of each of a piece's arrays, and the shape of its items."""
    value_type = np.uint16 if options.dtype == "bfloat16" else np.float32
    values = (np.uint32, (1,)) if awaits else (value_type, (options.width,))
    state = np.float32, (0 if awaits else rule.state_width(options.width),)
    return [(np.int64, ()), (np.uint32, ()), values, state]


def next_cursor(data: bytes) -> int:
    """Where the scan goes on after this piece."""
    return int(_HEADER.unpack_from(data)[0])


def unpack(data: bytes, options: Options) -> tuple[Piece, bool]:
    """Return views of a piece's arrays, and whether its ids await admission."""
    _, count, rule, awaits = _HEADER.unpack_from(data)
    arrays: list[NDArray[Any]] = []
    offset = _HEADER.size
    for dtype, shape in formats(options, RuleKind(rule), awaits):
        arrays.append(np.ndarray((count, *shape), dtype, data, offset))
        offset += arrays[-1].nbytes
    return Piece(*arrays), awaits


def pack(piece: Piece, rule: RuleKind, awaits: bool) -> bytes:
    """The inverse of `unpack`. The arrays must be contiguous."""
    return b"".join([_HEADER.pack(END, len(piece.ids), rule, awaits), *(a.data for a in piece)])


def as_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Return a copy of a piece's rows in float32."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.copy()
