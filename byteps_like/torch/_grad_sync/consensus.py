"""Brings the ranks of one process set to the same gradients, by a series of syncs.

One series serves all optimizers. With one for each, ranks that used different models would wait
for each other. A rank at a later point than another stays for the next sync, so ranks may differ in
their number of backward passes. A rank whose sync is deadlocked, because another waits in some
other operation, may give way: it takes its gradients back, and tries again when they are needed.

Gradients that are dropped in flight, as after a failed pass, must not be averaged with the next
pass of a faster rank. So each such drop starts a new *attempt*, whose number goes into the names.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, filterfalse
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from ..._errors import Error, MismatchError
from ..._job import basics
from ..._job.components import Component
from ..._job.process_sets import GroupState, ProcessSet, group_state
from ..._job.state import job
from ..._training import drift
from . import access_hooks, sync_state
from .cohort import Cohort, Phase
from .decision import Comparison, Decision, Mismatch, WeightsToCompare, decide
from .digests import digest_of_values
from .gradient import DENSE, Gradient, Policy, greatest_edit, separate_shared_tensors
from .outbox import Bucket, Outbox
from .snapshot import read_checksum, sample_of
from .sync_state import RankSyncState, SyncPoint

_MESSAGES = {
    Mismatch.DROPPED: (
        "Some ranks dropped gradients that the others had already averaged with theirs, as "
        "after a backward pass that failed. Drop the gradients on every rank, and redo "
        "this step."
    ),
    Mismatch.EDITED_BEFORE_PASS: (
        "The ranks treated their averaged gradients differently (kept, changed or dropped them), "
        "and then some ran one more backward pass. If the ranks' numbers of passes differ, call "
        "the optimizer's synchronize() before you clip. For a pass that is one rank's own affair, "
        "use torch.autograd.grad(), or let the others wait in barrier()."
    ),
    Mismatch.REWORKED: (
        "The script gave gradients values of each rank's own, and changed them again before they "
        "were averaged, so a clipping would not have seen the whole batch. Call the optimizer's "
        "synchronize() once the gradients hold all of a rank's own values, and clip after that."
    ),
    Mismatch.SUMS_EDITED: (
        "The script added values of each rank's own to gradients that were summed over the ranks "
        "already, and those cannot be told apart to sum them too. Add them through the loss, or "
        "before anything reads the gradients, or use op=Average."
    ),
}


@dataclass
class SyncRequest:
    """One rank's reason to take part in syncs, and what it has learnt in them so far.

    Attributes:
        point: How far the rank is in its step.
        gradients: Those whose averages it needs.
        optimizer: Identifies the optimizer that is stepping, or is 0.
        may_give_way: Whether the rank returns without the averages if the sync is deadlocked.
        leave_in_flight: Whether it returns once the last exchange has begun.
        may_be_reworked: Gradients that the script may have changed any number of times since it
            gave them their values.
        has_own_values: The script has assigned the gradients by hand, so it has missed no edit.
        weights_digest: As in RankSyncState.
        asks_for_all_weights: As in RankSyncState.
        weights_to_compare: From the latest Decision.
        comparison: From the latest Decision.
        root_rank: From the latest Decision.
    """

    point: SyncPoint
    gradients: Sequence[Gradient]
    optimizer: int = 0
    may_give_way: bool = False
    leave_in_flight: bool = False
    may_be_reworked: Collection[Gradient] = ()
    has_own_values: bool = False
    weights_digest: int = 0
    asks_for_all_weights: bool = False
    weights_to_compare: WeightsToCompare = WeightsToCompare.UNKNOWN
    comparison: Comparison = Comparison.EDITED
    root_rank: int | None = None


def _is_compared(cohort: Cohort, request: SyncRequest) -> bool:
    """Whether the ranks compare what the script has done to the cohort's gradients."""
    return request.point >= SyncPoint.SYNCHRONIZE and cohort.gradients[0] in request.gradients


class GradientId(NamedTuple):
    """How all ranks of a process set know a gradient: by its index in tables, and by its name."""

    serial: int
    name: str


class GradientConsensus:
    """The syncs of one process set, in one generation.

    Attributes:
        lock: Guards this object and its gradients. Each device has a backward thread of its own.
        is_open: False once the generation has ended.
        sends_alone: The ranks have just sent different gradients, and may do so again. Buckets
            would then only have to be taken back.
        averager_count: How many optimizers and modules have been wrapped for these ranks.
    """

    def __init__(self, process_set: ProcessSet) -> None:
        self.lock = threading.RLock()
        self.is_open = True
        self.sends_alone = False
        self.averager_count = 0
        self._ranks = process_set
        self._group = group_state(process_set)
        self._gradients: weakref.WeakValueDictionary[int, Gradient] = weakref.WeakValueDictionary()
        self._names: dict[str, None] = {}  # Of all gradients, in the order of their serials.
        self._parameters_digest = 0
        self._sent: set[Gradient] = set()  # Since the last sync, as by backward passes.
        self._outbox = Outbox()
        self._cohorts: weakref.WeakSet[Cohort] = weakref.WeakSet()
        self._attempt = self._attempt_after_abort = 0
        self._dropped_after_average = False
        self._steps = self._joins = 0

    def reserve(self, name: str, shape: tuple[int, ...] | None) -> GradientId:
        """Give the next serial number, and a unique name, to a parameter of this shape."""
        serial = len(self._names)
        name = f"{name}#{serial}" if name in self._names else name
        self._names[name] = None
        described = f"{self._parameters_digest} {name} {shape}"
        self._parameters_digest = sync_state.digest(described.encode(errors="replace"))
        return GradientId(serial, name)

    def track(self, parameter: torch.Tensor, reserved: GradientId, policy: Policy) -> Gradient:
        """Make the parameter's Gradient, which takes part in syncs for as long as it lives."""
        gradient = Gradient(parameter, reserved.serial, reserved.name, policy)
        self._gradients[reserved.serial] = gradient
        return gradient

    def count_steps(self, more: int = 0) -> int:
        """Add to the steps since the last join(), and return them. Before it, ranks may differ."""
        if self._joins != self._group.joins:
            self._steps, self._joins = 0, self._group.joins
        self._steps += more
        return self._steps

    def send(self, gradient: Gradient, layout: int = DENSE, root_rank: int | None = None) -> None:
        """Begin a gradient's exchange, which the next sync completes."""
        self._outbox.send(gradient, layout, root_rank, self._attempt, self.sends_alone)
        self._sent.add(gradient)

    def form_cohort(self, gradients: list[Gradient]) -> Cohort:
        """Make a cohort, which takes part in syncs for as long as it lives."""
        self._cohorts.add(cohort := Cohort(gradients))
        return cohort

    def send_cohort(self, cohort: Cohort) -> None:
        """Begin the exchange of a cohort whose gradients are all ready."""
        if (bucket := cohort.fill_bucket(self._attempt)) is not None:
            self._sent.update(cohort.gradients)  # In case it is dissolved.
            self._outbox.begin(bucket)

    def _live_cohorts(self) -> list[Cohort]:
        return [cohort for cohort in self._cohorts if cohort.phase is not Phase.DISSOLVED]

    def _dissolve_cohorts(self) -> None:
        for cohort in self._cohorts:
            cohort.dissolve()

    def flush(self) -> None:
        """Submit the small gradients that wait for their buckets to fill."""
        with self.lock, access_hooks.suspended():
            self._outbox.flush()

    def take_back(self, gradient: Gradient, dropping: bool = False) -> None:
        """End the exchange of a gradient whose tensor is about to be changed or dropped.

        That ends it for the other gradients in its bucket too.
        """
        pending = gradient.pending
        others = [] if pending is None else [g for g in pending.gradients if g is not gradient]
        for each in [gradient, *(other for other in others if other.pending is pending)]:
            dropped = each.replaced or (dropping and each is gradient and each.sent)
            each.recall()
            if dropped:
                self._dropped_after_average |= each.sent
                self._attempt = max(self._attempt, each.attempt + 1)

    def settle(self, request: SyncRequest) -> bool:
        """Average the request's gradients that need it. False if this rank has given way instead.

        Raises:
            MismatchError: On every rank, if they differ in a way that no exchange can mend.
        """
        with self.lock, access_hooks.suspended():
            try:
                self._review(request)
                while (decision := self._sync(request)) is not None:
                    if decision.may_leave:
                        return True
            except Error:
                self._abort()
                raise
            self._dissolve_cohorts()
            for gradient in self._sent:
                gradient.recall()
            return False

    def _review(self, request: SyncRequest) -> None:
        """Catch up with what the script has done to the gradients."""
        for cohort in self._live_cohorts():
            if cohort.phase is Phase.IDLE and _is_compared(cohort, request):
                cohort.dissolve()  # Its gradients are not from a pass.
            cohort.review()
        if request.point != SyncPoint.END_OF_BACKWARD:
            separate_shared_tensors(request.gradients)
        gradients = {*request.gradients, *self._sent}
        for gradient in gradients:
            if gradient.sent and gradient.replaced:
                self.take_back(gradient)
        for gradient in gradients:
            if gradient.local or gradient.policy.sums:
                gradient.review()

    def _sync(self, request: SyncRequest) -> Decision | None:
        """Take part in one sync and carry out its decision. None if this rank has given way."""
        due = self._send_due(request)
        compared = self._to_compare(request)
        own = self._own_state(request, due, compared)
        if (extremes := sync_state.exchange(own, self._ranks, request.may_give_way)) is None:
            return None
        least, most = extremes
        decision = decide(least, most, request.point, request.comparison)
        is_usual = decision.may_leave and least.point == most.point and not decision.attempt
        if (decision.merges_due or not is_usual) and self._live_cohorts():
            self._dissolve_cohorts()
            self._review(request)
            due, compared = self._send_due(request), self._to_compare(request)
        if decision.mismatch is not None:
            # A slower rank has yet to withdraw its gradients, which the next pass must not meet.
            self._attempt_after_abort = decision.attempt + 1
            raise MismatchError(self._explain(decision.mismatch, least, most))
        if decision.merges_due:
            due = sync_state.merge_due(due, len(self._names), self._ranks)
            for bucket in self._shared_buckets():
                self.take_back(next(iter(bucket.gradients)))
        if due:
            self.sends_alone = decision.merges_due
        self._outbox.is_recorded_anywhere = bool(most.records_timeline)
        self._outbox.note_places(least.places, most.places)
        self._check_edits(decision, due, compared)

        self._attempt = decision.attempt
        in_flight = request.gradients if decision.may_leave and request.leave_in_flight else ()
        is_late = decision.is_late and not request.has_own_values
        for cohort in self._live_cohorts():
            cohort.end_sync(decision.is_agreed and _is_compared(cohort, request))
        for gradient in self._exchange(due, request.root_rank, set(in_flight)):
            gradient.late |= is_late

        if decision.resends_edited:
            for gradient in compared:
                gradient.local |= gradient.serial not in due
        if decision.is_agreed:
            for gradient in compared:
                if not gradient.sent:
                    gradient.agree()
            for gradient in request.gradients:
                gradient.late = False
        request.comparison, request.root_rank = decision.comparison, decision.root_rank
        request.weights_to_compare = decision.weights_to_compare
        return decision

    def _send_due(self, request: SyncRequest) -> dict[int, int]:
        """Send the local gradients. Returns the layouts of all that are due, by serial number.

        A sparse one is sent only after the sync, since another rank's may be dense.
        """
        due = {}
        for gradient in request.gradients:
            if gradient.local and not gradient.sent:
                due[gradient.serial] = layout = gradient.layout
                if layout == DENSE:
                    self.send(gradient, layout, request.root_rank)
        self._outbox.flush()
        return due | {gradient.serial: DENSE for gradient in self._sent if gradient.sent}

    def _shared_buckets(self) -> list[Bucket]:
        """The buckets in flight that hold several gradients."""
        exchanges = {gradient.pending for gradient in self._sent}
        exchanges.update(cohort.bucket for cohort in self._cohorts)
        return [one for one in exchanges if isinstance(one, Bucket) and len(one.gradients) > 1]

    @staticmethod
    def _to_compare(request: SyncRequest) -> list[Gradient]:
        """The gradients outside cohorts of whose values this rank brings a digest."""
        gradients = request.gradients
        if request.comparison is Comparison.NONE or request.point < SyncPoint.SYNCHRONIZE:
            return []
        if request.comparison is Comparison.ALL:
            return [g for g in gradients if g.tensor is not None and not (g.sent or g.local)]
        return [g for g in gradients if not g.is_in_cohort and g.may_be_edited]

    def _own_state(
        self, request: SyncRequest, due: dict[int, int], compared: list[Gradient]
    ) -> RankSyncState:
        values = {g.serial: tensor for g in compared if (tensor := g.tensor) is not None}
        reworked = any(g.reworked for g in compared if g not in request.may_be_reworked)
        layouts, cohorts = sync_state.table_of(due, len(self._names)), self._live_cohorts()
        for cohort in cohorts:
            if cohort.phase is Phase.SENT:
                layouts[cohort.serials] = DENSE
            elif _is_compared(cohort, request):
                values |= cohort.edited
                reworked |= cohort.reworked and cohort.gradients[0] not in request.may_be_reworked
        living = filter(None, [reference() for reference in self._gradients.valuerefs()])
        single = filterfalse(attrgetter("is_in_cohort"), living)
        edits = chain(*(cohort.edits for cohort in cohorts), map(attrgetter("edit"), single))
        serials = sorted(values)
        buckets = sorted(bucket.name for bucket in self._shared_buckets())
        late = any(map(attrgetter("late"), request.gradients))
        grown = [gradient for gradient in request.gradients if gradient.local and gradient.sent]
        return RankSyncState(
            point=request.point,
            steps=self.count_steps(),
            parameters_digest=self._parameters_digest,
            parameter_count=len(self._names),
            optimizer=request.optimizer,
            due_digest=sync_state.digest(layouts.tobytes() + repr(buckets).encode()),
            resend_needed=bool(grown),
            attempt=self._attempt,
            dropped_after_average=self._dropped_after_average,
            edit=greatest_edit(edits),
            edited_digest=digest_of_values(
                map(values.get, serials), bool(self._outbox.uses_devices)
            )
            ^ sync_state.digest(np.array(serials, np.int64).tobytes()),
            late=late,
            rank_unless_late=basics.size() if late else basics.rank(),
            reworked=reworked,
            sums_edited=any(gradient.policy.sums and gradient.current for gradient in compared),
            weights_digest=request.weights_digest,
            asks_for_all_weights=request.asks_for_all_weights,
            records_timeline=job.timeline.is_recording,
            places=self._outbox.places,
        )

    def _explain(self, mismatch: Mismatch, least: RankSyncState, most: RankSyncState) -> str:
        if mismatch is Mismatch.PARAMETERS:
            last_name = next(reversed(self._names), "")
            return (
                "The ranks' optimizers differ in the number, names or shapes of their parameters. "
                f'Rank {basics.rank()} has {len(self._names)}, up to "{last_name}", and the ranks '
                f"have {least.parameter_count} to {most.parameter_count}. Every rank must wrap the "
                "same optimizers, in the same order."
            )
        if mismatch is Mismatch.STEPS:
            return (
                f"The ranks have taken {least.steps} to {most.steps} steps, so their weights "
                f"differ. Rank {basics.rank()} has taken {self._steps}."
            )
        return _MESSAGES[mismatch]

    def _check_edits(
        self, decision: Decision, due: dict[int, int], compared: list[Gradient]
    ) -> None:
        """Raise the mismatches that depend on more than the sync states."""
        if due and decision.mismatch_if_due is not None:
            raise MismatchError(_MESSAGES[decision.mismatch_if_due])
        if due and decision.checks_averages and self._averages_differ():
            raise MismatchError(_MESSAGES[Mismatch.EDITED_BEFORE_PASS])
        if decision.mismatch_if_far_apart is not None and self._are_far_apart(compared):
            raise MismatchError(_MESSAGES[decision.mismatch_if_far_apart])

    def _averages_differ(self) -> bool:
        """Whether some ranks have added to another average than the others have by now."""
        checksums = [(math.nan, 0.0)] * (2 * len(self._names))
        for serial, gradient in self._gradients.items():
            before, after = map(read_checksum, gradient.checksums)
            checksums[2 * serial : 2 * serial + 2] = (before, 0.0), (after, 0.0)
        differ = sync_state.find_differences(checksums, self._ranks)
        return bool(differ.reshape(-1, 2).all(axis=1).any())

    def _are_far_apart(self, gradients: list[Gradient]) -> bool:
        """Whether they differ by more than two processors' roundings of the same edit."""
        fingerprints: list[tuple[float, float]] = [(math.nan, 0.0)] * len(self._names)
        for gradient in gradients:
            if (tensor := gradient.tensor) is not None:
                epsilon = torch.finfo(tensor.dtype).eps
                fingerprints[gradient.serial] = drift.fingerprint(sample_of(tensor), epsilon)
        return bool(sync_state.find_differences(fingerprints, self._ranks).any())

    def _exchange(
        self, due: dict[int, int], root_rank: int | None, left_in_flight: set[Gradient]
    ) -> list[Gradient]:
        """Send those due gradients that are not sent yet, wait for all, and return them."""
        gradients = []
        for serial, layout in sorted(due.items()):
            if (gradient := self._gradients.get(serial)) is None:
                raise MismatchError(
                    f"Other ranks still train parameters that rank {basics.rank()} has deleted."
                )
            gradients.append(gradient)
            if gradient.attempt != self._attempt:
                gradient.recall()
            if not gradient.sent:  # A parameter that this rank has not used counts as zero.
                # Other ranks may have sent it already, and then they have sent it alone.
                self._outbox.send(gradient, layout, root_rank, self._attempt, alone=True)
                self._sent.add(gradient)
        for gradient in gradients:
            if gradient not in left_in_flight:
                gradient.receive()
        self._end_sync()
        return gradients

    def _abort(self) -> None:
        """After an error, take everything back, so that the script can redo the step."""
        self._dissolve_cohorts()
        for gradient in self._sent:
            with suppress(Error):
                gradient.recall()
            gradient.sent = gradient.compressed = False
        self._end_sync()
        self._attempt, self._attempt_after_abort = self._attempt_after_abort, 0

    def _end_sync(self) -> None:
        self._sent.clear()
        self._outbox.places = 0
        self._attempt, self._dropped_after_average = 0, False


class _ConsensusByGroup(Component):
    """A generation's GradientConsensus for each set of ranks."""

    def __init__(self) -> None:
        self.by_group: dict[GroupState, GradientConsensus] = {}

    def close(self) -> None:
        for consensus in self.by_group.values():
            consensus.is_open = False


def consensus_of(process_set: ProcessSet) -> GradientConsensus:
    """The one GradientConsensus of these ranks in this generation."""
    group, by_group = group_state(process_set), job.generation.component(_ConsensusByGroup).by_group
    if group not in by_group:
        by_group[group] = GradientConsensus(process_set)
    return by_group[group]
