"""Every private name of MXNet that the plugin uses, and every method that it replaces, and why.

No other module may use one. A test checks that, and that each name exists. Some are C++ symbols and
memory layouts, where a mistake corrupts memory. That is tolerable only because 1.9.1 is MXNet's
last release, so importing this module refuses any other.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import mxnet as mx

from .._errors import FrameworkError

SUPPORTED_VERSION = "1.9.1"

if mx.__version__ != SUPPORTED_VERSION:
    raise FrameworkError(
        f"This plugin relies on the internals of mxnet {SUPPORTED_VERSION}, but {mx.__version__} "
        f"is installed. Run `pip install mxnet=={SUPPORTED_VERSION}`."
    )

# The engine. MXNet has no Python interface for pushing an operation, or for an array's address.

_library = mx.base._LIB
_CPU = (c_int * 2)(1, 0)  # An mxnet::Context.
_PRIORITIZED = c_int(3)  # FnProperty::kCPUPrioritized, whose threads no computation holds up.
# The engine takes an error as a dmlc::Error, which is a std::runtime_error.
_libstdcxx = ctypes.CDLL("libstdc++.so.6")
_construct_error = _libstdcxx._ZNSt13runtime_errorC1EPKc
_destroy_error = _libstdcxx._ZNSt13runtime_errorD1Ev
# NDArray::Reorder2DefaultAsync. A build without oneDNN lacks it, and does not need it.
_to_plain_layout = getattr(_library, "_ZNK5mxnet7NDArray20Reorder2DefaultAsyncEv", None)

RunCallback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)  # Context, OnComplete, id.
DeleteCallback = ctypes.CFUNCTYPE(None, c_void_p)  # The id.


class OnComplete(ctypes.Structure):
    """An mxnet::engine::CallbackOnComplete. Calling it ends an asynchronous operation."""

    _fields_ = (
        ("callback", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)),
        ("engine", c_void_p),
        ("operation", c_void_p),
    )

    @classmethod
    def copy_from(cls, address: int) -> OnComplete:
        return cls.from_buffer_copy(cls.from_address(address))

    def __call__(self, error_text: str | None) -> None:
        if error_text is None:
            self.callback(self.engine, self.operation, None)
            return
        error = (c_void_p * 8)()  # More than a std::runtime_error needs.
        _construct_error(error, c_char_p(error_text.replace("\0", "\\0").encode(errors="replace")))
        self.callback(self.engine, self.operation, error)
        _destroy_error(error)


def push_writer(array: Any, run: Any, delete: Any, task_id: int) -> None:
    """Push an asynchronous operation that writes the array, in its plain row-major layout.

    The engine calls `run` when the array is ready, unless the array has an error. It calls `delete`
    afterwards in either case.
    """
    if _to_plain_layout is not None:  # oneDNN may have left the array in a blocked layout.
        _to_plain_layout(array.handle)
    read, written = (None, 0), ((c_void_p * 1)(array.handle), 1)
    priority, name, waits = 0, b"byteps_like", ctypes.c_bool(False)
    options = byref(_PRIORITIZED), priority, name, waits
    mx.base.check_call(
        _library.MXEnginePushAsyncND(
            run, c_void_p(task_id), delete, _CPU, *read, *written, *options
        )
    )


def address_of(array: Any) -> int | None:
    """The address of the array's values. MXNDArrayGetData may wait for the engine; this never."""
    tensor = c_void_p()
    mx.base.check_call(_library.MXNDArrayToDLPack(array.handle, byref(tensor)))
    address = c_void_p.from_address(tensor.value or 0).value  # A DLTensor's first field.
    mx.base.check_call(_library.MXNDArrayCallDLPackDeleter(tensor))
    return address


def split_into(vector: Any, starts: tuple[int, ...], parts: list[Any]) -> None:
    """Copy a vector into its parts with one operation. The public split_v2 takes no `out`."""
    mx.nd._internal._split_v2(vector, indices=starts, axis=0, out=parts)


def storage_id_of(array: Any) -> int | None:
    """A number that an array shares with its views: the first field of an mxnet::NDArray."""
    return c_void_p.from_address(array.handle.value).value


# Gluon's parameters. They have no hooks, and their public getters raise while they are deferred.


class MethodOverride:
    """Replaces a method of one object. A copy or a pickle of the object has the plain method."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self.replacement = owner, name, replacement
        setattr(owner, name, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.replacement(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)


def watch_parameter(
    parameter: Any,
    data: Callable[..., Any],
    after_set: Callable[[], None],
    after_init: Callable[[], None],
) -> None:
    """Replace the parameter's `data`, and have it report `set_data` and its initialisation."""

    def set_data(data: Any) -> None:
        type(parameter).set_data(parameter, data)
        after_set()

    def initialise(data: Any, contexts: Any) -> None:
        type(parameter)._init_impl(parameter, data, contexts)
        after_init()

    MethodOverride(parameter, "data", data)
    MethodOverride(parameter, "set_data", set_data)
    MethodOverride(parameter, "_init_impl", initialise)


def has_values(parameter: Any) -> bool:
    return parameter._data is not None


def is_deferred(parameter: Any) -> bool:
    """Whether the parameter waits for its first use, which will tell its shape."""
    return bool(parameter._deferred_init)


def trainer_of(parameter: Any) -> Any:
    return parameter._trainer


def has_fresh_gradient(array: Any) -> bool:
    """Whether a backward pass has reached this copy of a parameter since its last update."""
    return bool(array._fresh_grad)


def set_fresh_gradient(array: Any, is_fresh: bool) -> None:
    array._fresh_grad = is_fresh


# Gluon's trainer. It shows a subclass neither what it trains nor how.


class Trainer(mx.gluon.Trainer):
    """Gluon's trainer, with a hook around the update that `step()` and `update()` share."""

    def _around_update(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _update(self, ignore_stale_grad: bool = False) -> None:
        with self._around_update():
            super()._update(ignore_stale_grad)


def parameters_of(trainer: Any) -> list[Any]:
    """The parameters, in the order of their indices in the optimizer."""
    parameters: list[Any] = trainer._params
    return parameters


def updaters_of(trainer: Any) -> list[Any]:
    """The holders of the optimizer's state, one for each device. `save_states` needs a file."""
    updaters: list[Any] = trainer._updaters
    return updaters


def gradient_scale_of(trainer: Any) -> Any:
    """The script's `rescale_grad`. The optimizer's own is divided by each step's batch size."""
    return trainer._scale


def has_sparse_weights(trainer: Any) -> bool:
    return bool(trainer._contains_sparse_weight)


def has_sparse_gradients(trainer: Any) -> bool:
    return bool(trainer._contains_sparse_grad)


def after_load_states(trainer: Any, callback: Callable[[], None]) -> None:
    """Have this trainer's `load_states`, which replaces its optimizer, call `callback` last."""

    def load_states(fname: str) -> None:
        type(trainer).load_states(trainer, fname)
        callback()

    MethodOverride(trainer, "load_states", load_states)


# Optimizers. Their counts of updates, which Adam's bias correction uses, are state to broadcast.

UPDATE_COUNT_ATTRIBUTES = frozenset({"_index_update_count", "_all_index_update_counts"})


def update_counts_of(optimizer: Any, device_id: int | None = None) -> dict[Any, int]:
    """The counts by index, on the current device. A `device_id` first makes that one current."""
    if device_id is not None:
        optimizer._set_current_context(device_id)
    counts: dict[Any, int] = optimizer._index_update_count
    return counts


def all_update_counts_of(optimizer: Any) -> list[dict[Any, int]]:
    """The counts by index, for each device that has been current."""
    return list(optimizer._all_index_update_counts.values())


def count_update(optimizer: Any, key: Any) -> tuple[float, float]:
    """Count an update that the servers make, and return the key's rate and weight decay for it."""
    optimizer._update_count(key)
    return optimizer._get_lr(key), optimizer._get_wd(key)
