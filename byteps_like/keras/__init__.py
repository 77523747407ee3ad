"""byteps_like for Keras, on TensorFlow, PyTorch or JAX.

`byteps_like.tensorflow.keras` has the same names.

```python
import byteps_like.keras as bps

bps.init()
model.compile(bps.DistributedOptimizer(optimizer), loss)
callbacks = [
    bps.callbacks.BroadcastGlobalVariablesCallback(0),
    bps.callbacks.MetricAverageCallback(),
]
model.fit(own_shard, callbacks=callbacks)
```
"""

from typing import TYPE_CHECKING, Any

from .._job.basics import (
    cross_rank,
    cross_size,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from .._job.process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from .._ops.calls import Adasum, Average, Max, Min, Product, Sum
from .._tables.checkpoint import load_tables, save_tables
from .._tables.table import Table
from .._training.resizing import resume, suspend
from . import callbacks, elastic, layers
from ._backends import backend as _backend
from ._ops import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    broadcast_variables,
    push_pull,
    reducescatter,
)
from ._training import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
    SyncBatchNormalization,
    load_model,
)

# TensorFlow's versions of these calls also know of graphs and sessions.
if TYPE_CHECKING or _backend.plugin.__name__.endswith(".tensorflow"):
    from ..tensorflow import allgather_object, barrier, broadcast_object, finish_async, join
else:
    from .._ops.barriers import barrier, join
    from .._ops.objects import allgather_object, broadcast_object
    from .._training.asynchronous import finish_async

Compression: Any = _backend.plugin.Compression
"""The choices for a `compression` argument: those of the plugin for Keras's back end."""

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "Table",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "cross_rank",
    "cross_size",
    "elastic",
    "finish_async",
    "global_process_set",
    "init",
    "is_initialized",
    "join",
    "layers",
    "load_model",
    "load_tables",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "reducescatter",
    "remove_process_set",
    "resume",
    "save_tables",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
]
