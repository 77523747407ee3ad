"""The plugin for NumPy arrays. It needs no deep learning framework.

```python
import numpy as np
import byteps_like.numpy as bps

bps.init()
mean = bps.allreduce(np.full(3, float(bps.rank())), name="example")
```

Every rank must make the same calls. Calls that have a name may come in any order and from any
thread. A call whose name ends in `_` works in place. One with `_async` returns a handle for
`synchronize`, and one with `grouped_` takes a list of arrays.
"""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from . import elastic
from ._compression.compressors import Compression
from ._job.basics import (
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
from ._job.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from ._ops.arrays import arrays as _arrays
from ._ops.barriers import barrier, join
from ._ops.calls import Adasum, AnyCompressor, Average, Max, Min, Product, Sum, sum_call
from ._ops.handles import poll, synchronize
from ._ops.objects import allgather_object, broadcast_object
from ._ops.operations import declare
from ._tables.checkpoint import load_tables, save_tables
from ._tables.table import Table
from ._training.asynchronous import AsyncWeights, finish_async
from ._training.resizing import resume, suspend

__all__ = [
    "Adasum",
    "AsyncWeights",
    "Average",
    "Compression",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "Table",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_parameters",
    "byteps_push_pull",
    "cross_rank",
    "cross_size",
    "declare",
    "elastic",
    "finish_async",
    "global_process_set",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_initialized",
    "join",
    "load_tables",
    "local_rank",
    "local_size",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "push_pull_rows",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "resume",
    "save_tables",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
    "synchronize",
]

allgather = _arrays.allgather
allgather_async = _arrays.allgather_async
allreduce = _arrays.allreduce
allreduce_ = _arrays.allreduce_
allreduce_async = _arrays.allreduce_async
allreduce_async_ = _arrays.allreduce_async_
alltoall = _arrays.alltoall
alltoall_async = _arrays.alltoall_async
broadcast = _arrays.broadcast
broadcast_ = _arrays.broadcast_
broadcast_async = _arrays.broadcast_async
broadcast_async_ = _arrays.broadcast_async_
grouped_allgather = _arrays.grouped_allgather
grouped_allgather_async = _arrays.grouped_allgather_async
grouped_allreduce = _arrays.grouped_allreduce
grouped_allreduce_ = _arrays.grouped_allreduce_
grouped_allreduce_async = _arrays.grouped_allreduce_async
grouped_allreduce_async_ = _arrays.grouped_allreduce_async_
grouped_reducescatter = _arrays.grouped_reducescatter
grouped_reducescatter_async = _arrays.grouped_reducescatter_async
push_pull = _arrays.push_pull
push_pull_async = _arrays.push_pull_async
push_pull_async_inplace = _arrays.push_pull_async_inplace
push_pull_inplace = _arrays.push_pull_inplace
reducescatter = _arrays.reducescatter
reducescatter_async = _arrays.reducescatter_async
byteps_push_pull = push_pull_async_inplace
broadcast_parameters = _arrays.broadcast_parameters


def push_pull_rows(
    ids: Any,
    values: Any,
    table_rows: int,
    average: bool = True,
    name: str | None = None,
    compression: AnyCompressor = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Average or sum a large table, of which each rank has only some rows.

    Only those rows are sent, so the cost does not depend on the table's size. That suits the
    gradient of an embedding. A row that a rank does not have counts as zero.

    Example:
        ```python
        ids, rows = bps.push_pull_rows([7, 42], gradients, table_rows=len(table))
        table[ids] -= 0.1 * rows
        ```

    Args:
        ids: The index in the table of each of this rank's rows. Rows with the same id are added.
        values: An array with one row for each id.
        table_rows: The number of rows in the whole table.
        average: True for the average over all ranks, and False for the sum. Integers need False.
        name: The name by which the ranks match this call. Calls without one are matched by their
            order.
        compression: Of the built-in compressors, only `Compression.fp16` has an effect on rows.
        process_set: The ranks that take part. By default they are all of the job's.

    Returns:
        The ids that any rank has given, in rising order, and an array of their rows.

    Raises:
        UsageError: An id is outside the table, the numbers of ids and rows differ, or another
            argument is invalid.
        MismatchError: The ranks disagree on the table's shape or type.
        Error: The job has failed. The subclass and the message name the cause.
    """
    call = sum_call(average, None, 1.0, 1.0, process_set)._replace(table_rows=table_rows)
    return _arrays.merge_rows(call, name, ids, values, compression)
