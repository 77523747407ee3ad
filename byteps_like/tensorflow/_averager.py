"""Turns this rank's gradients into the whole batch's."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .. import _basics, _resizing
from .._calls import check_compressor, trains_alone
from .._codecs import Codec
from .._errors import MismatchError, UsageError
from .._operations import Call, Kind, Op
from ._exchange import Request, exchange
from ._sums import Term, combine
from ._variables import names_of, path_of
from .compression import Compressor

_HINT = (
    'Here it is for "{}". A gradient that is None counts as shape (0,), and an IndexedSlices as '
    "rows or an allgather. In a graph, every rank needs the same form: use "
    "unconnected_gradients=tf.UnconnectedGradients.ZERO, or sparse_as_dense=True."
)


class _Form(enum.IntEnum):
    """Each can stand for the ones before it."""

    NONE = 0
    ROWS = 1
    DENSE = 2


def _form_of(gradient: Any) -> _Form:
    if gradient is None:
        return _Form.NONE
    return _Form.ROWS if isinstance(gradient, tf.IndexedSlices) else _Form.DENSE


def _widen(gradient: Any, variable: Any, form: int) -> Any:
    if _form_of(gradient) == form:
        return gradient
    if gradient is not None:
        return tf.convert_to_tensor(gradient)
    if form == _Form.DENSE:
        return tf.zeros(variable.shape, variable.dtype)
    no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.constant(list(variable.shape)))


def _warn_if_grown() -> None:
    if _basics.size() > 1:
        warnings.warn(
            "A graph that was traced in a job of one rank exchanges no gradients. Make the "
            "tf.function or compile the model again, or set BYTEPS_MIN_RANKS=1.",
            RuntimeWarning,
            stacklevel=4,
        )


@dataclass(frozen=True)
class Averager:
    call: Call
    compression: Compressor
    sparse_as_dense: bool
    name: str | None
    merges_rows: bool
    factors: Callable[[], Any] = lambda: (0.0, 0.0)  # As a Call has them.
    differentiable: bool = False

    def __post_init__(self) -> None:
        check_compressor(self.compression)

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if self.sparse_as_dense:
            gradients = [g if g is None else tf.convert_to_tensor(g) for g in gradients]
        if trains_alone(self.call.process_set, self.compression):
            if not tf.executing_eagerly() and _warn_if_grown not in _resizing.after_resizing:
                _resizing.after_resizing.append(_warn_if_grown)
            return list(gradients)
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise UsageError(
                "A tf.distribute strategy with several replicas is active. Drop it, and start one "
                "rank for each device."
            )
        try:
            return self._exchange(gradients, variables)
        except MismatchError:  # Only when eager. Asking beforehand would cost each step a trip.
            return self._exchange(self._as_the_others(gradients, variables), variables)

    def _as_the_others(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """A variable that only some ranks have used counts as zero on the others."""
        names = names_of(variables)
        order = sorted(range(len(names)), key=names.__getitem__)
        forms = tf.constant([int(_form_of(gradients[index])) for index in order])
        call = Call(Kind.ALLREDUCE, self.call.process_set, Op.MAX)
        (reply,) = exchange([Request(call, f"{self.name or 'Gradient'} forms", forms)])
        widest = dict(zip(order, reply.tensor.numpy(), strict=True))
        return [_widen(gradients[i], variables[i], widest[i]) for i in range(len(order))]

    def _exchange(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """A None travels too, as an empty tensor, so that ranks that differ find out at once."""
        terms, prefix, common = [], f"{self.name or 'Gradient'}.", self.call
        if isinstance(self.compression, Codec):
            prefix += self.compression._prefix_for(frozenset(map(id, variables)))
            common = common._replace(factors=self.factors())
        for index, name in enumerate(names_of(variables)):
            call, variable = common._replace(priority=-index), variables[index]
            if getattr(variable, "overwrite_with_gradient", False):  # A float8 layer's range.
                call = Call(Kind.ALLREDUCE, call.process_set, Op.MAX)
            value = tf.zeros([0]) if gradients[index] is None else gradients[index]
            terms.append(
                Term(
                    call,
                    prefix + name,
                    value,
                    _HINT.format(path_of(variable)),
                )
            )
        # The backward pass yields the last layer's first.
        results = combine(terms[::-1], self.compression, self.differentiable, self.merges_rows)[
            ::-1
        ]
        return [None if g is None else result for g, result in zip(gradients, results, strict=True)]
