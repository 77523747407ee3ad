"""byteps_like for MXNet."""

from .. import _frameworks

_frameworks.require("mxnet")

from . import ops
from ._broadcast import broadcast_parameters
from ._optimizer import DistributedOptimizer
from ._trainer import DistributedTrainer
from .compression import Compression
from .ops import *  # noqa: F403

__all__ = ["Compression", "DistributedOptimizer", "DistributedTrainer", "broadcast_parameters"]
__all__ += ops.__all__
