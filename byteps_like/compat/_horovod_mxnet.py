"""horovod.mxnet."""

from __future__ import annotations

from typing import Any

from .. import mxnet as ours
from .._process_sets import ProcessSet, global_process_set
from . import _horovod_names


class _Trainer(ours.DistributedTrainer):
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
    ) -> None:
        super().__init__(
            params,
            optimizer,
            optimizer_params,
            process_set.ranks[0],
            compression=compression,
            gradient_predivide_factor=gradient_predivide_factor,
            prefix=prefix,
            process_set=process_set,
        )


_names = _horovod_names.of(ours, DistributedTrainer=_Trainer)
globals().update(_names)
__all__ = list(_names)
