"""Makes sure that all ranks are about to send the same gradients, in the same formats.

Which operations a rank starts depends on both. If the ranks differed, each would wait for an
operation that the others never start. So in every step they first exchange one small *summary*,
with a row for each gradient.
"""

from __future__ import annotations

import enum
import functools
import json
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ..._errors import MismatchError
from ..._job.process_sets import ProcessSet
from ..._keras._internals import tf_variable
from ..._keras.variables import is_variable
from ..._ops.arrays import arrays
from ..._ops.operations import Call, Kind, Op
from ..._ops.ordered_calls import OrderedCall
from .._graph import c_api, graphs, kernels, xla
from .._graph.c_api import KernelRun
from .._requests import Gate, with_hint
from .readiness import Readiness, first_from_the_batch

_AGREE = "BytepsLikeAgree"
_HINT = "It has one row for each variable, and every rank must give the same variables."


class _Format(enum.IntEnum):
    """How a gradient is stored. A gradient can be widened to any later format."""

    NONE = 0
    ROWS = 1
    DENSE = 2


class Layout(NamedTuple):
    """What must be equal on all ranks for one gradient, whatever its format.

    Attributes:
        name: The name under which it is sent.
        shape: Its shape in a bucket, or None if it must travel alone.
        dtype: The name of its type.
    """

    name: str
    shape: list[int] | None
    dtype: str


def layout_of(gradient: Any, variable: Any, name: str, may_join: bool) -> Layout:
    """`gradient` is None, an IndexedSlices or a tensor. A tape's `variable` may be a tensor."""
    plain = tf_variable(variable)
    may_join = may_join and is_variable(variable) and plain.shape.is_fully_defined()
    if may_join and _format_of(gradient) == _Format.DENSE:
        may_join = gradient.shape.is_compatible_with(plain.shape)
    dtype = tf.as_dtype((plain if gradient is None else gradient).dtype).base_dtype
    return Layout(name, plain.shape.as_list() if may_join else None, dtype.name)


def _format_of(gradient: Any) -> _Format:
    if gradient is None:
        return _Format.NONE
    return _Format.ROWS if isinstance(gradient, tf.IndexedSlices) else _Format.DENSE


def _widen(gradient: Any, variable: Any, wanted: int) -> Any:
    if _format_of(gradient) == wanted:
        return gradient
    if gradient is not None:
        return tf.convert_to_tensor(gradient)
    if wanted == _Format.DENSE:
        return tf.zeros(variable.shape, variable.dtype)
    no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.constant(list(variable.shape)))


class _Summary:
    """This rank's side of one agreement. `rows` has each layout and format, sorted by name."""

    def __init__(self, rows: Sequence[tuple[Layout, int]], merges_rows: bool) -> None:
        self.layouts = [layout for layout, _ in rows]
        own = np.array(
            [(form, zlib.crc32(ascii(layout).encode()) >> 1, merges_rows) for layout, form in rows],
            np.int32,
        )
        # The ranks take the maximum, and the largest negative shows the smallest value.
        self.values = np.hstack([own, -own])

    def judge(self, largest: NDArray[Any], can_widen: bool) -> list[int]:
        """Return each gradient's widest format, or raise MismatchError."""
        formats = largest[:, 0]
        in_format, in_layout, in_merging = (largest[:, :3] != -largest[:, 3:]).T
        is_wrong = in_layout & (formats != _Format.NONE) | in_merging & (formats == _Format.ROWS)
        if is_wrong.any():
            name, shape, dtype = self.layouts[is_wrong.argmax()]
            described = f"type {dtype}" if shape is None else f"shape {shape} and type {dtype}"
            raise MismatchError(
                "Ranks disagree on a gradient's name, shape or type, or on its compression or "
                f'merge_rows. On this rank it is "{name}", with {described}.'
            )
        if in_format.any() and not can_widen:
            raise MismatchError(
                f'"{self.layouts[in_format.argmax()].name}" is None or an IndexedSlices on only '
                "some ranks. In a graph, every rank needs the same format: use "
                "unconnected_gradients=tf.UnconnectedGradients.ZERO, or sparse_as_dense=True."
            )
        return list(formats)


def _rows(gradients: Sequence[Any], layouts: Sequence[Layout]) -> list[tuple[Layout, _Format]]:
    return sorted(zip(layouts, map(_format_of, gradients), strict=True))


def _name_for(layouts: Sequence[Layout]) -> str:
    return f"{min(layouts).name} and the rest: their formats"


def _largest(summary: _Summary, name: str, ranks: ProcessSet) -> Any:
    try:
        return arrays.run(Call(Kind.ALLREDUCE, ranks, Op.MAX), name, [summary.values])[0][0]
    except MismatchError as error:
        raise with_hint(error, _HINT) from None


def agree_in_xla(gradients: Sequence[Any], layouts: Sequence[Layout], ranks: ProcessSet) -> None:
    """Add a call that fails the run unless the ranks agree. All later exchanges wait for it."""
    summary = _Summary(_rows(gradients, layouts), merges_rows=False)
    name = graphs.name_in_graph(_name_for(layouts))

    def agree(*_: Any) -> None:
        summary.judge(_largest(summary, name, ranks), can_widen=False)

    xla.call_on_host(agree, names=[name])


def agree_eagerly(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    layouts: Sequence[Layout],
    ranks: ProcessSet,
    merges_rows: bool,
) -> list[Any]:
    """Give each gradient the widest format that it has on any rank. None may become zeros."""
    summary = _Summary(_rows(gradients, layouts), merges_rows)
    formats = summary.judge(_largest(summary, _name_for(layouts), ranks), can_widen=True)
    widest = {layout.name: form for layout, form in zip(summary.layouts, formats, strict=True)}
    return [
        _widen(gradient, variable, widest[layout.name])
        for gradient, variable, layout in zip(gradients, variables, layouts, strict=True)
    ]


def add_agreement(
    gradients: Sequence[Any],
    layouts: Sequence[Layout],
    readiness: Sequence[Readiness],
    ranks: ProcessSet,
    merges_rows: bool,
) -> Gate:
    """Add a gate that opens if the ranks agree. A graph cannot change its formats as it runs."""
    name = graphs.name_in_graph(_name_for(layouts))
    key, listed = f"{name} of {ranks}", kernels.encode_ranks(ranks)
    description = json.dumps([key, name, listed, _rows(gradients, layouts), merges_rows])
    # It waits for one gradient. Otherwise a run that finds the end of its data might exchange on
    # some ranks and not on others.
    with tf.control_dependencies(first_from_the_batch(readiness)):
        return graphs.add_gate(_AGREE, description.encode(), key)


@functools.lru_cache(maxsize=1 << 8)
def _decode(description: bytes) -> tuple[str, str, Call, _Summary]:
    key, name, listed, rows, merges_rows = json.loads(description)
    summary = _Summary([(Layout(*layout), form) for layout, form in rows], merges_rows)
    return key, name, Call(Kind.ALLREDUCE, kernels.decode_ranks(listed), Op.MAX), summary


def _agree(run: KernelRun) -> None:
    key, name, call, summary = _decode(run.read(0).tobytes())
    exchange, verdict = OrderedCall(call, name), kernels.close_gate(key)

    def judge(outcome: Future[tuple[Any, list[int]]]) -> None:
        try:
            if isinstance(error := outcome.exception(), MismatchError):
                raise with_hint(error, _HINT)
            summary.judge(outcome.result()[0], can_widen=False)
        except Exception as failure:
            verdict.set_exception(failure)
        else:
            verdict.set_result(None)

    exchange.outcome.add_done_callback(judge)
    exchange.release(functools.partial(arrays.out_of_place, summary.values))
    run.end()


c_api.register(_AGREE, ["description: uint8"], [], _agree)
