"""Makes a function's exchanges of one name run in the order in which the script has made them.

Ranks pair such exchanges, and those without a name, by their order. But TensorFlow orders an inner
function, a branch or a loop that uses variables only after the other users of those variables. In
a backward function it orders nothing. So each function gets the missing control dependencies here,
when its graph is complete. Exchanges with different names stay independent.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator

import tensorflow as tf

from .. import _internals

Names = set[str | None]  # None stands for all calls without a name.

# The ops that run functions with side effects, and the attributes that name those functions.
_FUNCTION_ATTRIBUTES = {
    "StatefulPartitionedCall": ("f",),
    "If": ("then_branch", "else_branch"),
    "Case": ("branches",),
    "While": ("cond", "body"),
}

# The names that each op exchanges under, by its graph and its own name.
_of_ops: weakref.WeakKeyDictionary[tf.Graph, dict[str, Names]] = weakref.WeakKeyDictionary()
# The same for each function that exchanges, with its inner functions, by TensorFlow's name for it.
_of_functions: dict[str, Names] = {}


def note(op: tf.Operation, names: Iterable[str | None]) -> None:
    """Note that a new op exchanges under these names."""
    _of_ops.setdefault(op.graph, {})[op.name] = set(names)


def _functions_run_by(op: tf.Operation) -> Iterator[str]:
    for attribute in _FUNCTION_ATTRIBUTES.get(op.type, ()):
        value = op.get_attr(attribute)
        yield from (function.name for function in (value if isinstance(value, list) else [value]))


def _order_exchanges(function_name: str, graph: tf.Graph) -> None:
    """Have each op of a function wait for the last earlier op that uses one of its names."""
    noted = _of_ops.get(graph, {})
    if not noted and not _of_functions:
        return
    last: dict[str | None, tf.Operation] = {}
    for op in graph.get_operations():
        inner = [_of_functions[name] for name in _functions_run_by(op) if name in _of_functions]
        if names := noted.get(op.name, set()).union(*inner):
            _internals.run_after(op, {last[name] for name in names if name in last})
            last.update(dict.fromkeys(names, op))
    if last:
        _of_functions[function_name] = set(last)
        # A graph that calls the function keeps the function's own graph alive.
        weakref.finalize(graph, _of_functions.pop, function_name, None)


_internals.before_each_function_is_defined(_order_exchanges)
