"""Gives every rank the root's parameters, those that have no shape yet too."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from .._basics import rank
from .._names import by_name, without_serials
from .._objects import broadcast_object
from .._operations import Call, Kind
from .._process_sets import ProcessSet, global_process_set
from ._ndarrays import copy, overwrite

_SERIAL = re.compile(r"(\d+)(?=_)")
_BY_INDEX = {"param_dict", "idx2name", "lr_mult", "wd_mult", "_index_update_count"}
_BY_INDEX |= {"_all_index_update_counts"}


def stable(names: Sequence[str]) -> list[str]:
    return without_serials(names, _SERIAL)


def names_by_index(optimizer: Any) -> dict[Any, str]:
    """Gluon numbers parameters by their sorted names, which may give each rank another order."""
    known = {index: one.name for index, one in optimizer.param_dict.items()} or optimizer.idx2name
    return dict(zip(known, stable(list(known.values())), strict=True))


def broadcast_states(updaters: Sequence[Any], name: str, call: Call) -> None:
    """If the root has any. The other ranks keep their optimizer objects."""
    optimizer, own = updaters[0].optimizer, None
    names = names_by_index(optimizer)
    if rank() == call.root_rank and updaters[0].states:
        settings = {key: value for key, value in vars(optimizer).items() if key not in _BY_INDEX}
        by_index = updaters[0].states, optimizer._index_update_count
        own = settings, *({names[i]: value for i, value in one.items()} for one in by_index)
    roots = broadcast_object(own, call.root_rank, name, call.process_set)
    if roots is None or own is not None:
        return
    indices = {stable_name: index for index, stable_name in names.items()}
    states, counts = ({indices[key]: value for key, value in one.items()} for one in roots[1:])
    vars(optimizer).update(roots[0])
    for updater in updaters:
        updater.set_states(pickle.dumps(states))
    for context in next(iter(optimizer.param_dict.values())).list_ctx():
        optimizer._set_current_context(context.device_id)
        optimizer._index_update_count.update(counts)


def broadcast_parameter(call: Call, name: str, parameter: Any) -> None:
    """A deferred one goes as soon as it has values, before their first use."""
    if not isinstance(parameter, mx.gluon.Parameter):
        overwrite(call, name, parameter)
    elif parameter._data is None:
        _AfterInitialising(parameter, lambda: broadcast_parameter(call, name, parameter))
    else:
        first, *others = parameter.list_data()
        # With a copy, the root can go on by itself, for example to print a summary of the model.
        overwrite(call, name, copy(first, name) if rank() == call.root_rank else first)
        with mx.autograd.pause():
            for other in others:
                first.copyto(other)


class _Hook:
    """Stands in for a method of one parameter. A copy or a pickle of that has the plain method."""

    def __init__(self, parameter: Any, method: str) -> None:
        self._parameter, self._method = parameter, method
        self._replaced = getattr(parameter, method)
        setattr(parameter, method, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._parameter, self._method)

    def remove(self) -> None:
        vars(self._parameter).pop(self._method, None)


class _AfterInitialising(_Hook):
    def __init__(self, parameter: Any, action: Callable[[], None]) -> None:
        super().__init__(parameter, "_init_impl")
        self._action = action

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._replaced(*arguments, **options)
        self.remove()
        self._action()


class BeforeFirstPass(_Hook):
    """Runs the action when the parameter is first read under autograd.record()."""

    def __init__(self, parameter: Any, action: Callable[[], None]) -> None:
        super().__init__(parameter, "data")
        self._action = action

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if mx.autograd.is_recording():
            self.remove()
            self._action()
        return self._replaced(*arguments, **options)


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
