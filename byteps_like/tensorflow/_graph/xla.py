"""Calls Python from inside a function that XLA compiles for the CPU, in the program's order.

XLA runs operations in any order that their data allows. So each call reads and writes one variable,
its *token*, which TensorFlow turns into a chain of data, even through branches and loops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from ..._errors import UsageError
from ..._ops.arrays import array_at
from .. import _internals
from . import ffi, ordering

# Takes views of the inputs and of the outputs, which are valid only until it returns.
HostFunction = Callable[[list[NDArray[Any]], list[NDArray[Any]]], None]

_TARGET = "byteps_like_call_on_host"
_TOKEN = "_byteps_like_token"
_TYPES = {
    "bool": "i1",
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
}

# Each traced call, by its number. XLA keeps compiled functions, so these stay too.
_calls: list[Callable[[list[int], list[int]], None]] = []


def obstacle() -> str | None:
    """Why XLA cannot compile an exchange in this process, or None if it can."""
    if any(device.device_type != "CPU" for device in tf.config.get_visible_devices()):
        return "on a GPU"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "in a v1 graph"
    return None if ffi.is_available() else f"with TensorFlow {tf.__version__}"


def check_can_exchange() -> None:
    if (where := obstacle()) is not None:
        raise UsageError(
            f"XLA cannot compile an exchange between ranks {where}. Set jit_compile=False. A "
            "function inside the step that only computes may keep jit_compile=True, and "
            "byteps_like.keras arranges that by itself for fit()."
        )


@functools.cache
def _register() -> None:
    ffi.register(_TARGET, lambda number, inputs, outputs: _calls[int(number)](inputs, outputs))


def _token() -> tf.Variable:
    """The token of the function that is being traced. Functions in other threads have others."""
    graph = outermost = tf.compat.v1.get_default_graph()
    while outermost.outer_graph.building_function:
        outermost = outermost.outer_graph
    if not hasattr(outermost, _TOKEN):
        setattr(outermost, _TOKEN, _internals.new_counter())
    token = getattr(outermost, _TOKEN)
    setattr(graph, _TOKEN, token)  # An inner function may outlive the outer one.
    return token


def _type_of(spec: tf.TensorSpec) -> str:
    return f"tensor<{''.join(f'{length}x' for length in spec.shape)}{_TYPES[spec.dtype.name]}>"


def _module(number: int, inputs: Sequence[tf.TensorSpec], outputs: Sequence[tf.TensorSpec]) -> str:
    """A StableHLO module that makes the custom call. The token comes first in both lists."""
    parameters = ", ".join(f"%in{i}: {_type_of(spec)}" for i, spec in enumerate(inputs))
    operands = ", ".join(f"%in{i}" for i in range(len(inputs)))
    results = ", ".join(f"%out{i}" for i in range(len(outputs)))
    takes, gives = (", ".join(map(_type_of, specs)) for specs in (inputs, outputs))
    return f"""
        module @call_on_host {{
          func.func public @main({parameters}) -> ({gives}) {{
            {results} = stablehlo.custom_call @{_TARGET}({operands}) {{
              api_version = 4 : i32, has_side_effect = true, backend_config = {{call = "{number}"}}
            }} : ({takes}) -> ({gives})
            return {results} : {gives}
          }}
        }}"""


def call_on_host(
    function: HostFunction,
    inputs: Sequence[Any] = (),
    outputs: Sequence[tf.TensorSpec] = (),
    names: Iterable[str | None] = (),
) -> list[tf.Tensor]:
    """Add a call of `function` to the graph, and return its outputs. All shapes must be known.

    `names` are those under which it exchanges, for `ordering`.
    """
    check_can_exchange()
    _register()
    token = _token()
    tensors = [token.read_value(), *(tf.stop_gradient(tf.convert_to_tensor(one)) for one in inputs)]
    takes = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    gives = [takes[0], *outputs]

    def views(addresses: list[int], specs: list[tf.TensorSpec]) -> list[NDArray[Any]]:
        pairs = zip(addresses[1:], specs[1:], strict=True)
        return [array_at(at, spec.shape.as_list(), spec.dtype.as_numpy_dtype) for at, spec in pairs]

    _calls.append(lambda given, wanted: function(views(given, takes), views(wanted, gives)))
    next_token, *results = _internals.call_stablehlo(
        _module(len(_calls) - 1, takes, gives), tensors, gives
    )
    ordering.note(next_token.op, names)
    token.assign(next_token)
    return list(map(tf.stop_gradient, results))
