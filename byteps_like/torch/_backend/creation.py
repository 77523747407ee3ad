"""Makes the group that PyTorch asks the backend for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from ..._bootstrap import Store
from ..._job.state import job
from ..._ops import operations
from . import lifetime
from .group import Group
from .guard import Guard
from .mixed import MixedGroup, OtherBackends
from .rendezvous import check_position
from .trainers import let_accelerate_use_cpus


def create_group(options: Any, backend_options: Any) -> Group:
    """Make this rank's part of a new group. With its first group, a rank enters the job.

    Args:
        options: PyTorch's description of the group: its store, ranks, name and timeout.
        backend_options: The script's `pg_options`, or OtherBackends for a mixed group.
    """
    lifetime.let_reducers_keep_their_work()
    ranks = list(options.global_ranks_in_group)
    if not ranks:  # The default group.
        job.enter(Store(options.store, options.group_rank, options.group_size))
        check_position(options.group_rank, options.group_size)
        ranks = list(range(options.group_size))
        let_accelerate_use_cpus()
        job.component(Guard).idle_calls = operations.started()
    else:  # The default group may be another backend's.
        has_all_ranks = len(ranks) == dist.get_world_size()
        job.enter(Store(options.store, dist.get_rank(), len(ranks)) if has_all_ranks else None)
        check_position(dist.get_rank(), dist.get_world_size())
    arguments = options.group_rank, ranks, options.group_id, options.timeout
    if isinstance(backend_options, OtherBackends):
        return MixedGroup(*arguments, backend_options.group)
    return Group(*arguments)
