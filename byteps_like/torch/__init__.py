"""byteps_like for PyTorch."""

from .. import _frameworks, _torch_plugin

_frameworks.require("torch")

from . import elastic, ops, parallel
from ._broadcast import broadcast_optimizer_state, broadcast_parameters
from ._cross_barrier import CrossBarrier
from ._optimizer import DistributedOptimizer
from ._sync_batch_norm import SyncBatchNorm
from .compression import Compression
from .ops import *  # noqa: F403

__all__ = [
    "Compression",
    "CrossBarrier",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "parallel",
]
__all__ += ops.__all__

_torch_plugin.register()  # In case PyTorch does not load its plugins.
