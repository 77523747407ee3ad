"""Brings the ranks of one process set to the same gradients, whatever each one's loop does.

A round is a census, and then an exchange of every gradient that any rank brings. One census serves
all optimizers: with one each, ranks that used different models would wait for each other. A rank
that is at a later stage than another stays for the next round, so ranks may differ in their number
of backward passes. One that has been crossed, by a rank that waits in some other operation, takes
its gradients back and tries again when they are needed.

Gradients that are dropped in flight, as after a failed pass, must not be averaged with the next
pass of a faster rank. So each such drop starts an attempt, whose number goes into the names.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from .. import _basics
from .._errors import Error, MismatchError
from .._process_sets import Circle, ProcessSet, circle_of
from . import _census
from ._census import Census, Stage
from ._gradient import CHANGED, DENSE, KEPT, Gradient, Policy


@dataclass
class Visit:
    """One rank's reason to join rounds, and what it has learnt in them so far."""

    stage: Stage
    gradients: Sequence[Gradient]
    optimizer: int = 0
    would_yield: bool = False
    leave_in_flight: bool = False
    magnitudes: tuple[int, int] = (0, 0)  # Of some weights, and of the learning rates.
    apart: list[bool] = field(default_factory=list)  # Whether the ranks differ in each.
    compares: bool = True
    compares_all: bool = False
    root_rank: int | None = None  # Whose gradients the next round spreads, in place of averages.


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
        self._names: set[str] = set()
        self._last_name = ""
        self._attempt, self._spoilt = 0, False
        self._attempt_after_abort = 0
        self._steps = self._joins = 0

    def enrol(self, parameter: torch.Tensor, name: str, policy: Policy) -> Gradient:
        name = f"{name}#{self._serials}" if name in self._names else name
        self._names.add(name)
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

    def send(self, gradient: Gradient, form: int = DENSE, root_rank: int | None = None) -> None:
        gradient.send(form, root_rank, self._attempt)
        self.sent.add(gradient)

    def take_back(self, gradient: Gradient, dropping: bool = False) -> None:
        """Its tensor is about to be changed."""
        dropped = gradient.replaced or (dropping and gradient.sent)
        gradient.recall()
        if dropped:
            self._spoilt |= gradient.sent
            self._attempt = max(self._attempt, gradient.attempt + 1)

    def settle(self, visit: Visit) -> bool:
        """Average those of its gradients that need it. False if this rank has yielded instead."""
        with self.lock:
            try:
                for gradient in {*visit.gradients, *self.sent}:
                    if gradient.replaced:
                        self.take_back(gradient)
                    gradient.review()
                while (is_last := self._round(visit)) is False:
                    pass
            except Error:
                self._abort()
                raise
            if is_last is None:
                for gradient in self.sent:
                    gradient.recall()
            return bool(is_last)

    def _abort(self) -> None:
        for gradient in self.sent:
            with suppress(Error):
                gradient.recall()
            gradient.sent = False
        self._close_round()
        self._attempt, self._attempt_after_abort = self._attempt_after_abort, 0

    def _close_round(self) -> None:
        self.sent.clear()
        self._attempt, self._spoilt = 0, False

    def _round(self, visit: Visit) -> bool | None:
        """Whether this rank may leave after it. None if it has yielded."""
        due = self._send_due(visit)
        suspects = self._suspects(visit)
        own = self._own_census(visit, due, suspects)
        if (counted := _census.take(own, self._ranks, visit.would_yield)) is None:
            return None
        least, most = counted
        try:
            self._check(least, most)
        except MismatchError:
            # A slower rank has yet to withdraw its gradients, which the next pass must not meet.
            self._attempt_after_abort = most.attempt + 1
            raise
        if least.due != most.due:
            due = _census.unite(due, self._serials, self._ranks)
        behind = least.stage < Stage.SYNCHRONIZE <= most.stage
        if due and behind and least.edit != most.edit:
            raise _edited_alone()
        together = least.stage == most.stage >= Stage.SYNCHRONIZE
        together &= least.optimizer == most.optimizer
        compared = together and visit.compares
        # A late rank has missed whatever the others did to the averages, noticed or not.
        look_again = compared and bool(most.late) and not visit.compares_all
        differ = compared and not look_again and least.suspects != most.suspects
        is_last = least.stage == visit.stage and not (most.again or differ or look_again)
        kept = set(visit.gradients) if is_last and visit.leave_in_flight else set()
        self._attempt = most.attempt
        for gradient in self._exchange(due, visit.root_rank, kept):
            gradient.late |= behind and visit.stage >= Stage.SYNCHRONIZE
        visit.compares_all |= look_again
        visit.root_rank = None
        if differ:
            for gradient in suspects:
                gradient.local |= gradient.serial not in due
            visit.compares = False
            visit.root_rank = least.rank_unless_late if most.late and not least.late else None
        if is_last and together:
            for gradient in suspects:
                if not gradient.sent:
                    gradient.agree()
            for gradient in visit.gradients:
                gradient.late = False
            pairs = (least.weights, most.weights), (least.learning_rates, most.learning_rates)
            visit.apart = [_census.far_apart(*pair) for pair in pairs]
        return is_last

    def _send_due(self, visit: Visit) -> dict[int, int]:
        """Sparse ones wait for the census, since another rank's may be dense."""
        due = {}
        for gradient in visit.gradients:
            if gradient.local and not gradient.sent:
                due[gradient.serial] = form = gradient.form
                if form == DENSE:
                    self.send(gradient, form, visit.root_rank)
        return due | {gradient.serial: DENSE for gradient in self.sent if gradient.sent}

    @staticmethod
    def _suspects(visit: Visit) -> list[Gradient]:
        if not visit.compares or visit.stage < Stage.SYNCHRONIZE:
            return []
        if visit.compares_all:
            return [g for g in visit.gradients if g.tensor is not None and not (g.sent or g.local)]
        return [gradient for gradient in visit.gradients if gradient.suspect]

    def _own_census(self, visit: Visit, due: dict[int, int], suspects: list[Gradient]) -> Census:
        listed = repr([gradient.serial for gradient in suspects if gradient.tensor is not None])
        values = _census.digest_of_values(gradient.tensor for gradient in suspects)
        late, edit = any(gradient.late for gradient in visit.gradients), KEPT
        for gradient in self._gradients.values():
            if (edit := max(edit, gradient.edit)) == CHANGED:
                break
        return Census(
            stage=visit.stage,
            steps=self.count_steps(),
            wrapped=self._wrapped,
            serials=self._serials,
            optimizer=visit.optimizer,
            due=_census.digest(repr(sorted(due.items())).encode()),
            again=any(gradient.local and gradient.sent for gradient in visit.gradients),
            attempt=self._attempt,
            spoilt=self._spoilt,
            edit=edit,
            suspects=values ^ _census.digest(listed.encode()),
            late=late,
            rank_unless_late=_basics.size() if late else _basics.rank(),
            weights=visit.magnitudes[0],
            learning_rates=visit.magnitudes[1],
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
        if least.spoilt != most.spoilt:
            raise MismatchError(
                "Some ranks dropped gradients that the others had already averaged with theirs, as "
                "after a backward pass that failed. Drop the gradients on every rank, and redo "
                "this step."
            )

    def _exchange(
        self, due: dict[int, int], root_rank: int | None, kept: set[Gradient]
    ) -> list[Gradient]:
        gradients = []
        for serial, form in sorted(due.items()):
            if (gradient := self._gradients.get(serial)) is None:
                raise MismatchError(
                    f"Other ranks still train parameters that rank {_basics.rank()} has deleted."
                )
            gradients.append(gradient)
            if gradient.attempt != self._attempt:
                gradient.recall()
            if not gradient.sent:  # A parameter that this rank has not used counts as zero.
                self.send(gradient, form, root_rank)
        for gradient in gradients:
            if gradient not in kept:
                gradient.receive()
        self._close_round()
        return gradients


def _edited_alone() -> MismatchError:
    return MismatchError(
        "The ranks treated their averaged gradients differently (kept, changed or dropped them), "
        "and then some ran one more backward pass. If the ranks' numbers of passes differ, call "
        "the optimizer's synchronize() before you clip. For a pass that is one rank's own affair, "
        "use torch.autograd.grad(), or let the others wait in barrier()."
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
