"""Elastic training for PyTorch."""

from __future__ import annotations

import copy
import gc
import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

from .. import _resizing
from .._basics import rank, size
from .._objects import broadcast_object
from ..elastic import HostsUpdatedInterrupt, ObjectState, State, run
from ._broadcast import broadcast_optimizer_state, broadcast_parameters

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _forget_half_taken_steps() -> None:
    """A GradScaler would take the redone step's gradients as unscaled already.

    Scripts often leave theirs out of the state, so all are looked for.
    """
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    for one in gc.get_objects():
        if issubclass(type(one), scaler):
            vars(one).get("_per_optimizer_states", {}).clear()
        elif issubclass(type(one), torch.optim.Optimizer):
            for name in ("grad_scale", "found_inf"):  # What a scaler lends to a fused step.
                vars(one).pop(name, None)


_resizing.after_resizing.append(_forget_half_taken_steps)


class TorchState(ObjectState):
    """Whatever has `state_dict` and `load_state_dict` is restored and synced in place."""

    model: Any
    optimizer: Any

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        super().__init__(model=model, optimizer=optimizer, **values)

    def _copy_of(self, value: Any) -> Any:
        return copy.deepcopy(value.state_dict() if _has_state_dict(value) else value)

    def _reverted(self, value: Any, saved: Any) -> Any:
        saved = copy.deepcopy(saved)  # An optimizer takes over the tensors that it is given.
        if not _has_state_dict(value):
            return saved
        value.load_state_dict(saved)
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            value.zero_grad()  # A lost rank may have left them half averaged.
        return value

    def _shared(self, value: Any, prefix: str) -> Any:
        if isinstance(value, torch.optim.Optimizer):
            broadcast_optimizer_state(value, 0, prefix)
        elif isinstance(value, torch.nn.Module):
            state = value.state_dict()
            tensors = {name: one for name, one in state.items() if torch.is_tensor(one)}
            broadcast_parameters(tensors, 0, prefix)
            extras = {name: one for name, one in state.items() if name not in tensors}
            if extras := broadcast_object(extras, 0, f"{prefix}extra state"):
                value.load_state_dict(extras, strict=False)
        elif _has_state_dict(value):
            value.load_state_dict(super()._shared(value.state_dict(), prefix))
        else:
            return super()._shared(value, prefix)
        return value


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Shares out the part of an epoch that is left among the ranks that there are.

    Put it into the TorchState, and call `record_batch` after each step and `set_epoch` after each
    epoch. The first samples are repeated so that all ranks get as many.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self._start = 0  # What had been processed when the present pass began.

    def set_epoch(self, epoch: int) -> None:
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has trained on one more batch of that size."""
        self.processed_num += batch_size * size()

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        self.processed_num = self._start = state_dict["processed_num"]

    def __len__(self) -> int:
        return math.ceil(max(len(self.dataset) - self._start, 0) / size())

    def __iter__(self) -> Iterator[int]:
        self._start, count = self.processed_num, len(self.dataset)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)
        left = order[self._start :].tolist()
        return iter([left[(rank() + i * size()) % len(left)] for i in range(len(self))])
