"""byteps_like for TensorFlow."""

from .. import _frameworks

_frameworks.require("tensorflow")

from . import elastic, ops
from ._broadcast import (
    BroadcastGlobalVariablesHook,
    broadcast_global_variables,
    broadcast_variables,
)
from ._sync_batch_norm import SyncBatchNormalization
from ._training import DistributedGradientTape, DistributedOptimizer
from .compression import Compression
from .ops import *  # noqa: F403

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "SyncBatchNormalization",
    "broadcast_global_variables",
    "broadcast_variables",
    "elastic",
]
__all__ += ops.__all__
