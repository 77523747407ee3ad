"""The collectives, with the arguments that Keras scripts give them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set
from .._ops.calls import UNCHANGED, AnyCompressor, Average
from ._backends import backend, keras


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    scope: str = "",
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Overwrite variables with the root's values. Ranks pair them by their order.

    `fit()` has a callback for this. In a loop of your own, build the model and the optimizer on
    every rank, and broadcast `model.weights + optimizer.variables` before the first step.

    Args:
        variables: Variables of Keras or of TensorFlow.
        root_rank: The rank whose values count, by its number in the whole job.
        scope: A prefix for the exchanges' names. It keeps concurrent broadcasts apart.
        process_set: The ranks that take part.

    Returns:
        In a graph of TensorFlow, the op that broadcasts. Otherwise None.

    Raises:
        UsageError: An item is not a variable, or the root is not in the process set.
        MismatchError: The ranks differ in the number of variables, or in a shape or a type.
    """
    return backend.broadcast_variables(variables, root_rank, scope, process_set)


def broadcast_global_variables(root_rank: int) -> None:
    """Overwrite all global variables of Keras 2's v1 graph with the root's.

    Args:
        root_rank: The rank whose values count.

    Raises:
        UsageError: Eager execution is on. Use `BroadcastGlobalVariablesCallback` then.
    """
    if keras.backend.backend() != "tensorflow":
        raise UsageError(
            "Only a v1 graph of TensorFlow has global variables. Use broadcast_variables(), or "
            "BroadcastGlobalVariablesCallback under fit()."
        )
    backend.evaluated(backend.plugin.broadcast_global_variables(root_rank))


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
    return backend.evaluated(backend.plugin.allreduce(backend.to_tensor(value), average, name=name))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: str | None = None,
    compression: AnyCompressor = UNCHANGED,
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
    result = backend.plugin.allreduce(
        backend.to_tensor(value),
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        name=name,
    )
    return backend.evaluated(result)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return the ranks' values as one tensor, concatenated along dimension 0.

    Args:
        value: A number, an array or a tensor. Only its dimension 0 may differ between the ranks.
        name: Ranks match calls by it. Calls without a name are matched by their order.

    Raises:
        UsageError: An argument is invalid.
        MismatchError: The ranks disagree on the shape, the type or the operation.
    """
    return backend.evaluated(backend.plugin.allgather(backend.to_tensor(value), name=name))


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
    return backend.evaluated(
        backend.plugin.broadcast(backend.to_tensor(value), root_rank, name=name)
    )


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
    return backend.evaluated(
        backend.plugin.reducescatter(backend.to_tensor(value), op=op, name=name)
    )
