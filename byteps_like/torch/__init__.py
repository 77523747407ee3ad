"""byteps_like for PyTorch."""

from .._basics import init, local_rank, local_size, rank, shutdown, size
from .._objects import broadcast_object
from ._broadcast import broadcast_optimizer_state, broadcast_parameters
from ._optimizer import DistributedOptimizer
from .compression import Compression
from .ops import byteps_push_pull, declare, poll, push_pull, synchronize

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "declare",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]
