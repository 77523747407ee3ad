"""horovod.tensorflow. Where Horovod scales a gradient in its own way, so does this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import tensorflow as ours  # Before the framework, since it says how to get that.

# isort: split
import numpy as np
import tensorflow as tf

from .._process_sets import ProcessSet, global_process_set
from . import _horovod_names


def _scale(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    def scaled(values: tf.Tensor) -> Any:
        return values, lambda gradient: tf.convert_to_tensor(gradient) * factor

    return tf.custom_gradient(scaled)(tensor) if tensor.dtype.is_floating else tensor


def _broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    return ours.broadcast(tensor, root_rank, name=name, process_set=process_set)


def _broadcast_variables(
    variables: Any,
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    return ours.broadcast_variables(variables, root_rank, process_set=process_set)


def _broadcast_(
    variables: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    done = ours.broadcast_variables(variables, root_rank, name or "", process_set)
    with tf.control_dependencies([] if done is None else [done]):
        return [tf.identity(variable) for variable in variables]


def _broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return ours.broadcast_object(obj, root_rank, name, process_set)


def _broadcast_object_fn(*arguments: Any, **options: Any) -> Callable[[Any], Any]:
    return lambda obj: _broadcast_object(obj, *arguments, **options)


def _allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return ours.allgather_object(obj, name, process_set)


def _asking(function: Callable[[], int], name: str | None = None) -> tf.Tensor:
    """It asks in each run, since a graph may outlive the job's size."""
    return tf.ensure_shape(tf.numpy_function(lambda: np.int32(function()), [], tf.int32), [], name)


_names = _horovod_names.of(
    ours,
    _scale,
    allgather_object=_allgather_object,
    broadcast=_broadcast,
    broadcast_=_broadcast_,
    broadcast_object=_broadcast_object,
    broadcast_object_fn=_broadcast_object_fn,
    broadcast_variables=_broadcast_variables,
    **{
        f"{function.__name__}_op": functools.partial(_asking, function)
        for function in (ours.rank, ours.size, ours.local_rank, ours.local_size)
    },
)
globals().update(_names)
__all__ = list(_names)
