"""Leaves each rank one NVIDIA GPU of its host, unless the script chooses.

By default JAX opens every GPU, computes on the first, and takes most of that one's memory.
"""

from __future__ import annotations

import os
from pathlib import Path

import jax

from .._host.gpus import listed_gpus
from .._job.own_gpu import choose_with
from .._log import logger
from . import _internals

DEVICE_FILES = Path("/dev")
_OPTION = "jax_cuda_visible_devices"


def _count_gpus() -> int:
    """How many GPUs CUDA will show. JAX could tell only after it has opened them all."""
    listed = listed_gpus(os.environ)
    return len(list(DEVICE_FILES.glob("nvidia[0-9]*")) if listed is None else listed)


def _hide_other_gpus(local_rank: int) -> None:
    if (count := _count_gpus()) < 2 or jax.config.read(_OPTION) != "all":
        return
    if not _internals.has_started():
        jax.config.update(_OPTION, str(local_rank % count))
    elif jax.default_backend() == "gpu" and jax.local_device_count() > 1:
        logger.warning(
            "JAX has already started on all %d GPUs, so local rank %d cannot get one of its own. "
            "Import the plugin and call init() before you make any array or model.",
            count,
            local_rank,
        )


def install() -> None:
    """Have the rank choose, but only once JAX starts.

    The script may set CUDA_VISIBLE_DEVICES after `init()`, and JAX numbers only the GPUs that this
    variable lists.
    """
    choose_with(lambda local_rank: _internals.before_start(lambda: _hide_other_gpus(local_rank)))
