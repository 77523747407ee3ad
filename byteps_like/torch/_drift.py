"""Notices ranks whose weights or learning rates drift apart, by one parameter in each step."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ._census import magnitude
from ._rounds import Visit


class Drift:
    def __init__(self) -> None:
        self._name = ""
        self._has_warned = False

    def sample(self, visit: Visit, step: int, learning_rates: Iterable[Any]) -> None:
        if not visit.gradients:
            return
        sampled = visit.gradients[step % len(visit.gradients)]
        self._name = sampled.name.partition(".")[2]
        if not torch.nn.parameter.is_lazy(sampled.parameter):
            rates = torch.tensor(list(map(float, learning_rates)), device="cpu")
            visit.magnitudes = magnitude(sampled.parameter), magnitude(rates)

    def judge(self, visit: Visit) -> None:
        if self._has_warned or not any(visit.apart):
            return
        self._has_warned = True
        what = f'values of "{self._name}"' if visit.apart[0] else "learning rates"
        warnings.warn(
            f"The ranks' {what} differ, so they do not train one model. Broadcast the "
            "parameters at the start and after join(), and give a scheduler the same metric "
            "on every rank.",
            RuntimeWarning,
            stacklevel=5,
        )
