"""The collectives, with the arguments that Keras scripts give them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import tensorflow as plugin
from .._ops.calls import Average
from ..tensorflow import ops
from ..tensorflow.compression import Compression, Compressor


def evaluated(value: Any) -> Any:
    """Return the value as it is, or in a v1 graph run it in the session of Keras 2."""
    if tf.inside_function() or tf.compat.v1.executing_eagerly_outside_functions():
        return value
    return tf.compat.v1.keras.backend.get_session().run(value)


def broadcast_global_variables(root_rank: int) -> None:
    """Overwrite all global variables of Keras 2's v1 graph with the root's.

    Args:
        root_rank: The rank whose values count.

    Raises:
        UsageError: Eager execution is on. Use `BroadcastGlobalVariablesCallback` then.
    """
    evaluated(plugin.broadcast_global_variables(root_rank))


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    """Return the average of all ranks' values, as a tensor. This is BytePS's `allreduce`.

    Args:
        value: A number, an array or a tensor.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        average: If false, the result is the sum.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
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
    """Return the ranks' values combined element by element, by default into their average.

    Args:
        value: A number, an array or a tensor.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        compression: How values are encoded for sending, such as `Compression.fp16`.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    result = ops.allreduce(
        value,
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        name=name,
    )
    return evaluated(result)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return the ranks' values as one tensor, concatenated along dimension 0.

    Args:
        value: A number, an array or a tensor. Only its dimension 0 may differ between the ranks.
        name: Ranks match calls by it. Calls without a name are matched by their order.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return evaluated(ops.allgather(value, name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value on every rank, as a tensor.

    Args:
        value: A number, an array or a tensor, of the same shape and type on every rank.
        root_rank: The rank whose value counts.
        name: Ranks match calls by it. Calls without a name are matched by their order.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return evaluated(ops.broadcast(value, root_rank, name=name))


def reducescatter(value: Any, name: str | None = None, op: str = Average) -> Any:
    """Combine the ranks' values as `allreduce` does, and return this rank's share of the rows.

    Args:
        value: An array or a tensor. If its rows divide unevenly, the low ranks get one more.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return evaluated(ops.reducescatter(value, op=op, name=name))
