"""Gives every rank the root's parameters, those that have no shape yet too."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from .._basics import rank
from .._names import by_name, without_serials
from .._operations import Call, Kind
from .._process_sets import ProcessSet, global_process_set
from ._ndarrays import copy, overwrite

_SERIAL = re.compile(r"(\d+)(?=_)")


def stable(names: Sequence[str]) -> list[str]:
    return without_serials(names, _SERIAL)


def broadcast_parameter(call: Call, name: str, parameter: Any) -> None:
    """A deferred one goes as soon as it has values, before their first use."""
    if not isinstance(parameter, mx.gluon.Parameter):
        overwrite(call, name, parameter)
    elif parameter._data is None:
        _when_initialised(call, name, parameter)
    else:
        first, *others = parameter.list_data()
        # With a copy, the root can go on by itself, for example to print a summary of the model.
        overwrite(call, name, copy(first, name) if rank() == call.root_rank else first)
        with mx.autograd.pause():
            for other in others:
                first.copyto(other)


def _when_initialised(call: Call, name: str, parameter: Any) -> None:
    initialise = parameter._init_impl

    def initialise_and_broadcast(*arguments: Any, **options: Any) -> None:
        initialise(*arguments, **options)
        vars(parameter).pop("_init_impl", None)
        broadcast_parameter(call, name, parameter)

    parameter._init_impl = initialise_and_broadcast


def before_first_pass(parameter: Any, action: Callable[[], None]) -> None:
    """Runs the action when the parameter is first read under autograd.record()."""
    read = parameter.data

    def act_and_read(*arguments: Any, **options: Any) -> Any:
        if mx.autograd.is_recording():
            vars(parameter).pop("data", None)
            action()
        return read(*arguments, **options)

    parameter.data = act_and_read


def broadcast_parameters(
    params: Any,
    root_rank: int = 0,
    prefix: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite a dict of NDArrays or of Gluon's parameters with the root's. It does not wait."""
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    named = by_name(params, "")
    for name, parameter in zip(stable(list(named)), named.values(), strict=True):
        broadcast_parameter(call, f"{prefix or ''}Parameter.{name}", parameter)
