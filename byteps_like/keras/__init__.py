"""byteps_like for Keras on TensorFlow. `byteps_like.tensorflow.keras` has the same names.

```python
import byteps_like.keras as bps

bps.init()
model.compile(bps.DistributedOptimizer(optimizer), loss, jit_compile=False)
callbacks = [
    bps.callbacks.BroadcastGlobalVariablesCallback(0),
    bps.callbacks.MetricAverageCallback(),
]
model.fit(own_shard, callbacks=callbacks)
```
"""

from .._job.basics import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from .._training.resizing import resume, suspend
from ..tensorflow import (
    Adasum,
    Average,
    Compression,
    Max,
    Min,
    ProcessSet,
    Product,
    Sum,
    SyncBatchNormalization,
    add_process_set,
    allgather_object,
    barrier,
    broadcast_object,
    broadcast_variables,
    finish_async,
    global_process_set,
    init,
    join,
    remove_process_set,
)
from . import callbacks, elastic
from ._ops import (
    allgather,
    allreduce,
    broadcast,
    broadcast_global_variables,
    push_pull,
    reducescatter,
)
from ._training import DistributedOptimizer, PartialDistributedOptimizer, load_model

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
    "load_model",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "reducescatter",
    "remove_process_set",
    "resume",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
]
