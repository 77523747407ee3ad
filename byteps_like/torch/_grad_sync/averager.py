"""The averager, which follows an optimizer or a wrapped module through its passes and steps.

Each gradient is sent as soon as it is due, and backward() returns when all are averaged. Where they
are not, as after a pass that only accumulates, reading a `grad` fires an access hook that averages
them first.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter, is_
from typing import Any

import torch

from ..._errors import MismatchError, UsageError
from ..._job.state import job
from ..._ops import operations
from ..._ops.calls import check_passes, is_lossy, trains_alone
from .._internals import base_of, is_sharded
from .._placeholder import Placeholder
from . import access_hooks
from .backward_hooks import BackwardHooks, hooks_by_parameter_id
from .cohort import Cohort, Phase
from .consensus import GradientConsensus, SyncRequest, consensus_of
from .drift import DriftCheck, Rate
from .enrolment import AveragerEntry, Enrolments, ParameterEntry
from .gradient import Gradient, Policy, separate_shared_tensors
from .gradient_access import GradientAccessHooks
from .manual_gradients import ManualGradients, check_none_was_missed
from .sync_state import SyncPoint


def name_parameters(named_parameters: Iterable[Any]) -> dict[torch.Tensor, str]:
    """Check a script's `named_parameters`, and return the name of each parameter."""
    named = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in named):
        raise UsageError(
            "named_parameters must hold (name, parameter) pairs, as model.named_parameters() does."
        )
    repeated = [name for name, count in Counter(name for name, _ in named).items() if count > 1]
    if repeated:
        raise UsageError(f"named_parameters has these names more than once: {repeated}.")
    return {parameter: name for name, parameter in named}


def _can_have_gradient(parameter: torch.Tensor) -> bool:
    if type(parameter) is Placeholder:  # A table's gradient goes its own way.
        return False
    return parameter.is_floating_point() or parameter.is_complex()


def has_view_for_gradient(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether some `grad` is a view, which the script can read through its buffer unnoticed."""
    with access_hooks.suspended():
        for tensor in map(access_hooks.plain_grad, parameters):
            if tensor is not None and base_of(tensor) is not None:
                return True
    return False


class Averager:
    """Averages the gradients of one optimizer or wrapped module.

    The script's thread calls it, and so do autograd's threads while that one is in backward().

    Args:
        names: The model's parameters with their names. It may hold more than are watched.
        policy: How the gradients are exchanged.
        has_steps: Whether every rank calls `settle` in each step, as an optimizer does. Otherwise
            all ranks must run the same backward passes.
        waits: If false, backward() returns with the gradients in flight.
        ranks_may_differ: Turns off the check that all ranks have the same weights.

    Attributes:
        consensus: None while this rank trains alone.
        listed: As `gradients`, but those in cohorts stay there, and so may look idle.
        cohorts: Those of its gradients. Some may have been dissolved.
        paused: Whether the script is inside `no_sync()`.
        is_under_ddp_join: Whether this step is inside stock DDP's `join()`. A rank that has joined
            takes no more steps, so no rank may wait for the others in its own.
    """

    def __init__(
        self,
        names: dict[torch.Tensor, str],
        policy: Policy,
        has_steps: bool,
        waits: bool = True,
        ranks_may_differ: bool = False,
    ) -> None:
        self.policy, self.has_steps, self._waits = policy, has_steps, waits
        self.consensus: GradientConsensus | None = None
        self.paused = self.is_under_ddp_join = False
        self.listed: list[Gradient] = []
        self.cohorts: list[Cohort] = []
        self._names = names
        self._watched: dict[torch.Tensor, None] = {}
        self._of_integers: list[torch.Tensor] = []  # Watched, in case their type changes.
        self._hooks: dict[torch.Tensor, BackwardHooks] = {}
        self._entry = AveragerEntry(
            policy.process_set,
            weakref.WeakMethod(self._restart),
            is_replayed_if_dropped=not job.is_in_elastic_function,
        )
        self._optimizer_id = 0  # What the sync state calls this optimizer.
        self._passes, self._passes_per_step = 0, 1
        self._has_run_backward = False  # Since the last step.
        self._manual: ManualGradients | None = None
        self._access_hooks = GradientAccessHooks(self._on_reading)
        self._gave_way_at: int | None = None  # The count of this rank's operations at that moment.
        self._unoptimized: _UnoptimizedParameters | None = None
        self._drift = None if ranks_may_differ else DriftCheck(policy.process_set)

    @property
    def gradients(self) -> list[Gradient]:
        """Those of the watched parameters, with their true states. So this dissolves cohorts."""
        return [hooks.gradient for hooks in self._hooks.values()]

    @property
    def turn(self) -> tuple[int, int]:
        """Of several wrapped modules, that with the lowest has its weights compared next."""
        return sys.maxsize if self._drift is None else self._drift.turn, self._entry.number

    def set_passes_per_step(self, passes: int) -> None:
        check_passes(passes)
        self._passes_per_step = passes

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Average these parameters' gradients from now on, and no others."""
        ranks = self.policy.process_set
        consensus = None if trains_alone(ranks, self.policy.compression) else consensus_of(ranks)
        is_new = consensus is not self.consensus or not self._entry.is_recorded
        parameters = list(parameters)
        is_same = len(parameters) == len(self._watched) and all(map(is_, parameters, self._watched))
        if is_same and not is_new and not any(map(_can_have_gradient, self._of_integers)):
            return
        for cohort in self.cohorts:
            cohort.dissolve()
        if is_new:
            self.clear_access_hooks()
            if self._unoptimized is not None:
                self._unoptimized.clear_access_hooks()
            self.consensus, self._hooks, self.listed, self._unoptimized = consensus, {}, [], None
            self._enrol()
        watched = self._watched = dict.fromkeys(parameters)
        for parameter in watched:
            if type(parameter) is Placeholder:
                parameter.table.is_summed = self.policy.sums
                if parameter.requires_grad:
                    parameter.table.check_all_train(ranks)
        if consensus is None:
            return
        known = len(self._hooks)
        for index, parameter in enumerate(watched):
            if parameter not in self._hooks and _can_have_gradient(parameter):
                self._adopt(parameter, index, consensus)
        self._of_integers = [each for each in watched if not _can_have_gradient(each)]
        removed = [parameter for parameter in self._hooks if parameter not in watched]
        has_changed = len(self._hooks) != known or bool(removed)
        for parameter in removed:
            access_hooks.clear_gradient_hook(parameter)
            self._names.pop(parameter, None)
            hooks = self._hooks.pop(parameter)
            hooks.averagers = [held for held in hooks.averagers if held() is not self]
        self.listed = self.gradients
        if is_new or has_changed:
            # Not its number, since a survivor of a resize may have wrapped the same parameters
            # more often than a newcomer has.
            self._optimizer_id = 1 + min(
                (gradient.serial for gradient in self.gradients), default=0
            )
        self._watch_unoptimized()

    def _enrol(self) -> None:
        job.component(Enrolments).add_averager(self._entry, self.consensus)

    def _restart(self) -> None:
        """Go on in a new generation, as if this averager had been made there."""
        self._passes = 0
        self._gave_way_at = self._manual = None
        self.watch(self._watched)

    def _watch_unoptimized(self) -> None:
        if self._unoptimized is None:
            names = {p: name for p, name in self._names.items() if p not in self._watched}
            self._unoptimized = _UnoptimizedParameters(names, self)

    def _adopt(self, parameter: torch.Tensor, index: int, consensus: GradientConsensus) -> None:
        """Take on a parameter. Averagers of the same ranks share its hooks and its Gradient."""
        if is_sharded(parameter):
            raise UsageError("A sharded model averages its own gradients. Use a plain optimizer.")
        hooks = hooks_by_parameter_id.get(id(parameter))
        if hooks is None or hooks.consensus is not consensus:
            if hooks is not None:
                hooks.remove()
            if hooks is not None and hooks.entry.consensus is consensus:  # It has been replayed.
                entry = hooks.entry
            else:
                name = self._names.get(parameter, f"parameter#{index}")
                shape = None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
                entry = ParameterEntry(self._entry, name, shape)
                job.component(Enrolments).add_parameter(entry)
            hooks = BackwardHooks(parameter, entry, consensus, self.policy)
        self._hooks[parameter] = hooks_by_parameter_id[id(parameter)] = hooks
        hooks.averagers = [held for held in hooks.averagers if held() is not None]
        self._claim(hooks, index)

    def _claim(self, hooks: BackwardHooks, index: int) -> None:
        """Have the parameter's hooks serve this averager."""
        hooks.averagers.append(weakref.ref(self))
        hooks.gradient.policy = self.policy
        hooks.gradient.priority = -index  # The next forward pass needs the first ones first.

    def _take_over(self, is_stepping: bool) -> None:
        """Claim the parameters back, if another optimizer has had them in the meantime."""
        own = self.policy
        if set(map(attrgetter("policy"), self.listed)) == {own}:
            return
        for index, hooks in enumerate(self._hooks.values()):
            gradient, other = hooks.gradient, hooks.gradient.policy
            if other is own or not (hooks.averager or self).has_steps:
                continue
            is_alike = other.sums == own.sums and other.compression == own.compression
            has_begun = gradient.local or gradient.sent or gradient.current
            if is_stepping and has_begun and not is_alike:
                raise UsageError(
                    f'"{gradient.name}" was exchanged for another optimizer, with another op or '
                    "compression. Give both the same, or call this optimizer's zero_grad() before "
                    "the backward pass."
                )
            hooks.averagers = [held for held in hooks.averagers if held() is not self]
            self._claim(hooks, index)

    @property
    def is_due(self) -> bool:
        """Whether the pass that is running sends the gradients."""
        return not self.paused and self._passes + 1 >= self._passes_per_step

    def end_pass(self) -> bool:
        """Note the end of a pass. Returns whether backward() must wait for the averages."""
        if self.paused:
            return False
        due, self._gave_way_at = self.is_due, None
        self._passes = 0 if due else self._passes + 1
        self.note_backward()
        if due and (self._waits or has_view_for_gradient(self._hooks)):
            return True
        if self.consensus is not None:
            self.consensus.flush()
        self.set_access_hooks()
        with access_hooks.suspended():
            for gradient in self.gradients:
                if gradient.local:
                    gradient.guard_if_aliased()
        return False

    def note_backward(self) -> None:
        """Note that this step has had a backward pass, so its gradients are not made by hand."""
        self._has_run_backward = True
        if self._manual is not None:
            self._manual = None
            self.clear_access_hooks()

    def expect_manual_gradients(self) -> None:
        """Note that torch.autograd.grad() is returning, so the script may now assign `grad`."""
        if self.has_steps and not self._has_run_backward:
            self._manual = self._manual or ManualGradients()
            self._manual.note_new_values(self.gradients)
            self.set_access_hooks()

    def conclude(self, settled: bool) -> None:
        """Follow up on a request for the averages, which has either `settled` or given way."""
        self.clear_access_hooks()
        if not settled:
            self._gave_way_at = operations.started()
            for gradient in self.gradients:
                if gradient.local:
                    gradient.guard(by_value=True)
            self.set_access_hooks()
        elif not self.has_steps:
            self._allow_compression()

    def _allow_compression(self) -> None:
        """A step is over, so let the compressor see each gradient again."""
        if is_lossy(self.policy.compression):
            others = self._unoptimized.gradients if self._unoptimized else []
            for gradient in self.gradients + others:
                gradient.compressed = False

    def set_access_hooks(self) -> None:
        """Have the gradients averaged as soon as the script reads one."""
        if not (self._access_hooks.are_set or self.paused):
            own = [hooks.gradient for hooks in self._hooks.values() if hooks.averager is self]
            self._access_hooks.set(own, also_on_tensors=self._manual is None)

    def clear_access_hooks(self) -> None:
        self._access_hooks.clear()

    def _on_reading(self, parameter: torch.Tensor | None) -> None:
        """An access hook has fired. None means that the script uses a tensor that it has kept."""
        if access_hooks.is_dropping():
            self._drop([] if parameter is None else [self._hooks[parameter].gradient])
        elif self.consensus is None or not self.consensus.is_open:
            self.clear_access_hooks()
        elif self._manual is not None and parameter is not None:
            if self._manual.needs_average(self._hooks[parameter].gradient):
                self._average_manual(self._manual, self.consensus)
        # Until this rank has started another operation, those that it gave way to still wait.
        elif self._gave_way_at != operations.started():
            self.clear_access_hooks()
            request = SyncRequest(SyncPoint.READING, self.gradients, may_give_way=self.has_steps)
            self.conclude(self.consensus.settle(request))

    def _average_manual(self, manual: ManualGradients, consensus: GradientConsensus) -> None:
        """Average the gradients that the script has assigned."""
        gradients, lacking = self.gradients, manual.lacking()
        separate_shared_tensors(gradients)
        own = [gradient for gradient in gradients if gradient.may_be_edited]
        if self.policy.sums and any(gradient.current for gradient in own):
            return  # A sum cannot be taken again. step() finds out whether that is needed.
        for gradient in own:
            gradient.take_as_own(manual.checksums_of_averages.get(gradient, math.nan))
        if not consensus.settle(SyncRequest(SyncPoint.READING, gradients, may_give_way=True)):
            self._manual = None
            self.conclude(settled=False)
            return
        check_none_was_missed(lacking)
        manual.note_averages(own)

    def settle(
        self,
        point: SyncPoint,
        leave_in_flight: bool = False,
        learning_rates: Sequence[Rate] = (),
        is_asked_for: bool = False,
    ) -> None:
        """Wait for every rank, and average what is left.

        Args:
            point: SYNCHRONIZE or STEP.
            leave_in_flight: Return as soon as the last exchange has begun.
            learning_rates: The optimizer's, which must be the same on all ranks.
            is_asked_for: The script has called synchronize(), and so vouches for its own edits.
        """
        self.clear_access_hooks()
        manual, self._manual = self._manual, None
        if self.consensus is None or self.is_under_ddp_join:
            return
        self._take_over(is_stepping=True)
        request = SyncRequest(
            point, self.listed, self._optimizer_id, leave_in_flight=leave_in_flight
        )
        if manual is not None:
            request.has_own_values, request.may_be_reworked = True, manual.read
        if is_asked_for:
            request.may_be_reworked = set(request.gradients)
        # synchronize() compares the weights too, since under skip_synchronize() step() does not.
        # But it does not before the first pass, where the script may have yet to broadcast them.
        if point == SyncPoint.STEP or self._has_run_backward or manual:
            self.settle_and_compare(request, learning_rates)
        else:
            self.consensus.settle(request)
        if point == SyncPoint.SYNCHRONIZE:
            self._allow_compression()  # The step may be skipped.

    def settle_and_compare(self, request: SyncRequest, learning_rates: Sequence[Rate] = ()) -> bool:
        """As `GradientConsensus.settle`, but raise if the ranks' weights or rates differ."""
        assert self.consensus is not None
        if self._drift is None:
            return self.consensus.settle(request)
        request.optimizer, gradients = self._optimizer_id, self._compared()
        self._drift.prepare(request, gradients, learning_rates)
        settled = self.consensus.settle(request)
        try:
            self._drift.judge(request, gradients)
        except MismatchError:
            for gradient in gradients:
                if gradient.sent:  # No update will wait for what was left in flight.
                    gradient.receive()
            raise
        return settled

    def _compared(self) -> list[Gradient]:
        """The gradients whose parameters must be the same on all ranks."""
        return self.listed + (self._unoptimized.frozen if self._unoptimized else [])

    def discard(self) -> None:
        """Note that the script is about to clear the gradients."""
        if self._manual is None:
            self.clear_access_hooks()
        self._take_over(is_stepping=False)
        self._passes, self._has_run_backward = 0, False
        for cohort in self.cohorts:
            if cohort.phase in (Phase.ADDING, Phase.SENT):
                cohort.dissolve()
        self._drop(self.listed)

    def _drop(self, gradients: list[Gradient]) -> None:
        """Forget this rank's contributions to these gradients."""
        if self.consensus is not None and self.consensus.is_open:
            with self.consensus.lock, access_hooks.suspended():
                for gradient in gradients:
                    if gradient.sent:
                        self.consensus.take_back(gradient, dropping=True)
                for gradient in gradients:
                    gradient.local = False

    def count_step(self) -> None:
        """Note that the optimizer has stepped."""
        self._passes, self._has_run_backward, self._manual = 0, False, None
        if self.consensus is None:
            return
        self.consensus.count_steps(0 if self.is_under_ddp_join else 1)
        self.is_under_ddp_join = False
        with access_hooks.suspended():
            for cohort in self.cohorts:
                cohort.expire()
            for gradient in self.listed:
                if not gradient.is_in_cohort:
                    gradient.expire()
        self._allow_compression()
        if self._drift is not None:
            self._drift.note_step(self._compared())


class _UnoptimizedParameters(Averager):
    """A model's parameters that its optimizer lacks.

    Their gradients are averaged only if the script reads them, as when it clips the whole model.

    Attributes:
        frozen: The gradients of those parameters that need none. Only these must be equal on all
            ranks, since another optimizer may train the rest, even for each rank alone.
    """

    def __init__(self, names: dict[torch.Tensor, str], owner: Averager) -> None:
        super().__init__(names, owner.policy, owner.has_steps)
        self._entry = owner._entry
        self.set_passes_per_step(sys.maxsize)
        self.watch([p for p in names if not is_sharded(p)])
        self.frozen = [hooks.gradient for p, hooks in self._hooks.items() if not p.requires_grad]

    def _enrol(self) -> None:
        """It shares its owner's entry. After a resize, the owner makes a new one of these."""

    def expect_manual_gradients(self) -> None:
        """It does not wait for those, since it has no step that would end the wait."""

    def _watch_unoptimized(self) -> None:
        """It has none of its own."""

    def _adopt(self, parameter: torch.Tensor, index: int, consensus: GradientConsensus) -> None:
        """It leaves alone a parameter that another process set trains."""
        hooks = hooks_by_parameter_id.get(id(parameter))
        if hooks is None or hooks.entry.consensus in (None, consensus):
            super()._adopt(parameter, index, consensus)

    def _claim(self, hooks: BackwardHooks, index: int) -> None:
        """Any optimizer that has the parameter comes first."""
        hooks.averagers.insert(0, weakref.ref(self))
