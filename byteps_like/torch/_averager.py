"""Follows the backward passes through the parameters of an optimizer or a module.

Each gradient leaves as soon as it is due, and backward() returns when all are averaged. Until then,
as in the passes that only accumulate, reading a `grad` springs a trap that averages them first.
"""

from __future__ import annotations

import itertools
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from .. import _operations, _resizing
from .._calls import check_passes, is_lossy, trains_alone
from .._errors import UsageError
from . import _traps
from ._census import Stage
from ._drift import Drift
from ._gradient import Gradient, Policy
from ._hooks import Hooks
from ._rounds import Rounds, Visit, rounds_of


def name_parameters(named_parameters: Iterable[Any]) -> dict[torch.Tensor, str]:
    named = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in named):
        raise UsageError(
            "named_parameters must hold (name, parameter) pairs, as model.named_parameters() does."
        )
    repeated = [name for name, count in Counter(name for name, _ in named).items() if count > 1]
    if repeated:
        raise UsageError(f"named_parameters has these names more than once: {repeated}.")
    return {parameter: name for name, parameter in named}


def has_view_for_gradient(parameter: torch.Tensor) -> bool:
    """That can be read through its buffer, without springing a trap."""
    gradient = _traps.own_gradient(parameter)
    return gradient is not None and gradient._base is not None


_by_parameter_id: weakref.WeakValueDictionary[int, Hooks] = weakref.WeakValueDictionary()
_by_age: weakref.WeakValueDictionary[int, Averager] = weakref.WeakValueDictionary()
_ages = itertools.count()


class Averager:
    def __init__(
        self, names: dict[torch.Tensor, str], policy: Policy, has_steps: bool, waits: bool = True
    ) -> None:
        """With `has_steps`, every rank calls `settle` in each step. Else the passes must pair up.

        Unless it `waits`, backward() returns with the gradients in flight.
        """
        self.policy, self.has_steps, self._waits = policy, has_steps, waits
        self.paused = False
        self.rounds: Rounds | None = None
        self._names = names
        self._hooks: dict[torch.Tensor, Hooks] = {}
        self._number = 0
        self._passes, self._passes_per_step = 0, 1
        self._exchanges = 0  # Since the last step, or one that a scaler has skipped.
        self._trapped: list[torch.Tensor] = []
        self._crossed_at: int | None = None
        self._bystanders: _Bystanders | None = None
        self._drift = Drift()
        self._listed: dict[torch.Tensor, None] = {}
        _by_age[next(_ages)] = self

    @property
    def gradients(self) -> list[Gradient]:
        return [hooks.gradient for hooks in self._hooks.values()]

    def set_passes_per_step(self, passes: int) -> None:
        check_passes(passes)
        self._passes_per_step = passes

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Take on those that are new, and let go of those that are missing."""
        ranks = self.policy.process_set
        rounds = None if trains_alone(ranks, self.policy.compression) else rounds_of(ranks)
        if rounds is not self.rounds:
            self.clear_traps()
            self.rounds, self._hooks = rounds, {}
            if rounds is not None:
                self._number = self._number_in(rounds)
        listed = self._listed = dict.fromkeys(parameters)
        if rounds is None:
            return
        for index, parameter in enumerate(listed):
            if parameter not in self._hooks and (
                parameter.is_floating_point() or parameter.is_complex()
            ):
                self._adopt(parameter, index, rounds)
        for parameter in [known for known in self._hooks if known not in listed]:
            _traps.clear_gradient(parameter)
            self._names.pop(parameter, None)
            hooks = self._hooks.pop(parameter)
            hooks.averagers = [held for held in hooks.averagers if held() is not self]
        self._watch_bystanders()

    def _number_in(self, rounds: Rounds) -> int:
        rounds.owners += 1
        return rounds.owners

    def start_anew(self) -> None:
        """In the job's next generation, as if it had been made there."""
        self.clear_traps()
        self._passes = self._exchanges = 0
        self._crossed_at = self._bystanders = None
        self.watch(self._listed)

    def _watch_bystanders(self) -> None:
        if self._bystanders is None:
            names = {p: name for p, name in self._names.items() if p not in self._listed}
            self._bystanders = _Bystanders(names, self.policy, self.has_steps)

    def _adopt(self, parameter: torch.Tensor, index: int, rounds: Rounds) -> None:
        if not parameter.is_leaf or hasattr(parameter, "to_local"):
            raise UsageError("A sharded model averages its own gradients. Use a plain optimizer.")
        hooks = _by_parameter_id.get(id(parameter))
        name = self._names.get(parameter, f"parameter#{index}")
        if hooks is None or hooks.rounds is not rounds:
            if hooks is not None:
                hooks.remove()
            # Two models may use the same names.
            prefix = "Gradient." if self._number == 1 else f"Gradient{self._number}."
            hooks = Hooks(parameter, rounds.enrol(parameter, prefix + name, self.policy), rounds)
        self._hooks[parameter] = _by_parameter_id[id(parameter)] = hooks
        hooks.averagers = [held for held in hooks.averagers if held() is not None]
        self._claim(hooks, index)

    def _claim(self, hooks: Hooks, index: int) -> None:
        hooks.averagers.append(weakref.ref(self))
        hooks.gradient.policy = self.policy
        hooks.gradient.priority = -index  # The next forward pass needs the first ones first.

    @property
    def is_due(self) -> bool:
        """Whether the pass that is running sends the gradients."""
        return not self.paused and self._passes + 1 >= self._passes_per_step

    def end_pass(self) -> bool:
        """True if backward() is to wait for the gradients."""
        if self.paused:
            return False
        due, self._crossed_at = self.is_due, None
        self._passes = 0 if due else self._passes + 1
        self._exchanges += due
        if due and self._exchanges == 2 and self.has_steps and is_lossy(self.policy.compression):
            warnings.warn(
                "The gradients were compressed twice before one step, which also advances the "
                "compressor's momentum twice. Set backward_passes_per_step.",
                RuntimeWarning,
                stacklevel=2,
            )
        if due and (self._waits or any(map(has_view_for_gradient, self._hooks))):
            return True
        self.set_traps()
        return False

    def conclude(self, settled: bool) -> None:
        if settled:
            return self.clear_traps()
        self._crossed_at = _operations.started()
        for gradient in self.gradients:
            if gradient.local:
                gradient.guard()
        return self.set_traps()

    def set_traps(self) -> None:
        if self._trapped or self.paused:
            return
        method = weakref.WeakMethod(self._on_reading)

        def spring(parameter: torch.Tensor, dropping: bool) -> None:
            if (on_reading := method()) is not None:
                on_reading(parameter, dropping)

        for parameter, hooks in self._hooks.items():
            is_trained = parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
            if is_trained and hooks.averager is self:
                _traps.on_reading_gradient(parameter, spring)
                self._trapped.append(parameter)

    def clear_traps(self) -> None:
        trapped, self._trapped = self._trapped, []
        for parameter in trapped:
            _traps.clear_gradient(parameter)

    def _on_reading(self, parameter: torch.Tensor, dropping: bool) -> None:
        if dropping:
            self._drop([self._hooks[parameter].gradient])
        elif self.rounds is None or not self.rounds.open:
            self.clear_traps()
        elif self._crossed_at != _operations.started():  # Else the others are still held up.
            self.clear_traps()
            visit = Visit(Stage.READING, self.gradients, 0, self.has_steps)
            self.conclude(self.rounds.settle(visit))

    def settle(
        self, stage: Stage, leave_in_flight: bool = False, learning_rates: Iterable[Any] = ()
    ) -> None:
        self.clear_traps()
        self._exchanges = 0
        if self.rounds is None:
            return
        visit = Visit(stage, self.gradients, self._number, False, leave_in_flight)
        if stage == Stage.STEP:
            self._drift.sample(visit, self.rounds.count_steps(), learning_rates)
        self.rounds.settle(visit)
        self._drift.judge(visit)

    def discard(self) -> None:
        """The gradients are about to be cleared."""
        self.clear_traps()
        self._passes = 0
        self._drop(self.gradients)

    def _drop(self, gradients: list[Gradient]) -> None:
        if self.rounds is not None and self.rounds.open:
            with self.rounds.lock:
                for gradient in gradients:
                    self.rounds.take_back(gradient, dropping=True)
                    gradient.local = False

    def count_step(self) -> None:
        self._passes = 0
        if self.rounds is not None:
            self.rounds.count_steps(1)
            for gradient in self.gradients:
                gradient.expire()


class _Bystanders(Averager):
    """A model's other parameters. They count too if they are read, as when all are clipped."""

    def __init__(self, names: dict[torch.Tensor, str], policy: Policy, has_steps: bool) -> None:
        super().__init__(names, policy, has_steps)
        self.set_passes_per_step(sys.maxsize)
        self.watch([p for p in names if p.is_leaf and not hasattr(p, "to_local")])

    def _number_in(self, rounds: Rounds) -> int:
        return rounds.owners

    def start_anew(self) -> None:
        """Its owner makes another."""
        self.clear_traps()

    def _watch_bystanders(self) -> None:
        """It has none of its own."""

    def _adopt(self, parameter: torch.Tensor, index: int, rounds: Rounds) -> None:
        hooks = _by_parameter_id.get(id(parameter))
        if hooks is None or hooks.rounds is rounds or not hooks.rounds.open:
            super()._adopt(parameter, index, rounds)

    def _claim(self, hooks: Hooks, index: int) -> None:
        hooks.averagers.insert(0, weakref.ref(self))


def _start_all_anew() -> None:
    """In the order in which a newcomer has made them, which gives the gradients their names."""
    for _, averager in sorted(_by_age.items()):
        averager.start_anew()


_resizing.after_resizing.append(_start_all_anew)
