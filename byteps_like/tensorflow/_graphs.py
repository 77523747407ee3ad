"""Puts collectives into the graph that is being built, under names that all ranks agree on."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from .._calls import RESHAPING
from .._errors import UsageError
from .._operations import Call, Kind, check_needs_no_name
from . import _kernels

# XLA quotes a node's name when it meets a function that was traced before, outside of it.
_NOT_FOR_XLA = "exchange_that_needs_jit_compile_False"
_uses: weakref.WeakKeyDictionary[tf.Graph, Counter[str]] = weakref.WeakKeyDictionary()


def _orderer(graph: tf.Graph) -> Any:
    """What makes a tf.function run its stateful ops in the program's order. None in a v1 graph."""
    return getattr(graph, "experimental_acd_manager", None)


def _outermost_unordered(graph: tf.Graph) -> tf.Graph | None:
    found = None
    while graph.building_function:
        found = found if _orderer(graph) else graph
        graph = graph.outer_graph
    return found if tf.compat.v1.executing_eagerly_outside_functions() else graph


def unique(name: str, graph: tf.Graph) -> str:
    uses = _uses.setdefault(graph, Counter())
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}#{uses[name]}"


def _shape_of_result(call: Call, shape: tf.TensorShape) -> tf.TensorShape:
    if call.kind not in (*RESHAPING, Kind.ROWS) or shape.rank is None:
        return shape
    rows, ranks = None, call.process_set
    is_shared_equally = isinstance(call.splits, tuple) and shape.rank
    if call.kind == Kind.REDUCESCATTER and is_shared_equally and shape.as_list()[0] is not None:
        each, spare = divmod(shape.as_list()[0], ranks.size())
        rows = each + (ranks.rank() < spare)
    return tf.TensorShape([rows]).concatenate(shape[1:])


def check_place(graph: tf.Graph) -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise UsageError(
            "XLA cannot compile an exchange between ranks. Set jit_compile=False in "
            'model.compile(), where the default "auto" means True on a host with a GPU, or in '
            "tf.function. A function inside it that only computes may keep jit_compile=True."
        )
    while graph is not None:
        context = graph._get_control_flow_context()
        while context is not None and getattr(context, "parallel_iterations", 1) == 1:
            context = context.outer_context
        if context is not None:
            raise UsageError(
                "The iterations of a v1 loop run in any order, so their exchanges would be mixed "
                "up. Set parallel_iterations=1, or use tf.compat.v1.enable_control_flow_v2()."
            )
        if graph.building_function and graph.name.startswith("Dataset_"):
            raise UsageError("A dataset's functions run in any order, and so cannot exchange.")
        graph = graph.outer_graph if graph.building_function else None


def _as(dtype: tf.DType, value: Any) -> tf.Tensor:
    return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(value, dtype)


def add(call: Call, name: str | None, tensor: tf.Tensor, hint: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The result, and the rows that came from each rank."""
    graph = tf.compat.v1.get_default_graph()
    check_place(graph)
    if name is None:
        check_needs_no_name(call)
    if (unordered := _outermost_unordered(graph)) is not None:
        name = unique(name or "unnamed in a graph", unordered)
    description = np.frombuffer(_kernels.describe(call, name, hint), np.uint8)
    attributes = {"T": tf.compat.v1.AttrValue(type=tensor.dtype.base_dtype.as_datatype_enum)}
    rows = call.row_ids if call.kind == Kind.ROWS else call.splits
    with graph.colocate_with(None, ignore_existing=True), tf.device("/cpu:0"):
        inputs = [
            tf.constant(description),
            tensor,
            tf.reshape(_as(tf.int64, rows), [-1]),
            _as(tf.int64, call.table_rows),
            _as(tf.float64, call.factors),
        ]
        start = graph.create_op(_kernels.START, inputs, name=_NOT_FOR_XLA, attrs=attributes)
        finish = graph.create_op(_kernels.FINISH, start.outputs[:1], attrs=attributes)
    if orderer := _orderer(graph):
        orderer.run_independently(finish)  # Or the next Start would wait for it.
    elif graph.building_function:  # A backward function. Its next call must wait for this one.
        graph.control_outputs.append(finish)
    result, received = finish.outputs
    result.set_shape(_shape_of_result(call, tensor.shape))
    received.set_shape([None])
    return result, received
