"""Builds the contents of Horovod's module for one framework out of this package's plugin."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._job.process_sets import global_process_set
from . import _horovod_common

# Returns the tensor unchanged, but multiplies its gradient by the factor.
Scale = Callable[[Any, float], Any]

# For these collectives, Horovod's gradient = the true gradient x size ** power.
_POWERS = {
    "allgather": -1,
    "grouped_allgather": -1,
    "broadcast": -1,
    "reducescatter": 1,
    "grouped_reducescatter": 1,
}


def _scaling_gradients(function: Callable[..., Any], power: int, scale: Scale) -> Any:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        given = signature.bind(*arguments, **options).arguments
        factor = given.get("process_set", global_process_set).size() ** power
        if isinstance(result, list):
            return [scale(tensor, factor) for tensor in result]
        return scale(result, factor)

    return wrapper


def names_for(plugin: ModuleType, scale: Scale | None = None, **own: Any) -> dict[str, Any]:
    """Return Horovod's names with their objects. `own` replaces or adds to the plugin's."""
    modules = plugin, _horovod_common
    names = {name: getattr(module, name) for module in modules for name in module.__all__} | own
    if scale is not None:
        names |= {name: _scaling_gradients(names[name], n, scale) for name, n in _POWERS.items()}
    return names
