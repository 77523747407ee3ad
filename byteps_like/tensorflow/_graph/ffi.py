"""Registers a Python function as a custom call of XLA for CPUs, through XLA's C interface.

The structures are those of xla/ffi/api/c_api.h, which TensorFlow ships. Each has only the fields up
to the last one that is used here.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import tensorflow as tf

from ..._errors import FrameworkError
from .. import _internals
from .c_api import status_for

# The layouts differ between versions, so any other one is refused.
_KNOWN_VERSION = (0, 4)
_METADATA_EXTENSION = 1

# Takes the call's only attribute, which is a text, and the addresses of its inputs and outputs.
Handler = Callable[[str, list[int], list[int]], None]
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_handlers: list[Any] = []  # Kept alive, since XLA may call them until the process ends.


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(**fields: Any) -> Any:
    return _structure(struct_size=c_size_t, extension=c_void_p, **fields)


_Version = _extensible(major=c_int, minor=c_int)
_Text = _structure(start=c_char_p, length=c_size_t)
_Bytes = _structure(start=c_void_p, length=c_size_t)
_Buffer = _extensible(dtype=c_int, data=c_void_p)
_Buffers = _extensible(count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _extensible(
    count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Bytes))
)
_CallFrame = _extensible(
    api=c_void_p,
    context=c_void_p,
    stage=c_int,
    inputs=_Buffers,
    outputs=_Buffers,
    attributes=_Attributes,
)
_Metadata = _structure(struct_size=c_size_t, version=_Version, traits=c_uint32)
_Extension = _structure(
    struct_size=c_size_t, kind=c_int, next=c_void_p, metadata=POINTER(_Metadata)
)
_NewError = _extensible(message=c_char_p, code=c_int)
_Bundle = _structure(
    instantiate=c_void_p, prepare=c_void_p, initialize=c_void_p, execute=_Function, record=c_void_p
)
_Registration = _extensible(name=_Text, platform=_Text, bundle=_Bundle, traits=c_uint32)
_Api = _extensible(
    version=_Version,
    internal=c_void_p,
    new_error=_Function,
    error_details=c_void_p,
    destroy_error=c_void_p,
    register=_Function,
)


@functools.cache
def _api() -> Any:
    """XLA's table of functions, or None if this TensorFlow has none of the known version."""
    try:
        library = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2"))
        get_api = ctypes.CFUNCTYPE(POINTER(_Api))((_internals.XLA_API_SYMBOL, library))
    except (OSError, AttributeError):
        return None
    api = get_api().contents
    return api if (api.version.major, api.version.minor) == _KNOWN_VERSION else None


def is_available() -> bool:
    return _api() is not None


def _addresses(buffers: Any) -> list[int]:
    return [buffer.contents.data or 0 for buffer in buffers.items[: buffers.count]]


def _as_error(error: BaseException) -> Any:
    code, text = status_for(error)  # XLA has the same codes as TensorFlow.
    return _api().new_error(ctypes.byref(_NewError(ctypes.sizeof(_NewError), None, text, code)))


def register(name: str, handler: Handler) -> None:
    """Have XLA call `handler` for each custom call of this name. Its exception fails the run."""

    def execute(address: int) -> Any:
        frame = _CallFrame.from_address(address)
        extension = _Extension.from_address(frame.extension) if frame.extension else None
        if extension is not None and extension.kind == _METADATA_EXTENSION:  # XLA only asks.
            metadata = extension.metadata.contents
            (metadata.version.major, metadata.version.minor), metadata.traits = _KNOWN_VERSION, 0
            return None
        try:
            attribute = frame.attributes.items[0].contents
            text = ctypes.string_at(attribute.start, attribute.length).decode()
            handler(text, _addresses(frame.inputs), _addresses(frame.outputs))
        except BaseException as error:  # ctypes would print it, and XLA would go on.
            return _as_error(error)
        return None

    _handlers.append(function := _Function(execute))
    size = _Registration.traits.offset + _Registration.traits.size
    texts = (_Text(text, len(text)) for text in (name.encode(), b"Host"))
    registration = _Registration(size, None, *texts, _Bundle(execute=function), 0)
    if _api().register(ctypes.byref(registration)):
        raise FrameworkError(f"XLA has refused the custom call {name}. Set jit_compile=False.")
