"""Python objects between ranks, as pickles."""

from __future__ import annotations

import pickle
import struct
from typing import Any

from . import _basics
from ._errors import UsageError
from ._operations import Exchange, Kind, declare, submit, synchronize

_BYTES = 1  # DLPack's code for unsigned integers.
_ANNOUNCEMENT = struct.Struct("<Q?")  # The length, and whether those bytes are an error's text.


def _broadcast_bytes(data: bytearray, root_rank: int, name: str) -> None:
    exchange = Exchange(data, None, lambda: None, _BYTES)
    synchronize(submit(Kind.BROADCAST, name, exchange, root_rank=root_rank))


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Return the root's `obj` on every rank. It travels as a pickle, which the others load."""
    name = "Object" if name is None else name
    declare(name)
    is_root = _basics.rank() == root_rank
    data, failed = bytearray(), False
    if is_root:
        try:
            data = bytearray(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL))
        except Exception as error:  # The others are waiting, so they must hear of it too.
            data, failed = bytearray(repr(error).encode(errors="replace")), True
    announcement = bytearray(_ANNOUNCEMENT.pack(len(data), failed))
    _broadcast_bytes(announcement, root_rank, f"{name}.size")
    length, failed = _ANNOUNCEMENT.unpack(announcement)
    if not is_root:
        data = bytearray(length)
    _broadcast_bytes(data, root_rank, f"{name}.pickle")
    if failed:
        raise UsageError(f"Rank {root_rank} cannot pickle {name!r}: {data.decode()}")
    return obj if is_root else pickle.loads(data)
