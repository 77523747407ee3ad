"""Tells each parameter's averager what the backward passes do to its gradient."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from . import _backward, _traps
from ._census import Stage
from ._gradient import DENSE, Gradient
from ._rounds import Rounds, Visit

if TYPE_CHECKING:
    from ._averager import Averager


class Hooks:
    """Those of one parameter, which keeps them alive. They serve its latest living averager."""

    def __init__(self, parameter: torch.Tensor, gradient: Gradient, rounds: Rounds) -> None:
        self.gradient, self.rounds = gradient, rounds
        self.averagers: list[weakref.ref[Averager]] = []
        self.additions = 0  # In this pass. A weight in two reentrant checkpoints gets two.
        self.usual_additions = 1
        weakref.finalize(parameter, _traps.forget, id(parameter))
        # Frozen and lazy parameters get them too, since they may come to be trained.
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False):
            trained = parameter.requires_grad
            parameter.requires_grad = True
            self._handles = [
                parameter.register_hook(
                    torch.utils.hooks.unserializable_hook(lambda x: self._before(x))
                ),
                parameter.register_post_accumulate_grad_hook(self._after),
            ]
            parameter.requires_grad = trained
            # The user's own hooks must find the trap set.
            others: Any = parameter._post_accumulate_grad_hooks
            for key in list(others)[:-1]:
                others[key] = others.pop(key)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @property
    def averager(self) -> Averager | None:
        living = [averager for held in self.averagers if (averager := held()) is not None]
        if not living or not self.rounds.open:
            return None
        return next((averager for averager in living if averager.paused), living[-1])

    def _before(self, added: torch.Tensor | None) -> torch.Tensor | None:
        if added is None or self.averager is None:
            return None
        with self.rounds.lock:
            self.rounds.take_back(self.gradient)
            return self.gradient.before_adding(added)

    def _after(self, parameter: Any) -> None:
        averager = self.averager
        if averager is None or self.gradient.tensor is None:
            return
        with self.rounds.lock:
            self.gradient.after_adding()
            self.additions += 1
            _current_pass.note(averager, self)
            ready = self.additions >= self.usual_additions and not self.gradient.sent
            if ready and averager.is_due and self.gradient.form == DENSE:
                self.rounds.send(self.gradient)
            if len(parameter._post_accumulate_grad_hooks) > 1:  # The user's own may read it.
                averager.set_traps()
            if len(earlier := parameter._backward_hooks) > 1:  # They change what is added.
                earlier[self._handles[0].id] = earlier.pop(self._handles[0].id)


class _Pass:
    """The backward pass that is running, with those inside it."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._reached: dict[Averager, list[Hooks]] = {}

    def note(self, averager: Averager, hooks: Hooks) -> None:
        if (number := _backward.current_pass()) not in self._numbers:
            self._numbers.add(number)
            _backward.at_end_of_pass(self._end)
        self._reached.setdefault(averager, []).append(hooks)

    def _end(self) -> None:
        reached, self._reached, self._numbers = self._reached, {}, set()
        due: dict[Rounds, list[Averager]] = {}
        for averager, all_hooks in reached.items():
            for hooks in set(all_hooks):
                hooks.usual_additions, hooks.additions = hooks.additions, 0
            if averager.end_pass() and averager.rounds is not None:
                due.setdefault(averager.rounds, []).append(averager)
        for rounds, averagers in sorted(
            due.items(), key=lambda e: e[1][0].policy.process_set.ranks
        ):
            gradients = [gradient for averager in averagers for gradient in averager.gradients]
            would_yield = all(averager.has_steps for averager in averagers)
            settled = rounds.settle(Visit(Stage.END_OF_BACKWARD, gradients, 0, would_yield))
            for averager in averagers:
                averager.conclude(settled)


_current_pass = _Pass()
