"""byteps_like for PyTorch.

```python
import byteps_like.torch as bps

bps.init()
optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
bps.broadcast_parameters(model.state_dict(), root_rank=0)
bps.broadcast_optimizer_state(optimizer, root_rank=0)
```

After these lines, a training loop for one process trains on the batches of all ranks. A script for
stock DDP or FSDP2 needs no import: it calls `torch.distributed.init_process_group("byteps")`.
"""

from .. import _frameworks

_frameworks.require("torch")

from .._job.state import job as _job
from .._ops.operations import observe as _observe
from .._tables.checkpoint import load_tables, save_tables
from .._tables.table import Table
from . import _pickles, _profiling, elastic, ops, parallel
from ._backend import registration as _registration
from ._broadcast import broadcast_optimizer_state, broadcast_parameters
from ._cross_barrier import CrossBarrier
from ._embedding import Embedding, EmbeddingBag
from ._local_stage.offer import offer as _offer
from ._local_stage.routing import local_stage
from ._optimizer import DistributedOptimizer
from ._sync_batch_norm import SyncBatchNorm
from .compression import Compression
from .ops import *  # noqa: F403

__all__ = [
    "Compression",
    "CrossBarrier",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "SyncBatchNorm",
    "Table",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "load_tables",
    "local_stage",
    "parallel",
    "save_tables",
]
__all__ += ops.__all__

SyncBatchNorm.__module__ = __name__  # The path that a saved model names.
_pickles.send_tensors_to_own_gpus()
_registration.install()
_observe(_profiling.record)
_job.offer_local_stage = _offer
