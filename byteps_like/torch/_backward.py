"""What the gradients' exchange needs to know of autograd's insides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_internals: Any = torch._C
_engine: Any = torch.autograd.Variable._execution_engine


def current_pass() -> int:
    """A number for the backward pass that this thread is in."""
    return int(_internals._current_graph_task_id())


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Call it just before the user's backward() returns, unless that fails."""

    def at_end() -> None:
        # A reentrant checkpoint runs a pass of its own, inside a node of the user's.
        outer = _internals._current_autograd_node()
        if outer is None:
            return callback()

        def after_outer(*_: Any) -> None:
            hook.remove()
            _engine.queue_callback(at_end)

        hook = outer.register_hook(after_outer)
        return None

    _engine.queue_callback(at_end)


def _holders(tensor: torch.Tensor) -> tuple[int, int]:
    base: Any = tensor._base
    of_memory = _internals._storage_Use_Count(tensor.untyped_storage()._cdata)
    return of_memory, 0 if base is None else base._use_count()


@functools.cache
def _fewest_holders(is_view: bool) -> tuple[int, int]:
    with torch.inference_mode(False), torch.no_grad():
        return _holders(
            torch.ones(1, 1, device="cpu").t() if is_view else torch.ones(1, device="cpu")
        )


def shares_memory(gradient: torch.Tensor) -> bool:
    """Whether other tensors may use its memory.

    Autograd makes a parameter's `grad` out of a view of one that other branches have yet to read.
    """
    try:
        return _holders(gradient) != _fewest_holders(gradient._base is not None)
    except (AttributeError, RuntimeError):
        return True
