"""`horovod.tensorflow`: the TensorFlow plugin, with Horovod's arguments and gradient scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import tensorflow as ours  # First, since it explains a missing framework.

# isort: split
import numpy as np
import tensorflow as tf

from .._errors import UsageError
from .._job import process_sets
from .._job.process_sets import ProcessSet, global_process_set
from . import _horovod_names

_NOT_INITIALIZED, _UNKNOWN_SET = -1, -3  # Horovod's codes.


def _scale(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    def scaled(values: tf.Tensor) -> Any:
        return values, lambda gradient: tf.convert_to_tensor(gradient) * factor

    return tf.custom_gradient(scaled)(tensor) if tensor.dtype.is_floating else tensor


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return the root's tensor, as the plugin's `broadcast`. `ignore_name_scope` has no effect."""
    return ours.broadcast(tensor, root_rank, name=name, process_set=process_set)


def broadcast_variables(
    variables: Any,
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrite variables with the root's, as the plugin's function. `inplace` has no effect."""
    return ours.broadcast_variables(variables, root_rank, process_set=process_set)


def broadcast_(
    variables: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Overwrite variables with the root's, and return their new values."""
    done = ours.broadcast_variables(variables, root_rank, name or "", process_set)
    with tf.control_dependencies([] if done is None else [done]):
        return [tf.identity(variable) for variable in variables]


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's Python object, as the plugin's function. `session` has no effect."""
    return ours.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(*arguments: Any, **options: Any) -> Callable[[Any], Any]:
    """Return a function of `obj` that calls `broadcast_object` with these other arguments."""
    return lambda obj: broadcast_object(obj, *arguments, **options)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return all ranks' Python objects, as the plugin's function. `session` has no effect."""
    return ours.allgather_object(obj, name, process_set)


def _as_tensor(function: Callable[[], int], name: str | None = None) -> tf.Tensor:
    """Return the function's result. A graph calls it in each run, since the ranks may change."""
    if tf.executing_eagerly():
        return tf.constant(int(function()), tf.int32)
    return tf.ensure_shape(tf.numpy_function(lambda: np.int32(function()), [], tf.int32), [], name)


def _set_with_id(process_set_id: int) -> ProcessSet | None:
    return (
        global_process_set
        if process_set_id == 0
        else process_sets.added_process_sets().get(process_set_id)
    )


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return the size of the process set with this id, as a tensor that is always current."""

    def size() -> int:
        if (process_set := _set_with_id(process_set_id)) is None:
            raise UsageError(
                f"No process set has the id {process_set_id!r}. Give the process_set_id of one "
                "that has been through add_process_set()."
            )
        return process_set.size()

    return _as_tensor(size, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return a tensor that is 1 if this rank is in the process set with this id, or else 0.

    It is -1 outside of a job, and -3 if no set has the id.
    """

    def included() -> int:
        if not ours.is_initialized():
            return _NOT_INITIALIZED
        process_set = _set_with_id(process_set_id)
        return _UNKNOWN_SET if process_set is None else process_set.included()

    return _as_tensor(included, name)


def rank_op(name: str | None = None) -> tf.Tensor:
    """Return `rank()` as a tensor that is always current."""
    return _as_tensor(ours.rank, name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return `local_rank()` as a tensor that is always current."""
    return _as_tensor(ours.local_rank, name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return `local_size()` as a tensor that is always current."""
    return _as_tensor(ours.local_size, name)


_names = _horovod_names.names_for(
    ours,
    _scale,
    allgather_object=allgather_object,
    broadcast=broadcast,
    broadcast_=broadcast_,
    broadcast_object=broadcast_object,
    broadcast_object_fn=broadcast_object_fn,
    broadcast_variables=broadcast_variables,
    local_rank_op=local_rank_op,
    local_size_op=local_size_op,
    process_set_included_op=process_set_included_op,
    rank_op=rank_op,
    size_op=size_op,
)
globals().update(_names)
__all__ = list(_names)
