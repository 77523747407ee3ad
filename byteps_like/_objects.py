"""Python objects between ranks, as pickles."""

from __future__ import annotations

import pickle
import struct
from typing import Any

from . import _basics
from ._errors import UsageError
from ._operations import Call, Exchange, Kind, declare, start
from ._process_sets import ProcessSet, global_process_set

_BYTES = 1  # DLPack's code for unsigned integers.
_LENGTH = struct.Struct("<Q")
_PICKLE, _PROBLEM = b"P", b"!"


def _pack(obj: Any) -> bytearray:
    try:
        return bytearray(_PICKLE) + pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # The others are waiting, so they must hear of it too.
        return bytearray(_PROBLEM) + repr(error).encode(errors="replace")


def _pickle_in(data: memoryview, rank: int, name: str) -> memoryview:
    if data[:1] == _PROBLEM:
        raise UsageError(f"Rank {rank} cannot pickle {name!r}: {bytes(data[1:]).decode()}")
    return data[1:]


def _name_or_default(name: str | None) -> str:
    name = "Object" if name is None else name
    declare(name)
    return name


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's `obj` on every rank. It travels as a pickle, which the others load."""
    name = _name_or_default(name)
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    is_root = _basics.rank() == root_rank
    data = _pack(obj) if is_root else bytearray()
    length = bytearray(_LENGTH.pack(len(data)))
    start(call, {f"{name}.size": Exchange(length, type_code=_BYTES)}).wait()
    if not is_root:
        data = bytearray(*_LENGTH.unpack(length))
    start(call, {f"{name}.pickle": Exchange(data, type_code=_BYTES)}).wait()
    pickled = _pickle_in(memoryview(data), root_rank, name)
    return obj if is_root else pickle.loads(pickled)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return the list of all ranks' `obj`, as pickled. A rank that has called join() has None."""
    name = _name_or_default(name)
    exchange = Exchange(_pack(obj), None, lambda done: (done.take_memory(), done.received), _BYTES)
    ((memory, lengths),) = start(Call(Kind.ALLGATHER, process_set), {name: exchange}).wait()
    objects, rest = [], memoryview(memory)
    for rank, length in zip(process_set.ranks, lengths, strict=True):
        objects.append(pickle.loads(_pickle_in(rest[:length], rank, name)) if length else None)
        rest = rest[length:]
    return objects
