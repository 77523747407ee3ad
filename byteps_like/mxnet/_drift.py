"""Decides when to compare the ranks' weights and rates, and takes the samples for that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np

from .._job.process_sets import GroupState, ProcessSet, global_process_set, group_state
from .._training import drift
from ._joining import Joinable, register_joinable
from ._ndarrays import classic

_MAX_STEPS_APART = 256  # A comparison waits for the engine, which costs up to about a step.
_HOW_TO_BROADCAST = (
    "Call broadcast_parameters() on every rank after making, loading or changing the weights, and "
    "let every rank load the optimizer's state."
)


def fingerprints(weights: Mapping[str, Any], comparison: int = 0) -> dict[str, drift.Fingerprint]:
    """The weights' fingerprints, sorted by name. Each `comparison` samples other elements."""
    samples = {}
    with mx.autograd.pause():
        for name in sorted(weights):
            dense = classic(weights[name])
            dense = dense if dense.stype == "default" else dense.tostype("default")
            part = drift.sample_positions(dense.size, comparison)
            samples[name] = dense.reshape(-1).slice((part.start,), (None,), (part.step,))
    values = {name: sample.asnumpy() for name, sample in samples.items()}
    return {name: drift.fingerprint(one, np.finfo(one.dtype).eps) for name, one in values.items()}


def rates_of(optimizer: Any) -> dict[str, float]:
    return {"the learning rate": float(optimizer.learning_rate), "wd": float(optimizer.wd)}


class DriftCheck:
    """The comparisons of one trainer or optimizer.

    The weights are compared after 0, 1, 2, 4 and so on steps, and then after every 256. They are
    also compared if the script has read or written parameters a new number of times since the last
    step, as when one rank has loaded a checkpoint.
    """

    def __init__(self, ranks: ProcessSet) -> None:
        self._ranks = ranks
        self._group: GroupState | None = None
        self._name = ""
        self._joins = self._steps = self._comparisons = 0
        self._history: dict[str, float] = {}  # Each rate's sum since the last comparison.
        self._patterns: set[tuple[float, ...]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return DriftCheck, (self._ranks,)

    def begin_step(
        self, owner: Joinable, rates: Mapping[str, float], accesses: tuple[float, ...] = ()
    ) -> bool:
        """Count a step, and return whether the weights are to be compared.

        The count starts again after resume() or join(), so that all ranks count alike. `accesses`
        holds all ranks' reads and writes of parameters since the last step.
        """
        group, joins = group_state(self._ranks), group_state(global_process_set).joins
        if group is not self._group:
            self._name = (
                f"the weights and rates of optimizer {register_joinable(owner, self._ranks)}"
            )
        if group is not self._group or joins != self._joins:
            self._group, self._joins, self._steps, self._comparisons = group, joins, 0, 0
            self._history, self._patterns = {}, set()
        self._history = {key: self._history.get(key, 0.0) + rate for key, rate in rates.items()}
        steps, self._steps = self._steps, self._steps + 1
        is_due = steps % _MAX_STEPS_APART == 0 or (
            steps < _MAX_STEPS_APART and steps.bit_count() == 1
        )
        is_due |= accesses not in self._patterns
        self._patterns.add(accesses)
        self._comparisons += is_due
        return is_due

    def compare(self, weights: Mapping[str, Any], rates: Mapping[str, float]) -> None:
        """Raise MismatchError on every rank if they differ. This waits for all ranks."""
        own = fingerprints(weights, self._comparisons)
        history, self._history = self._history, {}
        sums = {f"{key}, summed over the latest steps": total for key, total in history.items()}
        drift.compare(own, {**rates, **sums}, self._ranks, self._name, _HOW_TO_BROADCAST)
