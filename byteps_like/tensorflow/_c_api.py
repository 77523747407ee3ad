"""TensorFlow's C interface for ops and kernels. It is stable, so nothing is built for a version."""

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

from .._arrays import array_at
from .._errors import Error, FrameworkError, MismatchError, UsageError

_PATH = os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
_COMPUTE = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
_callbacks: list[Any] = []  # TensorFlow may call them for as long as it lives.
_lends_callbacks: bool | None = None
_VERSION = tuple(map(int, tf.__version__.split(".")[:2]))


def _function(name: str, result: Any, *arguments: Any, is_brief: bool = True) -> Any:
    """A brief call keeps the GIL, since getting it back can take a whole switch interval."""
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
_done = _function("RunAsyncOpKernelDoneCallback", None, _P, is_brief=False)


@contextmanager
def _checked() -> Iterator[int]:
    status = _new_status()
    try:
        yield status
        if _code(status):
            raise Error(_message(status).decode(errors="replace"))
    finally:
        _delete_status(status)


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
        """Good for as long as this object lives."""
        dtype = tf.as_dtype(_type(self.handle)).as_numpy_dtype
        return array_at(_data(self.handle), self.shape, dtype)


class _Borrowed(ctypes.Structure):
    """The callback that ends a run, before TensorFlow 2.22. That passes a std::function on its
    stack, and has no call to keep one, so this moves it out as libstdc++ would."""

    _fields_ = (("state", c_void_p * 2), ("manager", c_void_p), ("invoker", c_void_p))
    _MANAGER = ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p, c_void_p, c_int)
    _DESTROY = 3

    @classmethod
    def take(cls, address: int) -> _Borrowed:
        original = cls.from_address(address)
        moved = cls.from_buffer_copy(original)
        original.manager = original.invoker = None
        return moved

    def run(self) -> None:
        _done(ctypes.byref(self))
        self._MANAGER(self.manager)(ctypes.byref(self), ctypes.byref(self), self._DESTROY)


if _VERSION < (2, 22) and not hasattr(ctypes.CDLL(_PATH), "_ZSt25__throw_bad_function_callv"):
    raise FrameworkError("This plugin needs a TensorFlow that was built with libstdc++, or 2.22.")


def _is_on_this_stack(address: int) -> bool:
    libc, attributes = ctypes.PyDLL(None), (c_void_p * 16)()
    bottom, size = c_size_t(), c_size_t()
    if libc.pthread_getattr_np(c_void_p(threading.get_ident()), attributes):
        return _VERSION < (2, 22)
    libc.pthread_attr_getstack(attributes, ctypes.byref(bottom), ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return 0 <= address - bottom.value < size.value


def _keep(done: int) -> Callable[[], None]:
    """Its place tells whose it is, also in a nightly build. TensorFlow frees one on the heap."""
    global _lends_callbacks
    if _lends_callbacks is None:
        _lends_callbacks = _is_on_this_stack(done)
    return _Borrowed.take(done).run if _lends_callbacks else functools.partial(_done, done)


class Run:
    """One run of a kernel. It lasts until `end`, which may come from any thread."""

    def __init__(self, context: int, done: int) -> None:
        self._context, self._done = context, _keep(done)

    def input(self, index: int) -> Tensor:
        handle = c_void_p()
        with _checked() as status:
            _get_input(self._context, index, ctypes.byref(handle), status)
        return Tensor(handle.value or 0)

    def read(self, index: int) -> NDArray[Any]:
        tensor = self.input(index)
        return tensor.view().copy()

    def write(self, index: int, values: Any) -> None:
        dtype = _output_type(self._context, index)
        array = np.asarray(values, tf.as_dtype(dtype).as_numpy_dtype)
        shape = _lengths(array.shape)
        with _checked() as status:
            handle = _allocate(self._context, index, dtype, shape, len(shape), array.nbytes, status)
        tensor = Tensor(handle)
        tensor.view()[...] = array

    def room_like(self, source: int, index: int) -> Tensor:
        """An output of that input's shape. It is the same memory, if no other op needs that."""
        shape, candidate = _lengths(self.input(source).shape), ctypes.byref(c_int(source))
        with _checked() as status:
            handle = _forward(
                self._context, candidate, 1, index, shape, len(shape), ctypes.byref(c_int()), status
            )
        return Tensor(handle)

    def put(self, index: int, tensor: Tensor) -> None:
        with _checked() as status:
            _set_output(self._context, index, tensor.handle, status)

    def end(self, work: Callable[[], None] = lambda: None) -> None:
        """Do the last of the work. What that raises becomes the graph's error."""
        try:
            work()
        except Exception as error:
            self.fail(error)
        else:
            self._done()

    def fail(self, error: BaseException) -> None:
        # Not ABORTED or UNAVAILABLE, after which a MonitoredSession would start again.
        is_misuse = isinstance(error, UsageError | MismatchError)
        code = tf.errors.INVALID_ARGUMENT if is_misuse else tf.errors.UNKNOWN
        text = f"{type(error).__name__}: {error}".replace("\0", "\\0")
        status = _new_status()
        _set_status(status, code, text.encode(errors="replace"))
        _fail(self._context, status)
        _delete_status(status)
        self._done()


def register(
    name: str, inputs: Sequence[str], outputs: Sequence[str], kernel: Callable[[Run], None]
) -> None:
    """A stateful op with the type attribute T, on the CPU. The kernel ends its run, or raises."""

    def compute(_: int, context: int, done: int) -> None:
        run = Run(context, done)
        try:
            kernel(run)
        except Exception as error:
            run.fail(error)

    op = _function("NewOpDefinitionBuilder", _P, c_char_p)(name.encode())
    for part, specifications in (("Attr", ["T: type"]), ("Input", inputs), ("Output", outputs)):
        for text in specifications:
            _function(f"OpDefinitionBuilderAdd{part}", None, _P, c_char_p)(op, text.encode())
    _function("OpDefinitionBuilderSetIsStateful", None, _P, ctypes.c_bool)(op, True)
    unknown_shapes = _function("ShapeInferenceContextSetUnknownShape", None, _P, _P)
    _function("OpDefinitionBuilderSetShapeInferenceFunction", None, _P, _P)(op, unknown_shapes)
    with _checked() as status:
        _function("RegisterOpDefinition", None, _P, _P)(op, status)
    _callbacks.append(_COMPUTE(compute))
    new_kernel = _function("NewAsyncKernelBuilder", _P, c_char_p, c_char_p, _P, _COMPUTE, _P)
    builder = new_kernel(name.encode(), b"CPU", None, _callbacks[-1], None)
    with _checked() as status:
        _function("RegisterKernelBuilder", None, c_char_p, _P, _P)(name.encode(), builder, status)
    tf.no_gradient(name)
