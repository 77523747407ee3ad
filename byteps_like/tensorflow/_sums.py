"""Sums of tensors and of IndexedSlices, through a compressor.

Every rank gets all ranks' rows, in rank order and not merged. That is the very IndexedSlices that
one process gets from the whole batch, which matters: Keras clips and squares rows as they come.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .._calls import check_compressor
from .._errors import UsageError
from .._operations import Call, Kind, Op
from ._exchange import Request, accept, exchange
from .compression import Compressor


class Term(NamedTuple):
    call: Call
    name: str | None
    value: Any
    hint: str = ""

    @property
    def is_rows(self) -> bool:
        return isinstance(self.value, tf.IndexedSlices) and self.call.kind == Kind.ALLREDUCE

    @property
    def gather(self) -> Call:
        if self.call.op not in (Op.SUM, Op.AVERAGE):
            raise UsageError("The op of an IndexedSlices must be Sum or Average.")
        return Call(Kind.ALLGATHER, self.call.process_set, priority=self.call.priority)


def _scaled(values: tf.Tensor, call: Call) -> tf.Tensor:
    ranks = call.process_set.size() if call.op == Op.AVERAGE else 1
    factor = call.prescale * call.postscale / ranks
    return values if factor == 1 else values * factor


def combine(
    terms: Sequence[Term], compression: Compressor, differentiable: bool, cautious: bool = False
) -> list[Any]:
    """If `cautious`, another rank may have a dense tensor where this one has rows. The indices then
    wait until the values have been matched, since they would never be."""
    check_compressor(compression)
    requests, contexts, indices = [], [], []
    for term in terms:
        call, name, value, hint = term
        if term.is_rows:
            if not value.dtype.is_floating and call.op == Op.AVERAGE:
                raise UsageError("The op of an IndexedSlices of integers must be Sum.")
            ids = tf.cast(value.indices, tf.int64)
            indices.append(Request(term.gather, name and f"{name}.indices", ids))
            call, value = term.gather, value.values
        packed, context = compression.compress(accept(value, name))
        requests.append(Request(call, name, packed, hint))
        contexts.append(context)
    replies = exchange(requests, differentiable)
    matched = [r.tensor for r, term in zip(replies, terms, strict=True) if term.is_rows]
    with tf.control_dependencies(matched if cautious else []):
        gathered = iter(exchange(indices))
    results = []
    for term, reply, context in zip(terms, replies, contexts, strict=True):
        result = compression.decompress(reply.tensor, context)
        if term.is_rows:
            ids = tf.cast(next(gathered).tensor, term.value.indices.dtype)
            result = tf.IndexedSlices(_scaled(result, term.call), ids, term.value.dense_shape)
        results.append(result)
    return results
