"""The collectives with the arguments that Keras scripts give them. A value may be a number."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import tensorflow as plugin
from .._calls import Average
from ..tensorflow import ops
from ..tensorflow.compression import Compression, Compressor


def evaluated(value: Any) -> Any:
    """Keras 2 can work in a v1 graph, and then has a session of its own."""
    if tf.inside_function() or tf.compat.v1.executing_eagerly_outside_functions():
        return value
    return tf.compat.v1.keras.backend.get_session().run(value)


def broadcast_global_variables(root_rank: int) -> None:
    evaluated(plugin.broadcast_global_variables(root_rank))


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    return evaluated(ops.allreduce(value, average, name=name))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: str | None = None,
    compression: Compressor = Compression.none,
) -> Any:
    factors = prescale_factor, postscale_factor
    return evaluated(ops.allreduce(value, average, "", "", compression, op, *factors, name))


def allgather(value: Any, name: str | None = None) -> Any:
    return evaluated(ops.allgather(value, name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return evaluated(ops.broadcast(value, root_rank, name=name))


def reducescatter(value: Any, name: str | None = None, op: str = Average) -> Any:
    return evaluated(ops.reducescatter(value, op=op, name=name))
