"""Defines ops with kernels in Python, through TensorFlow's C interface.

That interface is stable, so nothing is compiled for a particular TensorFlow.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from packaging.version import Version

from ..._errors import Error, FrameworkError, MismatchError, UsageError
from ..._ops.arrays import array_at

# An asynchronous kernel returns at once, and later runs a callback to say that it is done. Before
# 2.22 that callback is destroyed when the kernel returns, so kernels must block instead. A
# pre-release of 2.22 counts as older, since blocking is safe in every version.
HAS_ASYNC_KERNELS = Version(tf.__version__) >= Version("2.22")

_PATH = os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
_callbacks: list[Any] = []  # Kept alive, since TensorFlow may call them until the process ends.


def _function(name: str, result: Any, *arguments: Any, is_brief: bool = True) -> Any:
    """Look up `TF_<name>`. A brief call keeps the GIL, since regaining it can take 5 ms."""
    prototype = (ctypes.PYFUNCTYPE if is_brief else ctypes.CFUNCTYPE)(result, *arguments)
    try:
        return prototype((f"TF_{name}", ctypes.CDLL(_PATH)))
    except (OSError, AttributeError) as error:
        raise FrameworkError(
            f"This plugin needs TensorFlow 2.15 or later, and this is {tf.__version__}: {error}"
        ) from None


_P = c_void_p
_new_status = _function("NewStatus", _P)
_delete_status = _function("DeleteStatus", None, _P)
_set_status = _function("SetStatus", None, _P, c_int, c_char_p)
_code = _function("GetCode", c_int, _P)
_message = _function("Message", c_char_p, _P)
_type = _function("TensorType", c_int, _P)
_rank = _function("NumDims", c_int, _P)
_length = _function("Dim", c_int64, _P, c_int)
_data = _function("TensorData", _P, _P)
_delete_tensor = _function("DeleteTensor", None, _P)
_get_input = _function("GetInput", None, _P, c_int, _P, _P)
_set_output = _function("SetOutput", None, _P, c_int, _P, _P)
_output_type = _function("ExpectedOutputDataType", c_int, _P, c_int)
_allocate = _function("AllocateOutput", _P, _P, c_int, c_int, _P, c_int, c_size_t, _P)
_forward = _function("ForwardInputOrAllocateOutput", _P, _P, _P, c_int, c_int, _P, c_int, _P, _P)
_fail = _function("OpKernelContext_Failure", None, _P, _P)
if HAS_ASYNC_KERNELS:
    _run_done_callback = _function("RunAsyncOpKernelDoneCallback", None, _P, is_brief=False)


@contextmanager
def _checked() -> Iterator[int]:
    """Yield a status for a call of the C interface, and raise Error if the call has failed."""
    status = _new_status()
    try:
        yield status
        if _code(status):
            raise Error(_message(status).decode(errors="replace"))
    finally:
        _delete_status(status)


def status_for(error: BaseException) -> tuple[int, bytes]:
    """Return TensorFlow's code for an error, and a message with its class name and its text."""
    # Never ABORTED or UNAVAILABLE, after which a MonitoredSession would start again.
    is_misuse = isinstance(error, UsageError | MismatchError)
    code = tf.errors.INVALID_ARGUMENT if is_misuse else tf.errors.UNKNOWN
    return code, f"{type(error).__name__}: {error}".replace("\0", "\\0").encode(errors="replace")


def _lengths(shape: Sequence[int]) -> Any:
    return (c_int64 * len(shape))(*shape)


class Tensor:
    """A reference to a tensor's memory, which may outlive the kernel's run."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __del__(self, delete: Any = _delete_tensor) -> None:
        delete(self.handle)

    @property
    def shape(self) -> list[int]:
        return [_length(self.handle, axis) for axis in range(_rank(self.handle))]

    def view(self) -> NDArray[Any]:
        """Return an array over the tensor's memory, valid for as long as this object lives."""
        dtype = tf.as_dtype(_type(self.handle)).as_numpy_dtype
        return array_at(_data(self.handle), self.shape, dtype)


class KernelRun:
    """One run of a kernel. It lasts until `end` or `fail`, which any thread may call."""

    def __init__(self, context: int, done: Callable[[], None]) -> None:
        self._context, self._done = context, done

    def input(self, index: int) -> Tensor:
        handle = c_void_p()
        with _checked() as status:
            _get_input(self._context, index, ctypes.byref(handle), status)
        return Tensor(handle.value or 0)

    def read(self, index: int) -> NDArray[Any]:
        """Return a copy of an input."""
        tensor = self.input(index)
        return tensor.view().copy()

    def write(self, index: int, values: Any) -> None:
        """Allocate an output, and copy `values` into it."""
        dtype = _output_type(self._context, index)
        array = np.asarray(values, tf.as_dtype(dtype).as_numpy_dtype)
        shape = _lengths(array.shape)
        with _checked() as status:
            handle = _allocate(self._context, index, dtype, shape, len(shape), array.nbytes, status)
        tensor = Tensor(handle)
        tensor.view()[...] = array

    def output_like(self, source: int, index: int) -> Tensor:
        """Make an output like input `source`. It reuses that memory if no other op needs it."""
        shape, candidate = _lengths(self.input(source).shape), ctypes.byref(c_int(source))
        with _checked() as status:
            handle = _forward(
                self._context, candidate, 1, index, shape, len(shape), ctypes.byref(c_int()), status
            )
        return Tensor(handle)

    def set_output(self, index: int, tensor: Tensor) -> None:
        with _checked() as status:
            _set_output(self._context, index, tensor.handle, status)

    def end(self, work: Callable[[], None] = lambda: None) -> None:
        """Call `work`, and end the run. An exception from `work` becomes the graph's error."""
        try:
            work()
        except Exception as error:
            self.fail(error)
        else:
            self._done()

    def fail(self, error: BaseException) -> None:
        """End the run with this error, in the form of `status_for`."""
        status = _new_status()
        _set_status(status, *status_for(error))
        _fail(self._context, status)
        _delete_status(status)
        self._done()


Kernel = Callable[[KernelRun], None]


def _kernel_builder(name: str, kernel: Kernel) -> Any:
    def begin(run: KernelRun) -> None:
        try:
            kernel(run)
        except Exception as error:
            run.fail(error)

    def compute_asynchronously(_: int, context: int, done: int) -> None:
        begin(KernelRun(context, functools.partial(_run_done_callback, done)))

    def compute_and_block(_: int, context: int) -> None:
        ended = threading.Event()
        begin(KernelRun(context, ended.set))
        ended.wait()

    if HAS_ASYNC_KERNELS:
        constructor = "NewAsyncKernelBuilder"
        compute = ctypes.CFUNCTYPE(None, _P, _P, _P)(compute_asynchronously)
    else:
        constructor = "NewKernelBuilder"
        compute = ctypes.CFUNCTYPE(None, _P, _P)(compute_and_block)
    _callbacks.append(compute)
    new_builder = _function(constructor, _P, c_char_p, c_char_p, _P, type(compute), _P)
    return new_builder(name.encode(), b"CPU", None, compute, None)


def register(name: str, inputs: Sequence[str], outputs: Sequence[str], kernel: Kernel) -> None:
    """Define a stateful CPU op with the type attribute T and no gradient.

    `kernel` must raise, or see to it that its run is ended. Without `HAS_ASYNC_KERNELS`, the
    calling thread of TensorFlow is blocked until then.
    """

    op = _function("NewOpDefinitionBuilder", _P, c_char_p)(name.encode())
    for part, specifications in (("Attr", ["T: type"]), ("Input", inputs), ("Output", outputs)):
        for text in specifications:
            _function(f"OpDefinitionBuilderAdd{part}", None, _P, c_char_p)(op, text.encode())
    _function("OpDefinitionBuilderSetIsStateful", None, _P, ctypes.c_bool)(op, True)
    unknown_shapes = _function("ShapeInferenceContextSetUnknownShape", None, _P, _P)
    _function("OpDefinitionBuilderSetShapeInferenceFunction", None, _P, _P)(op, unknown_shapes)
    with _checked() as status:
        _function("RegisterOpDefinition", None, _P, _P)(op, status)
    builder = _kernel_builder(name, kernel)
    with _checked() as status:
        _function("RegisterKernelBuilder", None, c_char_p, _P, _P)(name.encode(), builder, status)
    tf.no_gradient(name)
