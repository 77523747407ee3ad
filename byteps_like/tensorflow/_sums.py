"""Sums of tensors and of IndexedSlices, through a compressor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .._errors import UsageError
from .._ops.calls import with_compression
from .._ops.operations import Call, Kind, Op
from ._exchange import accept, exchange
from ._requests import Gate, Request
from .compression import Compressor

_ANY_ROWS = 1 << 62  # Stands for the table's length if an IndexedSlices has no dense_shape.


class Term(NamedTuple):
    """This rank's part of one sum: a tensor or an IndexedSlices."""

    call: Call
    name: str | None
    value: Any


def _scaled(values: tf.Tensor, call: Call, received: Any) -> tf.Tensor:
    """Apply the call's factors to gathered rows. Each run counts the ranks, which may change."""
    factor = call.prescale * call.postscale
    if call.op == Op.AVERAGE:
        return values * tf.cast(factor / tf.cast(tf.size(received), tf.float64), values.dtype)
    return values if factor == 1 else values * factor


def _rows_call(call: Call, rows: tf.IndexedSlices) -> Call:
    if call.op not in (Op.SUM, Op.AVERAGE):
        raise UsageError("The op of an IndexedSlices must be Sum or Average.")
    table_rows = _ANY_ROWS if rows.dense_shape is None else rows.dense_shape[0]
    ids = tf.cast(rows.indices, tf.int64)
    return call._replace(kind=Kind.ROWS, row_ids=ids, table_rows=table_rows)


def combine(
    terms: Sequence[Term],
    compression: Compressor,
    differentiable: bool,
    merges: bool = True,
    gate: Gate | None = None,
) -> list[Any]:
    """Return each term combined over the ranks.

    If `merges` is false, the rows of an IndexedSlices are not added up: every rank gets all ranks'
    rows, in rank order. In a graph, the terms may wait behind a `gate`.
    """
    requests: list[Request] = []
    indices: dict[int, Request] = {}
    unpackers = []
    for call, name, value in terms:
        if isinstance(value, tf.IndexedSlices) and call.kind == Kind.ALLREDUCE:
            call, value = _rows_call(call, value), value.values
        call, outer = with_compression(call, compression)
        if call.kind == Kind.ROWS and not merges:
            gather = Call(Kind.ALLGATHER, call.process_set, priority=call.priority)
            indices[len(requests)] = Request(gather, f"{name}.indices", call.row_ids, gate=gate)
            call = gather
        packed, context = outer.compress(accept(value, name))
        requests.append(Request(call, name, packed, gate=gate))
        unpackers.append((outer, context))
    replies = exchange([*requests, *indices.values()], differentiable)
    gathered = dict(zip(indices, replies[len(requests) :], strict=True))
    results = []
    for index, (outer, context) in enumerate(unpackers):
        result, ids = outer.decompress(replies[index].tensor, context), replies[index].received
        if index in gathered:
            result, ids = _scaled(result, terms[index].call, ids), gathered[index].tensor
        if index in gathered or requests[index].call.kind == Kind.ROWS:
            own = terms[index].value
            result = tf.IndexedSlices(result, tf.cast(ids, own.indices.dtype), own.dense_shape)
        results.append(result)
    return results
