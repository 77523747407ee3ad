"""What Accelerate, Hugging Face's Trainer and Ray Train need in order to run on this backend."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ..._bootstrap import tasks
from ..._errors import Error
from ..._host.gpus import listed_gpus
from ..._job.state import job

_GPU_FILES = ("nvidia[0-9]*", "kfd", "dxg")  # Of NVIDIA, of AMD, and under Windows.


def has_gpu() -> bool:
    """Asking PyTorch may start CUDA, after which the script could not fork or choose its device."""
    is_hidden = listed_gpus(os.environ) == []
    is_present = any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES)
    return torch.backends.cuda.is_built() and is_present and not is_hidden


def let_accelerate_use_cpus() -> None:
    """Without a GPU, Accelerate and Trainer would ignore the other ranks, and even their group."""
    if not has_gpu():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def leave_if_in_ray_train() -> None:
    """Ray Train destroys a worker's group and then kills it, which would look like a crash."""
    if "ray.train.torch" in sys.modules and "RAY_RAYLET_PID" in os.environ:
        with suppress(Error):  # If the job has failed, the script's calls have raised that.
            job.shutdown()


def set_variables() -> None:
    """Set the variables by which trainers learn that they are one of several ranks."""
    tasks.fill_in_torchrun_variables()
    if "LOCAL_RANK" in os.environ:  # Any other process may pass its variables on to other hosts.
        let_accelerate_use_cpus()
