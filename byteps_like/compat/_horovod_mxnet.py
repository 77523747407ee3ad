"""`horovod.mxnet`: the MXNet plugin, with Horovod's arguments."""

from __future__ import annotations

from typing import Any

from .. import mxnet as ours
from .._job.process_sets import ProcessSet, global_process_set
from . import _horovod_names


class DistributedTrainer(ours.DistributedTrainer):
    """The MXNet plugin's trainer, with Horovod's arguments. Its root is the set's first rank."""

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Any = ours.Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        *,
        ranks_may_differ: bool = False,
    ) -> None:
        super().__init__(
            params,
            optimizer,
            optimizer_params,
            root_rank=process_set.ranks[0],
            compression=compression,
            gradient_predivide_factor=gradient_predivide_factor,
            prefix=prefix,
            process_set=process_set,
            ranks_may_differ=ranks_may_differ,
        )


_names = _horovod_names.names_for(ours, DistributedTrainer=DistributedTrainer)
globals().update(_names)
__all__ = list(_names)
