"""What `bps run --ddp` and BYTEPS_DDP=1 do: run a script on this backend, whichever it names."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._bootstrap import tasks
from ..._config.settings import RANK_OF_PARENT
from ..._errors import NO_GROUP_ADVICE, ConfigError
from ..._job.components import Component
from ..._job.state import job
from . import BACKEND


def _has_gpu() -> bool:
    """Unlike `is_available`, this does not start CUDA, so the script can still fork."""
    return torch.cuda.device_count() > 0


def _in_place_of(backend: str | None) -> str:
    """The backend for a group that the script wants on `backend`."""
    wanted = str(backend).lower()
    if wanted == "fake":  # It stands for ranks that do not exist.
        return wanted
    # Beside GPUs, Gloo is there for checkpoints. Their thread needs an order of calls of its own.
    if {"cpu:gloo", "cuda:nccl"} <= set(wanted.split(",")) and _has_gpu():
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


def let_accelerate_use_cpus() -> None:
    """Without a GPU, Accelerate and Trainer would ignore the other ranks, and even their group."""
    if not _has_gpu():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


class _StepGuard(Component):
    """Refuses an optimizer's step, until this process has entered the job."""

    def __init__(self) -> None:
        self._hook = register_optimizer_step_pre_hook(self._check)

    def open(self) -> None:
        self._hook.remove()

    def _check(self, *_: Any) -> None:
        size = os.environ.get("WORLD_SIZE", "1")
        if size != "1" and not job.is_initialized and RANK_OF_PARENT not in os.environ:
            raise ConfigError(
                f"An optimizer is about to step, but this rank has formed no process group, so the "
                f"{size} ranks would train separate models. {NO_GROUP_ADVICE}"
            )


def prepare_for_trainers() -> None:
    """Set the variables by which trainers learn that they are one of several ranks."""
    tasks.fill_in_torchrun_variables()
    let_accelerate_use_cpus()
    job.component(_StepGuard)
