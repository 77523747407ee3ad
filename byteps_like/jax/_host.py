"""Runs Python on NumPy arrays, at once or inside a compiled function, in the program's order."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from .._errors import UsageError
from .._job.components import Component
from .._job.state import job
from .._ops.arrays import Arrays
from .._ops.operations import Exchange
from . import _internals

# From this size on, two more callbacks take less time than io_callback's copies.
_IN_PLACE_BYTES = 1 << 20


class _HostArrays(Arrays):
    def out_of_place(self, tensor: Any, name: str) -> Exchange:
        """JAX's inputs are read-only. A writable array is ours, so its result may overwrite it."""
        wrap = self.in_place if tensor.flags.writeable else super().out_of_place
        return wrap(tensor, name)


arrays = _HostArrays()


def _wait_for_callbacks() -> None:
    """Wait for the exchanges of compiled functions that have returned. Raise any failure once."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        _internals.forget_failed_callback()
        raise


class _Callbacks(Component):
    """Lets the compiled functions make their exchanges before the rank commits, joins or leaves."""

    def settle(self) -> None:
        _wait_for_callbacks()

    def flush(self) -> None:
        _wait_for_callbacks()

    def finish(self) -> None:
        with suppress(jax.errors.JaxRuntimeError):  # The function's results raise it too.
            _wait_for_callbacks()

    def close(self) -> None:
        _internals.forget_failed_callback()


job.component(_Callbacks)


def is_tracing() -> bool:
    """Whether `jit`, or a loop or branch of `lax`, is recording the operations."""
    return isinstance(jnp.add(0, 0), jax.core.Tracer)


def named_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves as arrays, in their order, each named by its path."""
    named = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        name = prefix + jax.tree_util.keystr(path)
        try:
            named[name] = jnp.asarray(leaf)
        except (TypeError, ValueError) as error:
            raise UsageError(f'"{name}" must be an array of numbers: {error}') from None
        if jnp.issubdtype(named[name].dtype, jax.dtypes.prng_key):
            raise UsageError(f'"{name}" is a random key. Leave it out, or send its key_data().')
    return named


def rebuilt(tree: Any, names: Any, leaves: dict[str, Any]) -> Any:
    """A tree like `tree` with other leaves. `names` has the names of its own, in their order."""
    return jax.tree.unflatten(jax.tree.structure(tree), [leaves[name] for name in names])


def _shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def call(function: Callable[..., Any], results_like: Any, *arguments: Any) -> Any:
    """Return `function(*arguments)`, whose pytrees have NumPy arrays in place of JAX's.

    `results_like` gives the result's structure, shapes and types, which only a trace needs.
    """

    def on_host(*given: Any) -> Any:
        return function(*jax.tree.map(np.asarray, given))

    is_transformed = any(isinstance(one, jax.core.Tracer) for one in jax.tree.leaves(arguments))
    if is_transformed or is_tracing():
        return io_callback(on_host, _shapes_of(results_like), *arguments, ordered=True)
    _wait_for_callbacks()
    return jax.tree.map(jnp.asarray, on_host(*arguments))


def transform(
    function: Callable[..., dict[str, Any] | None], leaves: dict[str, Any], *arguments: Any
) -> tuple[Any, dict[str, Any]]:
    """As `call`, for a function that returns new values for `leaves`, or None.

    Returns:
        Whether it has returned values, and the leaves, which have those values if so.
    """

    def on_host(given: dict[str, Any], *more: Any) -> tuple[Any, dict[str, Any]]:
        results = function(given, *more)
        # NumPy widens bfloat16 when it meets a number of Python's.
        typed = {key: np.asarray((results or given)[key], given[key].dtype) for key in given}
        return np.bool_(results is not None), typed

    is_large = sum(leaf.nbytes for leaf in leaves.values()) >= _IN_PLACE_BYTES
    if is_large and is_tracing() and jax.default_backend() == "cpu":
        return _in_place(on_host, leaves, arguments)
    has_results, results = call(on_host, (np.False_, leaves), leaves, *arguments)
    return has_results, results


def _in_place(
    on_host: Callable[..., Any], leaves: dict[str, Any], arguments: Any
) -> tuple[Any, dict[str, Any]]:
    """Work on XLA's own memory. Such a callback has no order, so it goes between two that have."""
    names, values = list(leaves), list(leaves.values())

    def overwrite(_context: Any, outputs: Any, *inputs: Any) -> None:
        *targets, flag = map(np.asarray, outputs)
        more = jax.tree.map(np.asarray, inputs[len(names)])
        flag[...], results = on_host(dict(zip(names, targets, strict=True)), *more)
        for name, target in zip(names, targets, strict=True):
            target[...] = results[name]  # NumPy copies nothing if both are the same memory.

    turn = call(lambda: np.False_, np.False_)
    shapes = _shapes_of([*values, np.False_])
    aliases = {index: index for index in range(len(values))}
    *results, has_results = buffer_callback(overwrite, shapes, input_output_aliases=aliases)(
        *values, arguments, turn
    )
    call(lambda _: None, None, has_results)
    return has_results, dict(zip(names, results, strict=True))
