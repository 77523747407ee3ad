"""Runs Python on NumPy arrays, at once or inside a compiled function, in the program's order."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from .._errors import UsageError
from .._job.components import Component
from .._job.state import job
from . import _internals


def _wait_for_callbacks() -> None:
    """A compiled function returns before it has run. A failure of one is raised only once."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        _internals.forget_failed_callback()
        raise


class _Callbacks(Component):
    """Lets the compiled functions make their exchanges before the rank joins or leaves."""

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


def call(function: Callable[..., Any], results_like: Any, *arguments: Any) -> Any:
    """Return `function(*arguments)`, whose pytrees have NumPy arrays in place of JAX's.

    `results_like` gives the result's structure, shapes and types, which only a trace needs.
    """

    def on_host(*given: Any) -> Any:
        return function(*jax.tree.map(np.asarray, given))

    is_transformed = any(isinstance(one, jax.core.Tracer) for one in jax.tree.leaves(arguments))
    if is_transformed or is_tracing():
        shapes = jax.tree.map(lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype), results_like)
        return io_callback(on_host, shapes, *arguments, ordered=True)
    _wait_for_callbacks()
    return jax.tree.map(jnp.asarray, on_host(*arguments))
