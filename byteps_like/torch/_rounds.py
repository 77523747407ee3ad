"""Brings the ranks of one process set to the same gradients, whatever each one's loop does.

A round is a census, and then an exchange of every gradient that any rank brings. One census serves
all optimizers: with one each, ranks that used different models would wait for each other. A rank
that is at a later stage than another stays for the next round, so ranks may differ in their number
of backward passes. One that has been crossed, by a rank that waits in some other operation, takes
its gradients back and tries again when they are needed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch

from .. import _basics
from .._errors import Error, MismatchError
from .._process_sets import Circle, ProcessSet, circle_of
from . import _census
from ._census import Census, Stage
from ._gradient import DENSE, Gradient, Policy


class Rounds:
    def __init__(self, process_set: ProcessSet) -> None:
        self.lock = threading.RLock()  # Each device has a backward thread of its own.
        self.open = True
        self.owners = 0
        self.sent: set[Gradient] = set()  # By backward passes, ahead of the round.
        self._ranks = process_set
        self._circle = circle_of(process_set)
        self._gradients: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
        self._serials = 0
        self._wrapped = 0
        self._last_name = ""
        self._steps = self._joins = 0

    def enrol(self, parameter: torch.Tensor, name: str, policy: Policy) -> Gradient:
        gradient = self._gradients[self._serials] = Gradient(parameter, self._serials, name, policy)
        self._serials += 1
        shape = None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
        self._wrapped = _census.digest(f"{self._wrapped} {name} {shape}".encode(errors="replace"))
        self._last_name = name
        return gradient

    def count_steps(self, more: int = 0) -> int:
        """Since the last join(), before which ranks are meant to differ."""
        if self._joins != self._circle.joins:
            self._steps, self._joins = 0, self._circle.joins
        self._steps += more
        return self._steps

    def settle(
        self,
        stage: Stage,
        gradients: Sequence[Gradient],
        optimizer: int = 0,
        would_yield: bool = False,
        leave_in_flight: bool = False,
    ) -> bool:
        """Average those of `gradients` that need it. False if this rank has yielded instead."""
        with self.lock:
            try:
                settled = self._settle(stage, gradients, optimizer, would_yield, leave_in_flight)
            except Error:
                self._recall(quietly=True)
                raise
            if not settled:
                self._recall(quietly=False)
            return settled

    def _recall(self, quietly: bool) -> None:
        for gradient in list(self.sent):
            with suppress(*[Error] * quietly):
                gradient.recall()
            if quietly:
                gradient.sent = False
        self.sent = {gradient for gradient in self.sent if gradient.sent}

    def _settle(
        self,
        stage: Stage,
        gradients: Sequence[Gradient],
        optimizer: int,
        would_yield: bool,
        leave_in_flight: bool,
    ) -> bool:
        for gradient in {*gradients, *self.sent}:
            gradient.review()
        late, compare, root_rank = False, stage >= Stage.SYNCHRONIZE, None
        while True:
            due = self._send_due(gradients, root_rank)
            suspects = [gradient for gradient in gradients if compare and gradient.suspect]
            own = self._own_census(stage, gradients, optimizer, due, suspects, late)
            if (counted := _census.take(own, self._ranks, would_yield)) is None:
                return False
            least, most = counted
            self._check(least, most)
            if least.due != most.due:
                due = _census.unite(due, self._serials, self._ranks)
            behind = least.stage < Stage.SYNCHRONIZE <= most.stage
            if due and behind and least.edited != most.edited:
                raise _edited_alone(own)
            together = least.stage == most.stage and least.optimizer == most.optimizer
            differ = compare and together and least.suspects != most.suspects
            is_last = least.stage == stage and not (most.again or differ)
            kept = set(gradients) if is_last and leave_in_flight else set()
            self._exchange(due, root_rank, kept)
            late |= bool(due) and least.stage < stage
            root_rank = None
            if differ:
                compare = False
                for gradient in gradients:
                    gradient.local |= gradient.suspect
                # A rank that got the averages only now has missed what the others did to them.
                if most.late and not least.late:
                    root_rank = least.rank_unless_late
            elif is_last:
                for gradient in suspects:
                    if together and not gradient.sent:
                        gradient.agree()
                return True

    def _send_due(self, gradients: Sequence[Gradient], root_rank: int | None) -> dict[int, int]:
        """Sparse ones wait for the census, since another rank's may be dense."""
        due = {}
        for gradient in gradients:
            if gradient.local and not gradient.sent:
                due[gradient.serial] = form = gradient.form
                if form == DENSE:
                    self.send(gradient, form, root_rank)
        return due | {gradient.serial: DENSE for gradient in self.sent if gradient.sent}

    def send(self, gradient: Gradient, form: int = DENSE, root_rank: int | None = None) -> None:
        gradient.send(form, root_rank)
        self.sent.add(gradient)

    def _own_census(
        self,
        stage: Stage,
        gradients: Sequence[Gradient],
        optimizer: int,
        due: dict[int, int],
        suspects: list[Gradient],
        late: bool,
    ) -> Census:
        listed = repr([gradient.serial for gradient in suspects if gradient.tensor is not None])
        values = _census.digest_of_values(gradient.tensor for gradient in suspects)
        return Census(
            stage=stage,
            steps=self.count_steps(),
            wrapped=self._wrapped,
            serials=self._serials,
            optimizer=optimizer,
            due=_census.digest(repr(sorted(due.items())).encode()),
            again=any(gradient.local and gradient.sent for gradient in gradients),
            edited=any(gradient.edited for gradient in self._gradients.values()),
            suspects=values ^ _census.digest(listed.encode()),
            late=late,
            rank_unless_late=_basics.size() if late else _basics.rank(),
        )

    def _check(self, least: Census, most: Census) -> None:
        if least.wrapped != most.wrapped:
            raise MismatchError(
                "The ranks' optimizers differ in the number, names or shapes of their parameters. "
                f'Rank {_basics.rank()} has {self._serials}, up to "{self._last_name}", and the '
                f"ranks have {least.serials} to {most.serials}. Every rank must wrap the same "
                "optimizers, in the same order."
            )
        if least.steps != most.steps:
            raise MismatchError(
                f"The ranks have taken {least.steps} to {most.steps} steps, so their weights "
                f"differ. Rank {_basics.rank()} has taken {self._steps}."
            )

    def _exchange(self, due: dict[int, int], root_rank: int | None, kept: set[Gradient]) -> None:
        gradients = []
        for serial, form in sorted(due.items()):
            if (gradient := self._gradients.get(serial)) is None:
                raise MismatchError(
                    f"Other ranks still train parameters that rank {_basics.rank()} has deleted."
                )
            gradients.append(gradient)
            if not gradient.sent:  # A parameter that this rank has not used counts as zero.
                self.send(gradient, form, root_rank)
        for gradient in gradients:
            if gradient not in kept:
                gradient.receive()
        self.sent.clear()


def _edited_alone(own: Census) -> MismatchError:
    return MismatchError(
        "Some ranks changed or dropped their averaged gradients and others did not, and then some "
        f"ran one more backward pass. Rank {_basics.rank()} {'did' if own.edited else 'did not'}. "
        "If the ranks' numbers of passes differ, call the optimizer's synchronize() before you "
        "clip. For a pass that is one rank's own affair, use torch.autograd.grad()."
    )


_by_circle: dict[Circle, Rounds] = {}


def rounds_of(process_set: ProcessSet) -> Rounds:
    circle = circle_of(process_set)
    if circle not in _by_circle:
        _by_circle[circle] = Rounds(process_set)
    return _by_circle[circle]


def _close_all() -> None:
    while _by_circle:
        _by_circle.popitem()[1].open = False


_basics.after_leaving.append(_close_all)
