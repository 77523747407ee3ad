"""What BYTEPS_ENABLE_ASYNC=1 adds to an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from .._errors import UsageError
from .._job.process_sets import ProcessSet
from .._keras._internals import tf_variable
from .._keras.variables import names_of
from .._training import asynchronous
from . import _internals
from ._graph import graphs

_session: ContextVar[Any] = ContextVar("session", default=None)


def finish_async(session: Any = None) -> None:
    """Wait until every rank has ended its asynchronous steps, and give all the same weights.

    Every rank calls this at the end of training with `BYTEPS_ENABLE_ASYNC=1`. Training may go on
    afterwards.

    Args:
        session: The session that holds the variables, if they are in a v1 graph.

    Raises:
        UsageError: It is called inside a `tf.function`.
    """
    if tf.inside_function():
        raise UsageError("Call finish_async() outside the tf.function.")
    token = _session.set(session)
    try:
        asynchronous.finish_async()
    finally:
        _session.reset(token)


def _read(variable: tf.Variable) -> tf.Tensor:
    """Copy the values, in float32 at least, so that differences and sums lose no more bits."""
    values = tf.raw_ops.DeepCopy(x=variable.read_value())  # A v1 variable's read is no copy.
    return tf.cast(values, tf.float32) if values.dtype.size == 2 else values


class AsyncUpdates:
    """Shares one optimizer's updates with the other ranks, through weights that servers hold."""

    def __init__(self, ranks: ProcessSet) -> None:
        self._by_name: dict[str, tf.Variable] = {}
        self._shared = asynchronous.SharedWeights(ranks, self._assign)

    def _assign(self, name: str, values: NDArray[Any]) -> None:
        variable = self._by_name[name]
        if variable.initializer is None:
            variable.assign(tf.cast(values, variable.dtype))
        else:
            variable.load(values, _session.get())

    def share(self, variables: Sequence[Any], step: Callable[[], Any]) -> Any:
        """Call `step`, add its change to the servers' weights, and take over those weights."""
        if _internals.is_in_xla_function():
            raise UsageError("XLA cannot compile an asynchronous step. Set jit_compile=False.")
        if not tf.executing_eagerly():
            graphs.check_can_exchange(tf.compat.v1.get_default_graph())
        names, variables = names_of(variables), [tf_variable(variable) for variable in variables]
        for name, variable in zip(names, variables, strict=True):
            if self._by_name.setdefault(name, variable) is not variable:
                raise UsageError(f'Two variables count as "{name}". Give each its own optimizer.')

        def exchange(*values: NDArray[Any]) -> list[NDArray[Any]]:
            self._shared.hold(dict(zip(names, variables, strict=True)))
            halves = values[: len(names)], values[len(names) :]
            before, after = (dict(zip(names, map(np.asarray, one), strict=True)) for one in halves)
            return list(self._shared.exchange(before, after).values())

        old = [_read(variable) for variable in variables]
        with tf.control_dependencies(old):
            outcome = step()
        is_op = isinstance(outcome, tf.Operation)
        with tf.control_dependencies([outcome] if is_op else []):
            new = [_read(variable) for variable in variables]
        shared = tf.numpy_function(exchange, old + new, [one.dtype for one in old])
        assignments = [
            variable.assign(tf.cast(tf.reshape(values, variable.shape), variable.dtype.base_dtype))
            for variable, values in zip(variables, tf.nest.flatten(shared), strict=True)
        ]
        return tf.group(assignments) if is_op else outcome
