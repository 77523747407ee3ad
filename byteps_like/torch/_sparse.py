"""Sums of sparse tensors: every rank gathers the others' entries, and adds them up."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._calls import Average, op_named
from .._collectives import Several
from .._errors import UsageError
from .._operations import Call, Kind, Op, Operation
from .._process_sets import ProcessSet, global_process_set
from ._autograd import tensors


def begin(
    tensor: torch.Tensor, name: str | None, op: Op, process_set: ProcessSet
) -> tuple[Operation, Callable[[list[torch.Tensor]], torch.Tensor]]:
    """The operation, and what makes the sum out of its results."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
        raise UsageError(f'"{name}" must be a sparse tensor in the COO layout.')
    if op not in (Op.SUM, Op.AVERAGE):
        raise UsageError(f'"{name}" is sparse, so its op must be Sum or Average.')
    merged = tensor.detach().coalesce()
    # The last has no elements. It is there so that the ranks' shapes are compared.
    parts = [merged.indices().t(), merged.values(), torch.empty(0, *merged.shape, device="cpu")]
    operation, _ = tensors.begin(Call(Kind.ALLGATHER, process_set), name, Several(parts))

    def add_up(results: list[torch.Tensor]) -> torch.Tensor:
        indices, values, _ = results
        if op == Op.AVERAGE and values.is_floating_point():
            values = values / process_set.size()
        total = torch.sparse_coo_tensor(indices.t(), values, merged.shape, check_invariants=False)
        total = total.coalesce()
        if op == Op.AVERAGE and not values.is_floating_point():
            total.values().floor_divide_(process_set.size())
        return total

    return operation, add_up


def sparse_allreduce_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: str = Average,
    process_set: ProcessSet = global_process_set,
) -> Callable[[], torch.Tensor]:
    """Start to average or sum a sparse tensor. Return a function that waits for the result."""
    operation, add_up = begin(tensor, name, op_named(op), process_set)
    return lambda: add_up(operation.wait())
