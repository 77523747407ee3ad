"""What BYTEPS_ENABLE_ASYNC=1 adds to an optimizer's step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from .._job.process_sets import ProcessSet
from .._training.asynchronous import SharedWeights


def _real(parameter: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()


def _values(parameter: torch.Tensor, copy: bool) -> NDArray[Any]:
    """The values in float32 at least, so that neither their change nor its sum is rounded."""
    real = _real(parameter)
    return real.to("cpu", torch.promote_types(real.dtype, torch.float32), copy=copy).numpy()


class AsynchronousSteps:
    """Keeps one optimizer's parameters in step with the weights that the servers hold."""

    def __init__(self, names: dict[torch.Tensor, str], ranks: ProcessSet) -> None:
        self._names = names
        self._by_name: dict[str, torch.Tensor] = {}
        self._shared = SharedWeights(ranks, self._assign)

    def _assign(self, name: str, values: NDArray[Any]) -> None:
        _real(self._by_name[name]).copy_(torch.from_numpy(values))

    @contextmanager
    def step(self, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
        """Add what the block does to the parameters to the servers' weights, and fetch those."""
        trained = {
            self._names.get(parameter, f"parameter#{index}"): parameter
            for index, parameter in enumerate(parameters)
            if parameter.requires_grad
        }
        self._shared.hold(trained)
        self._by_name |= trained
        before = {name: _values(parameter, True) for name, parameter in trained.items()}
        yield
        after = {name: _values(parameter, False) for name, parameter in trained.items()}
        for name, values in self._shared.exchange(before, after).items():
            self._assign(name, values)
