"""What `bps run --ddp` and BYTEPS_DDP=1 do: run a script on this backend, whichever it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from . import BACKEND
from .trainers import has_gpu


def _in_place_of(backend: str | None) -> str:
    """The backend for a group that the script wants on `backend`."""
    wanted = str(backend).lower()
    if wanted == "fake":  # It stands for ranks that do not exist.
        return wanted
    # Beside GPUs, Gloo is there for checkpoints. Their thread needs an order of calls of its own.
    if {"cpu:gloo", "cuda:nccl"} <= set(wanted.split(",")) and has_gpu():
        return f"cpu:gloo,cuda:{BACKEND}"
    return BACKEND


def init_process_group(stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's function of this name, on this backend."""
    call = inspect.signature(stock).bind(*arguments, **keywords)
    call.arguments["backend"] = _in_place_of(call.arguments.get("backend"))
    return stock(*call.args, **call.kwargs)


def new_group(stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's function of this name, with this backend in NCCL's place. Gloo's groups stay."""
    call = inspect.signature(stock).bind(*arguments, **keywords)
    if "nccl" in str(backend := call.arguments.get("backend")).lower():
        call.arguments["backend"] = _in_place_of(backend)
    return stock(*call.args, **call.kwargs)
