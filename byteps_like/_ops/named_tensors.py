"""Exchanges many named tensors in one blocking call, such as a model's weights or gradients."""

from __future__ import annotations

import math
import zlib
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from .._errors import MismatchError
from .._job.process_sets import ProcessSet
from . import buckets
from .adapter import Adapter
from .arrays import arrays
from .calls import UNCHANGED, AnyCompressor, is_elementwise, with_compression
from .operations import Call, Kind, Op, start


def _layout(name: str, tensor: Any) -> str:
    return f'"{name}", with shape {tuple(tensor.shape)} and type {tensor.dtype}'


def agree(
    title: str, ranks: ProcessSet, tensors: Mapping[str, Any], absent: Container[str] = ()
) -> list[str]:
    """Raise MismatchError on all ranks if their tensors differ in names, shapes or types.

    Such ranks would fill different buckets, and then wait for each other.

    Args:
        title: What the tensors are. It names the exchange.
        ranks: The ranks that take part.
        tensors: This rank's tensors, by name.
        absent: The names of tensors that only stand in for one that this rank does not have.

    Returns:
        The names of the tensors that are not absent on every rank, in their order in `tensors`.
    """
    names = sorted(tensors)
    checksums = [zlib.crc32(ascii(_layout(name, tensors[name])).encode()) for name in names]
    # The ranks take the maximum, and the largest negative shows the smallest value.
    own = [checksums, [-one for one in checksums], [name not in absent for name in names]]
    call = Call(Kind.ALLREDUCE, ranks, Op.MAX)
    try:
        (table,), _ = arrays.run(call, f"{title}: their shapes", [np.array(own, np.int64)])
    except MismatchError as error:
        raise MismatchError(f"{error} The second length is the number of variables.") from None
    if len(differing := np.flatnonzero(table[0] != -table[1])):
        name = names[differing[0]]
        raise MismatchError(
            "Ranks disagree on a tensor's name, shape or type. On this rank it is "
            f"{_layout(name, tensors[name])}."
        )
    present = {name for name, is_present in zip(names, table[2], strict=True) if is_present}
    return [name for name in tensors if name in present]


def exchange(
    adapter: Adapter[Any],
    call: Call,
    tensors: Mapping[str, Any],
    compression: AnyCompressor = UNCHANGED,
) -> dict[str, Any]:
    """Return the results of a sum or a broadcast, as new tensors. Small ones travel in buckets."""
    may_join, names = is_elementwise(compression), list(tensors)
    candidates = [
        buckets.Candidate(name, (one.dtype, getattr(one, "device", None)), one.nbytes * may_join)
        for name, one in tensors.items()
    ]
    planned = [[names[index] for index in bucket] for bucket in buckets.plan(candidates)]
    call, compressor = with_compression(call, compression)
    exchanges, contexts = {}, []
    for members in planned:
        joined, name = tensors[members[0]], buckets.name_of(members)
        if len(members) > 1:
            joined = adapter.concatenate([tensors[one].reshape(-1) for one in members])
        packed, context = compressor.compress(joined)
        exchanges[name] = adapter.out_of_place(packed, name)
        contexts.append(context)
    received = start(call, exchanges).wait_or_cancel()
    results = {}
    for members, packed, context in zip(planned, received, contexts, strict=True):
        values, offset = compressor.decompress(packed, context).reshape(-1), 0
        for name in members:
            shape = tensors[name].shape
            results[name] = values[offset : offset + math.prod(shape)].reshape(shape)
            offset += math.prod(shape)
    return results
