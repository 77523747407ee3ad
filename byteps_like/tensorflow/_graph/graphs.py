"""Adds collectives to the graph that is being built, under names that all ranks agree on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from ..._errors import UsageError
from ..._job.process_sets import ProcessSet, global_process_set
from ..._job.state import job
from ..._ops import calls
from ..._ops.calls import RESHAPING, UNCHANGED, AnyCompressor
from ..._ops.operations import Call, Kind
from .. import _internals
from .._requests import Gate, Reply, Request
from . import c_api, kernels, ordering, xla

# The name of each Start and gate. If XLA meets a function that was traced earlier, without XLA,
# TensorFlow's own error quotes this name, and so tells the user what to do.
_NOT_FOR_XLA = "exchange_that_needs_jit_compile_False"
_NOTES = "_byteps_like_notes"


@dataclass
class _GraphNotes:
    """What this module keeps on a graph."""

    name_counts: Counter[str] = field(default_factory=Counter)
    last_starts: list[tf.Operation] = field(default_factory=list)  # Those of the latest call.
    function_calls: Counter[str] = field(default_factory=Counter)
    kept: list[object] = field(default_factory=list)


def _notes_of(graph: tf.Graph) -> _GraphNotes:
    if not hasattr(graph, _NOTES):
        setattr(graph, _NOTES, _GraphNotes())
    notes: _GraphNotes = getattr(graph, _NOTES)
    return notes


def keep_alive(value: object) -> None:
    """Keep `value` for as long as the graph that is being built."""
    _notes_of(tf.compat.v1.get_default_graph()).kept.append(value)


def may_change_size(ranks: ProcessSet) -> bool:
    """Whether the set may have another size while a graph lives, after resume() or regrouping."""
    return ranks is global_process_set and job.may_change_size


def trains_alone(ranks: ProcessSet, compression: AnyCompressor = UNCHANGED) -> bool:
    """Whether a training step can leave out its exchanges.

    A graph keeps the answer. So if other ranks may come, even a job's only rank traces exchanges.
    It does not where XLA could not compile them, since any newcomer's graph is refused anyway.
    """
    is_refused = _internals.is_in_xla_function() and xla.obstacle() is not None
    is_traced = not tf.executing_eagerly() and not is_refused
    return calls.trains_alone(ranks, compression) and not (is_traced and may_change_size(ranks))


def unique_name(name: str, graph: tf.Graph) -> str:
    """Return `name` at its first use in the graph, and then `name#2`, `name#3` and so on."""
    counts = _notes_of(graph).name_counts
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


def name_in_graph(name: str) -> str:
    """The name for a call in the graph that is being built.

    In a function, `ordering` keeps calls of one name in order. A v1 graph cannot be ordered, since
    a session may run any part of it. So there each call gets a name of its own.
    """
    if tf.compat.v1.executing_eagerly_outside_functions():
        return name
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph = graph.outer_graph
    return unique_name(name, graph)


def number_of_function_call(name: str) -> tf.Tensor:
    """For the exchange `name` under a v1 graph, tell which call of its function is running.

    TensorFlow builds a function only once, so all of its calls have the same names, and a session
    runs them in any order. They are numbered here as the v1 graph is built, from 0.
    """
    graph = tf.compat.v1.get_default_graph()
    while _internals.is_branch_or_loop(graph):
        graph = graph.outer_graph
    if graph.building_function:
        return _internals.add_argument(graph, lambda: number_of_function_call(name), tf.int64)
    calls = _notes_of(graph).function_calls
    calls[name] += 1
    return tf.constant(calls[name] - 1, tf.int64)


def check_can_exchange(graph: tf.Graph) -> None:
    """Raise UsageError if an exchange cannot work at this point of the graph."""
    if _internals.is_in_xla_function():
        xla.check_can_exchange()
    if _internals.is_in_dataset_function():
        raise UsageError("A dataset's functions run in any order, and so cannot exchange.")
    while graph is not None:
        if _internals.is_in_parallel_v1_loop(graph):
            raise UsageError(
                "The iterations of a v1 loop run in any order, so their exchanges would be mixed "
                "up. Set parallel_iterations=1, or use tf.compat.v1.enable_control_flow_v2()."
            )
        graph = graph.outer_graph if graph.building_function else None


def number_from_python(function: Callable[[], int]) -> tf.Tensor:
    """Add an op that calls `function` in each run."""
    if _internals.is_in_xla_function():
        spec = tf.TensorSpec([], tf.int64)
        return xla.call_on_host(lambda _, outputs: outputs[0].fill(function()), [], [spec])[0]
    return tf.reshape(tf.numpy_function(lambda: np.int64(function()), [], tf.int64), [])


def add_op(
    kind: str, inputs: Sequence[Any], dtype: tf.DType = tf.int64, name: str | None = None
) -> tf.Operation:
    """Add an op that `c_api.register` has defined, on the CPU. `dtype` is its attribute T."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {"T": tf.compat.v1.AttrValue(type=dtype.base_dtype.as_datatype_enum)}
    with graph.colocate_with(None, ignore_existing=True), tf.device("/cpu:0"):
        tensors = list(map(tf.convert_to_tensor, inputs))
        return graph.create_op(kind, tensors, name=name, attrs=attributes)


def add_gate(kind: str, description: bytes, key: str) -> Gate:
    """Add an op whose kernel calls `kernels.close_gate(key)`."""
    check_can_exchange(tf.compat.v1.get_default_graph())
    op = add_op(kind, [np.frombuffer(description, np.uint8)], name=_NOT_FOR_XLA)
    ordering.note(op, [key])
    return Gate(op, key)


def add_collectives(requests: Sequence[Request]) -> list[Reply]:
    """Add the ops for one call's tensors. No tensor's submission waits for another's result."""
    if not requests:
        return []
    graph = tf.compat.v1.get_default_graph()
    check_can_exchange(graph)
    if c_api.HAS_ASYNC_KERNELS:
        return [_add_finish(graph, request, _add_start(graph, request)) for request in requests]

    # Before TensorFlow 2.22, Wait blocks a thread, which may be the only one. That cannot deadlock
    # if all ranks submit their calls in one order: the earliest call that any rank waits for has
    # then been submitted by all. A tf.function keeps that order by itself, and a backward function
    # gets it here. A v1 graph cannot be ordered, since a session may run any part of it.
    notes = _notes_of(graph)
    needs_order = graph.building_function and not _internals.keeps_program_order(graph)
    with tf.control_dependencies(notes.last_starts):
        starts = [_add_start(graph, request) for request in requests]
    notes.last_starts = starts if needs_order else []
    with graph.colocate_with(None, ignore_existing=True), tf.device("/cpu:0"):
        wait = add_op(kernels.WAIT, [tf.stack([start.outputs[0] for start in starts])])
    _internals.run_without_ordering(graph, wait)
    with tf.control_dependencies([wait]):
        return [_add_finish(graph, *pair) for pair in zip(requests, starts, strict=True)]


def _add_start(graph: tf.Graph, request: Request) -> tf.Operation:
    call, gate = request.call, request.gate
    rows = call.row_ids if call.kind == Kind.ROWS else call.splits
    with graph.colocate_with(None, ignore_existing=True), tf.device("/cpu:0"):
        inputs = [
            np.frombuffer(kernels.describe(request), np.uint8),
            request.tensor,
            tf.reshape(_as_tensor(rows, tf.int64), [-1]),
            _as_tensor(call.table_rows, tf.int64),
            _as_tensor(call.lr_and_loss_scale, tf.float64),
            _as_tensor(0 if request.number is None else request.number, tf.int64),
        ]
    with tf.control_dependencies([gate.op] if gate else []):
        start = add_op(kernels.START, inputs, request.tensor.dtype, _NOT_FOR_XLA)
    ordering.note(start, [request.name, gate.key] if gate else [request.name])
    start.outputs[0].set_shape([2])
    return start


def _add_finish(graph: tf.Graph, request: Request, start: tf.Operation) -> Reply:
    finish = add_op(kernels.FINISH, start.outputs[:1], request.tensor.dtype)
    # The next Start must not wait for this Finish, but the next call of the function must.
    _internals.run_without_ordering(graph, finish)
    result, received = finish.outputs
    result.set_shape(_shape_of_result(request.call, request.tensor.shape))
    received.set_shape([None])
    return Reply(result, received, start.outputs[0][1] if request.is_counted else None)


def _as_tensor(value: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(value, dtype)


def _shape_of_result(call: Call, shape: tf.TensorShape) -> tf.TensorShape:
    if call.kind not in (*RESHAPING, Kind.ROWS) or shape.rank is None:
        return shape
    rows, ranks = None, call.process_set
    is_shared_equally = isinstance(call.splits, tuple) and shape.rank
    if call.kind == Kind.REDUCESCATTER and is_shared_equally and shape.as_list()[0] is not None:
        each, remainder = divmod(shape.as_list()[0], ranks.size())
        rows = each + (ranks.rank() < remainder)
    return tf.TensorShape([rows]).concatenate(shape[1:])
