"""Registers the backend, and wraps the functions of torch.distributed that would exclude it.

The wrappers are hacks. Each leaves the groups of other backends to PyTorch's own function.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..._config.settings import setting
from ..._job.state import job
from .. import _internals
from . import BACKEND, rendezvous, replacement, trainers
from .guard import Guard


def install() -> None:
    """Called once, when the plugin is imported."""
    _release_reserved_name()
    dist.Backend.register_backend(
        BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"]
    )
    _wrap_in_place(dist.monitored_barrier, _monitored_barrier)
    owner, name = _internals.GROUP_FACTORY
    if hasattr(owner, name):  # Should a later PyTorch drop it, all but mixed groups still work.
        _wrap_in_place(getattr(owner, name), _new_group)
    if not hasattr(dist, "set_timeout"):  # From 2.14 on, that function calls the group's own.
        _wrap_in_place(getattr(*_internals.TIMEOUT_SETTER), _set_timeout)
    if setting("replaces_backends"):
        _wrap_in_place(dist.init_process_group, replacement.init_process_group)
        _wrap_in_place(dist.new_group, replacement.new_group)
        trainers.set_variables()
        job.component(Guard).arm()
    rendezvous.install()


def _release_reserved_name() -> None:
    """Undo what the entry point has done, since an older PyTorch refuses a name that it knows."""
    if hasattr(dist.Backend, BACKEND.upper()):
        delattr(dist.Backend, BACKEND.upper())
    if BACKEND in dist.Backend.backend_list:
        dist.Backend.backend_list.remove(BACKEND)


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """Make `function` call `wrapper`, with a copy of its old self before the arguments.

    It stays the same object, because the script may have imported it by name long before it asks
    for this backend. So only its code is exchanged.
    """
    function = inspect.unwrap(function)  # Code that has a closure cannot be exchanged.
    stock = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    stock.__kwdefaults__, stock.__annotations__ = function.__kwdefaults__, function.__annotations__

    def redirect(*arguments: Any, byteps_wrapper: Any, **keywords: Any) -> Any:
        return byteps_wrapper(*arguments, **keywords)

    function.__code__, function.__defaults__ = redirect.__code__, None
    function.__kwdefaults__ = {"byteps_wrapper": functools.partial(wrapper, stock)}
    function.__wrapped__ = stock  # So that `inspect.signature` shows what it did before.


def _create_group(options: Any, backend_options: Any = None) -> Any:
    from .creation import create_group

    return create_group(options, backend_options)


def _new_group(stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's own function would drop the other backends of a mixed group."""
    call = inspect.signature(stock).bind(*arguments, **keywords)
    if f":{BACKEND}" not in str(call.arguments.get("backend")):
        return stock(*arguments, **keywords)
    from .mixed import new_mixed_group

    request = _internals.GroupRequest(stock, arguments, keywords)
    return new_mixed_group(request) or stock(*arguments, **keywords)


def _monitored_barrier(
    stock: Callable[..., Any],
    /,
    group: Any = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> Any:
    """PyTorch's own function takes only Gloo's groups."""
    if (ours := _group_if_ours(group)) is None:
        return stock(group, timeout, wait_all_ranks)
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    if timeout is not None:
        _internals.check_timeout(timeout)
    return ours.monitored_barrier(timeout, wait_all_ranks)


def _set_timeout(stock: Callable[..., Any], /, timeout: timedelta, group: Any = None) -> Any:
    """PyTorch's own function knows only Gloo's and NCCL's groups."""
    ours = _group_if_ours(group)
    return stock(timeout, group) if ours is None else ours.set_timeout(timeout)


def _group_if_ours(group: Any) -> Any:
    """The group, or for None the default group, if it has this backend. Otherwise None."""
    group = dist.group.WORLD if group is None else group
    return group if isinstance(group, dist.ProcessGroup) and group.name() == BACKEND else None
