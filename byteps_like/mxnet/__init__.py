"""byteps_like for MXNet 1.9.1.

    import byteps_like.mxnet as bps

    bps.init()
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1})

With any other version of MXNet, the import raises `FrameworkError`.
"""

from .. import _frameworks

_frameworks.require("mxnet")

from . import _internals  # noqa: F401 (First, since it checks MXNet's version.)

# isort: split
from .._tables.checkpoint import load_tables, save_tables
from .._tables.table import Table
from . import _kvstore, ops
from ._broadcast import broadcast_parameters
from ._kvstore import KVStore
from ._optimizer import DistributedOptimizer
from ._trainer import DistributedTrainer
from .compression import Compression
from .ops import *  # noqa: F403

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "KVStore",
    "Table",
    "broadcast_parameters",
    "load_tables",
    "save_tables",
]
__all__ += ops.__all__

_kvstore.register()
