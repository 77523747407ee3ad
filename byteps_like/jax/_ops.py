"""The collectives on pytrees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set, group_state
from .._ops import named_tensors
from .._ops.calls import (
    UNCHANGED,
    AnyCompressor,
    Average,
    scatter_call,
    sum_call,
    with_compression,
)
from .._ops.operations import Call, Kind, check_needs_no_name, check_numbers, declare, start
from . import _host


def _title(call: Call, name: str | None) -> str:
    """Check a call. One without a name takes no number, since a compiled function runs late."""
    group_state(call.process_set)
    check_numbers(call)
    if name is None:
        check_needs_no_name(call)
        return f"unnamed {call.kind.name.lower()}"
    declare(name)
    return name


def _same_shapes(call: Call, title: str, tree: Any, compression: AnyCompressor) -> Any:
    def exchange(leaves: dict[str, Any]) -> dict[str, Any]:
        named_tensors.agree(title, call.process_set, leaves)
        return named_tensors.exchange(_host.arrays, call, leaves, compression)

    leaves = _host.named_leaves(tree, title)
    return _host.rebuilt(tree, leaves, _host.transform(exchange, leaves)[1])


def _other_rows(call: Call, name: str | None, tree: Any, rows_for: Callable[[int], int]) -> Any:
    """`rows_for` gives a result's rows from its input's, for a trace, which needs them early."""
    leaves, is_traced = _host.named_leaves(tree, _title(call, name)), _host.is_tracing()
    shapes = {
        key: jax.ShapeDtypeStruct(
            (rows_for(len(one) if one.ndim else 1), *one.shape[1:]), one.dtype
        )
        for key, one in leaves.items()
    }

    def exchange(given: dict[str, Any]) -> dict[str, Any]:
        exchanges = {key: _host.arrays.reshaped(one, key) for key, one in given.items()}
        operation = start(call, exchanges)
        results = dict(zip(given, operation.wait_or_cancel(), strict=True))
        for key, pending in zip(given, operation.pendings, strict=True):
            if is_traced and len(set(pending.received)) > 1:
                raise UsageError(
                    f'The ranks have {pending.received} rows of "{key}", so XLA cannot know the '
                    "result's shape. Pad them to one length, or gather outside of jit."
                )
        return results

    return _host.rebuilt(tree, leaves, _host.call(exchange, shapes, leaves))


def allreduce(
    tree: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: AnyCompressor = UNCHANGED,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the ranks' pytrees combined element by element, by default into their average.

    Example:
        ```python
        loss, gradients = bps.allreduce(jax.value_and_grad(loss_of)(params, batch))
        ```

    Args:
        tree: An array, or any pytree of arrays and numbers.
        average: True means `op=Average`, and False `op=Sum`. Give at most one of the two.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        compression: How values are encoded for sending, such as `Compression.fp16`.
        op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Each rank's values are multiplied by it before they are combined.
        postscale_factor: The result is multiplied by it.
        process_set: The ranks that take part.

    Raises:
        UsageError: A leaf or an argument is invalid.
        MismatchError: The ranks disagree on the structure, a shape, a type or the operation.
    """
    call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
    title = _title(with_compression(call, compression)[0], name)
    return _same_shapes(call, title, tree, compression)


def broadcast(
    tree: Any, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the root's pytree on every rank.

    Args:
        tree: An array or a pytree, with the same structure, shapes and types on every rank.
        root_rank: The rank whose values count, by its number in the whole job.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        process_set: The ranks that take part.

    Raises:
        UsageError: A leaf or an argument is invalid.
        MismatchError: The ranks disagree on the structure, a shape, a type or the root.
    """
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    return _same_shapes(call, _title(call, name), tree, UNCHANGED)


def allgather(
    tree: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return a pytree whose leaves are those of all ranks, concatenated along dimension 0.

    Args:
        tree: An array or a pytree. Outside of `jit`, dimension 0 may differ between the ranks.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        process_set: The ranks that take part.

    Raises:
        UsageError: A leaf or an argument is invalid.
        MismatchError: The ranks disagree on a shape or a type.
    """
    call = Call(Kind.ALLGATHER, process_set)
    return _other_rows(call, name, tree, lambda rows: rows * process_set.size())


def reducescatter(
    tree: Any,
    name: str | None = None,
    op: str = Average,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Combine the ranks' pytrees as `allreduce` does, and return this rank's share of the rows.

    Args:
        tree: An array or a pytree. If a leaf's rows divide unevenly, the low ranks get one more.
        name: Ranks match calls by it. Calls without a name are matched by their order.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        process_set: The ranks that take part.

    Raises:
        UsageError: A leaf or an argument is invalid.
        MismatchError: The ranks disagree on a shape, a type or the operation.
    """

    def own_share(rows: int) -> int:
        return len(range(process_set.rank(), rows, process_set.size()))

    return _other_rows(scatter_call(op, process_set, 1.0, 1.0), name, tree, own_share)
