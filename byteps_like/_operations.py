"""Operations in flight and their handles, for tensors of any framework."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from . import _basics
from ._errors import Error, UsageAssertionError, UsageError
from ._roles import core

Kind = core.Kind


class Exchange(NamedTuple):
    """A tensor as the core takes it."""

    input: object
    output: object | None  # None means in place.
    result: Callable[[], Any]  # Called once, after the operation has succeeded.
    type_code: int = 0


_in_flight: dict[int, tuple[core.Pending, Callable[[], Any]]] = {}
_handles = itertools.count(1)
_unnamed = itertools.count()


def _whole_number(value: Any, meaning: str, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{meaning} must be a whole number, not {value!r}.") from None
    if number.bit_length() >= bits:
        raise UsageError(f"{meaning} is out of range: {number}.")
    return number


def declare(name: str) -> None:
    """Check a tensor's name. Ranks match tensors by name alone, so none needs declaring."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"A tensor's name must be a string that is not empty, not {name!r}.")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise UsageError(f"The name {name!r} is not valid Unicode.") from None


def name_or_next(name: str | None) -> str:
    """Operations without a name are matched by their order."""
    return f"unnamed.{next(_unnamed)}" if name is None else name


def require_name(name: str | None) -> str:
    if name is None:
        raise UsageAssertionError("push_pull needs name=..., by which the ranks match the tensor.")
    return name


def reduction(average: bool) -> Kind:
    return Kind.AVERAGE if average else Kind.SUM


def submit(kind: Kind, name: str, tensor: Exchange, priority: int = 0, root_rank: int = 0) -> int:
    declare(name)
    pending = _basics.node().submit(
        kind,
        name,
        tensor.input,
        tensor.output,
        tensor.type_code,
        _whole_number(priority, "priority", 64),
        _whole_number(root_rank, "root_rank", 32),
    )
    handle = next(_handles)
    _in_flight[handle] = pending, tensor.result
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return, or raise, without waiting."""
    _basics.refuse_in_child()
    entry = _in_flight.get(handle)
    return entry is None or entry[0].poll()


def synchronize(handle: int) -> Any:
    """Wait for an operation and return its output, or None if the handle is unknown or used."""
    _basics.refuse_in_child()
    entry = _in_flight.get(handle)
    if entry is None:
        return None
    pending, result = entry
    try:
        pending.wait()
    except Error:
        _in_flight.pop(handle, None)
        raise
    # After any other exception, such as Ctrl-C, the handle is still good.
    return result() if _in_flight.pop(handle, None) else None


def synchronize_all(handles: Iterable[int]) -> None:
    """Wait for all, even if some fail, so that no tensor is still in use. Raise the first error."""
    errors = []
    for handle in handles:
        try:
            synchronize(handle)
        except Error as error:
            errors.append(error)
    if errors:
        raise errors[0]


def broadcast_named(
    params: Mapping[Any, Any] | Iterable[Any],
    root_rank: int,
    prefix: str,
    in_place: Callable[[Any, str], Exchange],
) -> None:
    """Broadcast a dict, or a sequence of tensors or of (name, tensor), all at once."""
    if isinstance(params, Mapping):
        named = list(params.items())
    elif isinstance(params, Iterable) and not hasattr(params, "shape"):
        named = [
            item if isinstance(item, tuple) and len(item) == 2 else (index, item)
            for index, item in enumerate(params)
        ]
    else:
        raise UsageError(f"params must be a dict or a list, not {type(params).__name__}.")
    tensors: dict[str, Exchange] = {}
    for key, tensor in named:
        name = f"{prefix}{key}"
        if name in tensors:
            raise UsageError(f"params has two tensors named {key!r}.")
        tensors[name] = in_place(tensor, name)
    handles = []
    try:
        for name, exchange in tensors.items():
            handles.append(submit(Kind.BROADCAST, name, exchange, root_rank=root_rank))
    finally:
        synchronize_all(handles)
