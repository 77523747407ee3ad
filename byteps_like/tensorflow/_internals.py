"""Every private or undocumented name of TensorFlow that the plugins use, and why.

No other module may use one. A test checks that, and that each name exists in the oldest and in the
newest supported TensorFlow. Keras's private names are in `byteps_like/_keras/_internals.py`.

Importing this module patches one method, `StructuredFunctionWrapper.__init__`. Importing the plugin
also patches one function, through `before_each_function_is_defined`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from .._errors import Error

# AutoGraph turns an exception into its own StagingError, unless the exception has this attribute.
Error.ag_pass_through = True  # type: ignore[attr-defined]

_in_dataset_function = ContextVar("in_dataset_function", default=False)
_plain_init = StructuredFunctionWrapper.__init__


@functools.wraps(_plain_init)
def _trace_dataset_function(*arguments: Any, **options: Any) -> None:
    token = _in_dataset_function.set(True)
    try:
        _plain_init(*arguments, **options)
    finally:
        _in_dataset_function.reset(token)


StructuredFunctionWrapper.__init__ = _trace_dataset_function


def is_in_dataset_function() -> bool:
    """Whether this thread traces a function for `Dataset.map` or the like.

    tf.data marks such a function only after tracing it, which is too late to refuse an exchange.
    It traces all of them in the constructor that is patched above.
    """
    return _in_dataset_function.get()


def when_devices_are_listed(callback: Callable[[], None]) -> None:
    """Call back once, as soon as TensorFlow has looked for its devices, or now if it has.

    It looks before it starts, and before any call of `tf.config` reads or changes a device. No
    public call tells whether it has, without making it look.
    """
    runtime = eager_context.context()
    if runtime._physical_devices is not None:
        callback()
        return
    plain = runtime._initialize_physical_devices

    def list_devices(*arguments: Any, **options: Any) -> None:
        runtime._initialize_physical_devices = plain
        plain(*arguments, **options)
        callback()

    runtime._initialize_physical_devices = list_devices


def is_in_xla_function() -> bool:
    """Whether XLA will compile what is being traced. No public call tells that."""
    return tf.__internal__.get_enclosing_xla_context() is not None


# `xla::ffi::GetXlaFfiApi()`. The C function that XLA's header declares for this is not exported.
XLA_API_SYMBOL = "_ZN3xla3ffi12GetXlaFfiApiEv"


def new_counter() -> tf.Variable:
    """Make an int32 variable on the CPU. `tf.Variable` is refused in all but a first trace."""
    with tf.init_scope(), tf.device("/cpu:0"):
        return ResourceVariable(0, trainable=False)


def call_stablehlo(text: str, inputs: list[tf.Tensor], outputs: list[tf.TensorSpec]) -> Any:
    """Add an op that XLA replaces with a StableHLO module. No public op makes a custom call."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version())
    types, shapes = [spec.dtype for spec in outputs], [spec.shape for spec in outputs]
    return xla.call_module(
        inputs, version=9, module=module, Tout=types, Sout=shapes, platforms=["CPU"]
    )


def is_in_parallel_v1_loop(graph: tf.Graph) -> bool:
    """Whether new ops land in a v1 `while_loop` whose iterations may run at the same time."""
    context = graph._get_control_flow_context()
    while context is not None and getattr(context, "parallel_iterations", 1) == 1:
        context = context.outer_context
    return context is not None


def keeps_program_order(graph: tf.Graph) -> bool:
    """Whether the graph runs its stateful ops in the order in which they were added.

    A tf.function does so, by its automatic control dependencies, except for ops that use variables.
    A v1 graph and the function that TensorFlow derives for a backward pass do not.
    """
    return getattr(graph, "experimental_acd_manager", None) is not None


def is_branch_or_loop(graph: tf.Graph) -> bool:
    """Whether the graph is that of a `cond` or a `while_loop`, and so has only one caller."""
    return bool(getattr(graph, "is_control_flow_graph", False))


def add_argument(graph: tf.Graph, make: Callable[[], tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """Give a function a hidden scalar argument, which `make` builds in the graph of each caller.

    The graph's own `capture_call_time_value` does that too, but refuses a v1 graph as a caller.
    """
    key = object()
    with graph.as_default():
        argument = graph.capture_call_time_value(make, tf.TensorSpec([], dtype), key)
    captures = graph.function_captures
    captures.add_or_replace(key, make, argument, captures.by_ref_tracetype[key], is_by_ref=True)
    return argument


def run_without_ordering(graph: tf.Graph, op: tf.Operation) -> None:
    """Make a function run `op` even if nothing uses its result, but let no later op wait for it."""
    if keeps_program_order(graph):
        graph.experimental_acd_manager.run_independently(op)
    elif graph.building_function:
        graph.control_outputs.append(op)


def before_each_function_is_defined(edit: Callable[[str, tf.Graph], None]) -> None:
    """Have TensorFlow call `edit(name, graph)` when a graph is complete, and becomes a function.

    That includes branches, loops and backward functions. No public hook sees the ops that run
    those. One graph may become several functions.
    """
    plain = atomic_function.from_func_graph

    @functools.wraps(plain)
    def from_func_graph(name: str | bytes, graph: tf.Graph, *more: Any, **options: Any) -> Any:
        edit(tf.compat.as_str(name), graph)
        return plain(name, graph, *more, **options)

    atomic_function.from_func_graph = from_func_graph


def run_after(op: tf.Operation, earlier: Iterable[tf.Operation]) -> None:
    """Make an existing op of a function wait for others, and make the function wait for that op."""
    op._add_control_inputs([one for one in earlier if one not in op.control_inputs])
    if op not in op.graph.control_outputs:
        op.graph.control_outputs.append(op)


def learning_rate_of_v1(optimizer: Any) -> Any:
    """What a v1 optimizer was given as its rate, or None. These classes have no getter for it."""
    rate = getattr(optimizer, "_learning_rate", None)
    return getattr(optimizer, "_lr", None) if rate is None else rate
