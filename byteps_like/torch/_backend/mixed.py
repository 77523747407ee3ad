"""Groups that have another backend for some devices, as in "cpu:gloo,cuda:byteps".

PyTorch drops the other backends when one of them is a whole ProcessGroup. So they get a group of
their own, and a MixedGroup passes it the calls whose tensors are on its devices.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _internals
from . import BACKEND
from .group import Group
from .work import not_compiled

# The methods that go to the backend of their arguments' device.
_ROUTED = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "all_to_all_single", "send", "recv", "recv_anysource"),
    *("allgather_into_tensor_coalesced", "alltoall_base", "reduce_scatter_tensor_coalesced"),
    *_internals.PER_DEVICE_METHODS,
)


class OtherBackends(NamedTuple):
    """The options with which `create_group` makes a MixedGroup."""

    group: Any


@_internals.with_private_names(_internals.GROUP_MEMBERS)
class MixedGroup(Group):
    """A group that passes the calls for some devices on to `others`, a group of PyTorch's own."""

    def __init__(
        self, rank: int, ranks: list[int], name: str, timeout: timedelta, others: Any
    ) -> None:
        super().__init__(rank, ranks, name, timeout)
        self._others = others
        self._other_devices = {device.type for device in _internals.device_types_of(others)}

    @property
    def device_types(self) -> list[torch.device]:
        theirs = _internals.device_types_of(self._others)
        return list(dict.fromkeys([*super().device_types, *theirs]))

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        _internals.set_group_timeout(self._others, timeout)

    def shutdown(self) -> None:
        super().shutdown()
        self._others.shutdown()

    def abort(self) -> None:
        super().abort()
        self._others.abort()


def _device_in(argument: Any) -> torch.device | None:
    """The device of the first tensor in `argument`. A barrier's options name a device too."""
    if isinstance(argument, list | tuple):
        return next(filter(None, map(_device_in, argument)), None)
    return argument if isinstance(argument, torch.device) else getattr(argument, "device", None)


def _routed(name: str) -> Callable[..., Any]:
    """The method `name` of a MixedGroup."""
    own = getattr(Group, name)

    @not_compiled
    def call(self: MixedGroup, *arguments: Any, **keywords: Any) -> Any:
        device = _device_in([*arguments, *keywords.values()]) or torch.device("cpu")
        if device.type in self._other_devices:
            return getattr(self._others, name)(*arguments, **keywords)
        return own(self, *arguments, **keywords)

    return call


for _name in _ROUTED:
    setattr(MixedGroup, _name, _routed(_name))


def new_mixed_group(request: _internals.GroupRequest) -> tuple[Any, Any] | None:
    """Make two groups in place of the one that is requested, and return ours with its store.

    Returns None, and makes nothing, if the request does not mix our backend with another.
    """
    backends = _internals.backends_by_device(request.backend).items()
    ours = {device: backend for device, backend in backends if backend == BACKEND}
    theirs = {device: backend for device, backend in backends if backend != BACKEND}
    if not ours or not theirs:
        return None
    others, store = request.make(theirs, request.options, tag=None)
    if others == dist.GroupMember.NON_GROUP_MEMBER:
        return others, store
    _internals.unregister_group(others)
    group, store = request.make(ours, OtherBackends(others), request.tag)
    _internals.record_backend(group, request.backend, store)
    return group, store
