"""What `bps run --ddp` and BYTEPS_DDP=1 do: run a script on this backend, whichever it names."""

from __future__ import annotations

import atexit
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._bootstrap import tasks
from ..._config.settings import RANK_OF_PARENT, setting
from ..._errors import NO_GROUP_ADVICE, ConfigError, Error
from ..._host.gpus import listed_gpus
from ..._job.components import Component
from ..._job.state import job
from ..._log import logger
from ..._native import core
from ..._ops import operations
from . import BACKEND

# From a rank to its child processes, which are no ranks. Its value tells restarts apart.
_RANK_OF_PROCESS = "_BYTEPS_DDP_RANK"
_GPU_FILES = ("nvidia[0-9]*", "kfd", "dxg")  # Of NVIDIA, of AMD, and under Windows.


def _has_gpu() -> bool:
    """Asking PyTorch may start CUDA, after which the script could not fork or choose its device."""
    is_hidden = listed_gpus(os.environ) == []
    is_present = any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES)
    return torch.backends.cuda.is_built() and is_present and not is_hidden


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


def leave_if_in_ray_train() -> None:
    """Ray Train destroys a worker's group and then kills it, which would look like a crash."""
    if "ray.train.torch" in sys.modules and "RAY_RAYLET_PID" in os.environ:
        with suppress(Error):  # If the job has failed, the script's calls have raised that.
            job.shutdown()


def _world_size() -> str | None:
    """The launcher's number of ranks, if this process is one of several."""
    size = os.environ.get("WORLD_SIZE", "1")
    is_child = multiprocessing.parent_process() is not None or RANK_OF_PARENT in os.environ
    return None if size == "1" or (is_child and not job.can_exchange) else size


class Guard(Component):
    """Keeps the ranks from training separate models in silence, once it has been armed.

    Attributes:
        idle_calls: How many of this process's calls have only formed a group, or were barriers.
    """

    def __init__(self) -> None:
        self.idle_calls = 0
        self._has_entered = self._has_stepped = False

    def open(self) -> None:
        self._has_entered = True

    def arm(self) -> None:
        register_optimizer_step_pre_hook(self._check_first_step)
        identity = " ".join(os.environ.get(name, "") for name in ("RANK", "MASTER_PORT"))
        is_first = os.environ.get(_RANK_OF_PROCESS) != identity
        os.environ[_RANK_OF_PROCESS] = identity
        if is_first and not setting("launcher_pipe"):  # Our own launchers see to it themselves.
            atexit.register(self._check_exit)

    def _check_first_step(self, *_: Any) -> None:
        if self._has_stepped or (size := _world_size()) is None:
            return
        if operations.started() <= self.idle_calls:
            raise ConfigError(
                f"An optimizer is about to step, but this rank has exchanged no tensor yet, so the "
                f"{size} ranks would train separate models. {NO_GROUP_ADVICE}"
            )
        self._has_stepped = True

    def _check_exit(self) -> None:
        is_launcher = "torch.distributed.launcher" in sys.modules  # Such as a torchrun under srun.
        size = _world_size()
        if size and not (self._has_entered or is_launcher or job.script.uncaught):
            logger.error(
                f"This rank has ended without forming a process group, so each of the {size} ranks "
                f"has run alone. {NO_GROUP_ADVICE}"
            )
            core.turn_success_into_failure()


def prepare_for_trainers() -> None:
    """Set the variables by which trainers learn that they are one of several ranks."""
    tasks.fill_in_torchrun_variables()
    if "LOCAL_RANK" in os.environ:  # Any other process may pass its variables on to other hosts.
        let_accelerate_use_cpus()
    job.component(Guard).arm()
