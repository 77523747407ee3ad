"""Sums of tensors and of IndexedSlices, through a compressor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .._calls import with_compression
from .._errors import UsageError
from .._operations import Call, Kind, Op
from ._exchange import Request, accept, exchange
from .compression import Compressor

_ANY_ROWS = 1 << 62


class Term(NamedTuple):
    call: Call
    name: str | None
    value: Any
    hint: str = ""


def _scaled(values: tf.Tensor, call: Call, received: Any) -> tf.Tensor:
    """The ranks are counted in each run, since a graph may outlive the job's size."""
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
    terms: Sequence[Term], compression: Compressor, differentiable: bool, merges: bool = True
) -> list[Any]:
    """Unless it `merges`, every rank gets all ranks' rows as they are, in rank order.

    Their indices then wait until the values have been matched. They would never be, if another rank
    had a dense tensor in that place.
    """
    requests: list[Request] = []
    indices, unpackers = [], []
    for call, name, value, hint in terms:
        if isinstance(value, tf.IndexedSlices) and call.kind == Kind.ALLREDUCE:
            call, value = _rows_call(call, value), value.values
        call, outer = with_compression(call, compression)
        if call.kind == Kind.ROWS and not merges:
            gather = Call(Kind.ALLGATHER, call.process_set, priority=call.priority)
            indices.append((len(requests), Request(gather, f"{name}.indices", call.row_ids)))
            call = gather
        packed, context = outer.compress(accept(value, name))
        requests.append(Request(call, name, packed, hint))
        unpackers.append((outer, context))
    replies = exchange(requests, differentiable)
    with tf.control_dependencies([replies[place].tensor for place, _ in indices]):
        gathered = dict(zip(dict(indices), exchange([one for _, one in indices]), strict=True))
    results = []
    for place, (outer, context) in enumerate(unpackers):
        result, ids = outer.decompress(replies[place].tensor, context), replies[place].received
        if place in gathered:
            result, ids = _scaled(result, terms[place].call, ids), gathered[place].tensor
        if place in gathered or requests[place].call.kind == Kind.ROWS:
            own = terms[place].value
            result = tf.IndexedSlices(result, tf.cast(ids, own.indices.dtype), own.dense_shape)
        results.append(result)
    return results
