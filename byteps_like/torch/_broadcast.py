"""Gives every rank the root's model and optimizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._basics import rank
from .._errors import MismatchError
from .._objects import broadcast_object
from .._process_sets import ProcessSet, global_process_set
from ._autograd import tensors as _tensors

broadcast_parameters = _tensors.broadcast_parameters


@dataclass(frozen=True)
class _Blank:
    """Stands for a tensor, which travels outside the pickle."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Fused optimizers need state that is laid out as its parameter is.
    dtype: torch.dtype


def _replace(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replacement(value)
    if isinstance(value, dict):
        return {key: _replace(item, kind, replacement) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace(item, kind, replacement) for item in value)
    return value


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    prefix: str = "Parameter.",
    process_set: ProcessSet = global_process_set,
    model: torch.nn.Module | None = None,
) -> None:
    """Give every rank the root's state and options, also if only the root has any state yet.

    `model` has no effect.
    """
    if isinstance(prefix, torch.nn.Module):  # Horovod has the model in this place.
        prefix = "Parameter."
    tensors: list[torch.Tensor] = []

    def take_out(tensor: torch.Tensor) -> _Blank | torch.Tensor:
        if tensor.layout != torch.strided:  # Such as the momentum of a sparse gradient.
            return tensor.cpu()
        tensors.append(tensor)
        strides = torch.empty_like(tensor, device="meta").stride()
        return _Blank(tuple(tensor.shape), strides, tensor.dtype)

    def make_room(blank: _Blank) -> torch.Tensor:
        tensors.append(
            torch.empty_strided(blank.shape, blank.strides, dtype=blank.dtype, device="cpu")
        )
        return tensors[-1]

    is_root = rank() == root_rank
    shapes = [[tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]
    outline = _replace(optimizer.state_dict(), torch.Tensor, take_out) if is_root else None
    outline, root_shapes = broadcast_object(
        (outline, shapes), root_rank, f"{prefix}optimizer", process_set
    )
    state = _replace(outline, _Blank, make_room) if not is_root else None
    broadcast_parameters(tensors, root_rank, f"{prefix}optimizer.", process_set)
    if shapes != root_shapes:
        raise MismatchError(
            f"The optimizer of rank {rank()} has other parameters than that of rank {root_rank}."
        )
    if state is not None:
        optimizer.load_state_dict(state)
