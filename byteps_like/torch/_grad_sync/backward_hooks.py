"""Autograd's hooks on each parameter, which send its gradient and report to its averager."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..._errors import UsageError
from ..._job.components import Component
from ..._job.state import job
from ..._ops.calls import is_lossy
from .. import _internals
from .._internals import accumulation_hooks_of, current_pass, gradient_hooks_of
from . import access_hooks
from .cohort import Cohort, Phase, may_join
from .consensus import GradientConsensus, SyncRequest
from .enrolment import ParameterEntry
from .gradient import DENSE, Gradient, PendingAverage, Policy
from .sync_state import SyncPoint


class PassListener(Protocol):
    """What the hooks need of an `Averager`, which explains these members."""

    policy: Policy
    consensus: GradientConsensus | None
    has_steps: bool
    paused: bool
    is_under_ddp_join: bool
    listed: list[Gradient]
    cohorts: list[Cohort]

    @property
    def gradients(self) -> list[Gradient]: ...
    @property
    def is_due(self) -> bool: ...
    @property
    def turn(self) -> tuple[int, int]: ...
    def note_backward(self) -> None: ...
    def end_pass(self) -> bool: ...
    def expect_manual_gradients(self) -> None: ...
    def set_access_hooks(self) -> None: ...
    def settle_and_compare(self, request: SyncRequest) -> bool: ...
    def conclude(self, settled: bool) -> None: ...


@dataclass
class _DdpPass:
    """The backward pass that follows a forward pass through stock DDP."""

    averages: bool  # False under no_sync().
    is_over: bool = False


# Hooks belong to their parameter, and outlast any job. A table by id stands in for an attribute of
# the parameter, which would be pickled with it.
hooks_by_parameter_id: weakref.WeakValueDictionary[int, BackwardHooks]
hooks_by_parameter_id = weakref.WeakValueDictionary()


class BackwardHooks:
    """The two hooks of one parameter, which keeps this object alive. Autograd's threads run them.

    Attributes:
        entry: The record of the parameter's name and serial number.
        averagers: Those that have the parameter. The hooks serve the last one that lives.
        cohort: The cohort of its gradient, if that has one. It may have been dissolved.
        is_scripted: Whether a TorchScript module reads the parameter, past any access hook.
    """

    def __init__(
        self,
        parameter: torch.Tensor,
        entry: ParameterEntry,
        consensus: GradientConsensus,
        policy: Policy,
    ) -> None:
        self.entry, self.consensus = entry, consensus
        self._gradient = consensus.track(parameter, entry.reserved, policy)
        self.averagers: list[weakref.ref[PassListener]] = []
        self.cohort: Cohort | None = None
        self.is_scripted = False
        self.ddp_pass = _DdpPass(averages=False, is_over=True)
        self.finalizer = weakref.finalize(parameter, access_hooks.forget, id(parameter))
        self._pass = job.component(_RunningPass)
        # Frozen and lazy parameters get the hooks too, since they may come to be trained.
        with access_hooks.suspended(), torch.inference_mode(False):
            trained = parameter.requires_grad
            parameter.requires_grad = True
            self._handles = [
                parameter.register_hook(
                    torch.utils.hooks.unserializable_hook(functools.partial(self._before_adding))
                ),
                parameter.register_post_accumulate_grad_hook(self._after_adding),
            ]
            parameter.requires_grad = trained
            # Our second hook goes first, so that the script's own hooks find the access hooks set.
            others = accumulation_hooks_of(parameter)
            for key in list(others)[:-1]:
                others[key] = others.pop(key)
            # All hooks of either kind. They refer to this object, which must go with its parameter.
            self._earlier: Any = weakref.proxy(gradient_hooks_of(parameter))
            self._later: Any = weakref.proxy(others)

    def remove(self) -> None:
        self.finalizer.detach()
        for handle in self._handles:
            handle.remove()

    @property
    def gradient(self) -> Gradient:
        """The parameter's Gradient, with its true state. So this dissolves its cohort."""
        if self.cohort is not None:
            with self.consensus.lock:
                self.cohort.dissolve()
                self.cohort = None
        return self._gradient

    @property
    def averager(self) -> PassListener | None:
        """The averager that the hooks serve: one inside `no_sync()`, or else the latest."""
        if len(self.averagers) == 1:  # A short cut for the usual case, since each hook asks.
            return self.averagers[0]() if self.consensus.is_open else None
        living = [averager for held in self.averagers if (averager := held()) is not None]
        if not living or not self.consensus.is_open:
            return None
        return next((averager for averager in living if averager.paused), living[-1])

    @property
    def are_undisturbed(self) -> bool:
        """Whether no second averager, no stock DDP and no hook of the script has the parameter."""
        counts = len(self.averagers), len(self._earlier), len(self._later)
        return counts == (1, 1, 1) and self.ddp_pass.is_over

    def _before_adding(self, added: torch.Tensor | None) -> torch.Tensor | None:
        if added is None:
            return None
        if (
            (cohort := self.cohort) is not None
            and len(self._earlier) == len(self._later) == 1  # The script's hooks may do anything.
            and (cohort.pass_number == current_pass() or self._begin_pass(cohort))
        ):
            return None
        if (averager := self.averager) is None:
            return None
        with self.consensus.lock, access_hooks.suspended():
            gradient = self.gradient
            self._pass.note_gradient(averager)
            if gradient.sent:
                self.consensus.take_back(gradient)
            return gradient.before_adding(added)

    def _begin_pass(self, cohort: Cohort) -> bool:
        """Have the cohort follow the running pass, if that is a usual one."""
        with self.consensus.lock, access_hooks.suspended():
            averager = self.averager
            if averager is None or not averager.is_due or not cohort.begin_pass(current_pass()):
                return False
            self._pass.note_cohort(averager, cohort)
            return True

    def _after_adding(self, parameter: torch.Tensor) -> None:
        with self.consensus.lock:
            if (cohort := self.cohort) is not None and cohort.pass_number == current_pass():
                tensor = parameter.grad  # It has no access hook while it is in a cohort.
                if tensor is not None and cohort.note_addition(self._gradient, tensor):
                    self.consensus.send_cohort(cohort)
                return
        with self.consensus.lock, access_hooks.suspended():
            if (averager := self.averager) is None or access_hooks.plain_grad(parameter) is None:
                return
            gradient = self.gradient
            gradient.after_adding()
            if not self.ddp_pass.is_over:
                gradient.local = not self.ddp_pass.averages
                self._pass.note_ddp_addition(averager, self)
                return
            gradient.additions += 1
            self._pass.note_addition(averager, self)
            ready = gradient.additions >= gradient.usual_additions and not gradient.sent
            if ready and averager.is_due and gradient.layout == DENSE:
                self.consensus.send(gradient)
            if len(self._later) > 1:  # The script's own may read `grad`.
                averager.set_access_hooks()
            # Our first hook goes last, since the script's own hooks change what is added.
            if len(self._earlier) > 1:
                self._earlier[self._handles[0].id] = self._earlier.pop(self._handles[0].id)


class _RunningPass(Component):
    """What the running backward pass has reached so far, together with the passes inside it."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._computed: set[PassListener] = set()
        self._added: dict[PassListener, list[BackwardHooks]] = {}
        self._added_under_ddp: dict[PassListener, list[BackwardHooks]] = {}
        # Each with its dict `added`, which keeps its entries even if the cohort is dissolved.
        self._cohorts: list[tuple[PassListener, Cohort, dict[Gradient, torch.Tensor]]] = []

    def note_gradient(self, averager: PassListener) -> None:
        """Note that a gradient has been computed. torch.autograd.grad() adds it to no `grad`."""
        if (number := current_pass()) not in self._numbers:
            self._numbers.add(number)
            _internals.at_end_of_pass(self._end)
        self._computed.add(averager)

    def note_cohort(self, averager: PassListener, cohort: Cohort) -> None:
        """Note that the first gradient of a cohort has been computed."""
        self.note_gradient(averager)
        self._cohorts.append((averager, cohort, cohort.added))

    def note_addition(self, averager: PassListener, hooks: BackwardHooks) -> None:
        self._added.setdefault(averager, []).append(hooks)

    def note_ddp_addition(self, averager: PassListener, hooks: BackwardHooks) -> None:
        self._added_under_ddp.setdefault(averager, []).append(hooks)

    def _end(self) -> None:
        added, self._added, self._numbers = self._added, {}, set()
        reached = {hooks.gradient for all_hooks in added.values() for hooks in all_hooks}
        while self._cohorts:
            averager, cohort, added_in_cohort = self._cohorts.pop()
            if added_in_cohort:
                added.setdefault(averager, [])
            if cohort.phase is Phase.ADDING:  # The pass has left out some of its gradients.
                cohort.dissolve()
            if cohort.phase is Phase.DISSOLVED:
                for gradient in added_in_cohort:
                    gradient.additions += 1
                    reached.add(gradient)
        for gradient in reached:
            gradient.usual_additions, gradient.additions = gradient.additions, 0
        only_computed, self._computed = self._computed - added.keys(), set()
        while self._added_under_ddp:
            _end_ddp_pass(*self._added_under_ddp.popitem())
        for averager in only_computed:
            averager.expect_manual_gradients()
        waiting: dict[GradientConsensus, list[PassListener]] = {}
        for averager in added:
            if averager.end_pass() and averager.consensus is not None:
                waiting.setdefault(averager.consensus, []).append(averager)
        # All ranks take their process sets in the same order, or they would wait for each other.
        for consensus in sorted(
            waiting, key=lambda each: waiting[each][0].policy.process_set.ranks
        ):
            buckets = {averager: _by_bucket(added[averager]) for averager in waiting[consensus]}
            if _wait_for_averages(consensus, waiting[consensus]) and not consensus.sends_alone:
                for averager, of_averager in buckets.items():
                    _form_cohorts(consensus, averager, of_averager)


def _by_bucket(all_hooks: list[BackwardHooks]) -> list[list[BackwardHooks]]:
    """For each bucket of several gradients, those of these hooks that have sent one of them."""
    by_exchange: dict[PendingAverage | None, list[BackwardHooks]] = {}
    for hooks in dict.fromkeys(all_hooks):
        by_exchange.setdefault(hooks.gradient.pending, []).append(hooks)
    return [group for pending, group in by_exchange.items() if pending and len(group) > 1]


def _form_cohorts(
    consensus: GradientConsensus, averager: PassListener, buckets: list[list[BackwardHooks]]
) -> None:
    """Expect the next pass to fill these buckets again, now that they have been averaged."""
    averager.cohorts = [each for each in averager.cohorts if each.phase is not Phase.DISSOLVED]
    with consensus.lock, access_hooks.suspended():
        for group in buckets:
            gradients = [hooks.gradient for hooks in group]
            if all(hooks.are_undisturbed for hooks in group) and all(map(may_join, gradients)):
                averager.cohorts.append(cohort := consensus.form_cohort(gradients))
                for hooks in group:
                    hooks.cohort = cohort


def _end_ddp_pass(averager: PassListener, all_hooks: list[BackwardHooks]) -> None:
    averager.note_backward()
    for hooks in all_hooks:
        hooks.ddp_pass.is_over = True
    # Gradients that DDP has left local get a guard, and no access hook. A hook would hang a rank
    # that logs them while the others wait in DDP's library.
    for gradient in averager.gradients:
        if gradient.local and gradient.by_ddp:
            gradient.guard()


def _wait_for_averages(consensus: GradientConsensus, averagers: list[PassListener]) -> bool:
    """Settle the gradients of one process set's averagers. False if this rank has given way."""
    gradients = [gradient for averager in averagers for gradient in averager.listed]
    modules = [averager for averager in averagers if not averager.has_steps]
    request = SyncRequest(SyncPoint.END_OF_BACKWARD, gradients, may_give_way=not modules)
    if modules:  # No step() will compare the weights of a wrapped module, so they take turns here.
        settled = min(modules, key=lambda module: module.turn).settle_and_compare(request)
    else:
        settled = consensus.settle(request)
    for averager in averagers:
        averager.conclude(settled)
    return settled


def leave_to_ddp(parameters: Iterable[torch.Tensor], averages: bool, is_under_join: bool) -> None:
    """Note that the next backward pass is stock DDP's, which `averages` outside no_sync()."""
    ddp_pass = _DdpPass(averages)
    for parameter in parameters:
        hooks = hooks_by_parameter_id.get(id(parameter))
        if hooks is None or (averager := hooks.averager) is None:
            continue
        if is_lossy(hooks.gradient.policy.compression):
            raise UsageError(
                "PyTorch's DistributedDataParallel averages this model's gradients, so the "
                "optimizer's compressor would never see them. Remove one of the two."
            )
        averager.is_under_ddp_join = is_under_join
        # Once DDP expects a pass, it averages the next one whatever forward passes come between.
        if hooks.ddp_pass.is_over or not hooks.ddp_pass.averages:
            hooks.ddp_pass = ddp_pass
        hooks.gradient.leave_to_ddp(hooks.ddp_pass.averages)


@contextmanager
def detached(parameter: torch.Tensor) -> Iterator[None]:
    """Let `swap_tensors` exchange the parameter's C++ tensor in this block, and keep its hooks."""
    hooks = hooks_by_parameter_id.get(id(parameter))
    if hooks is None:
        yield
        return
    access_hooks.fire_value_hook(parameter)
    access_hooks.clear(parameter)
    hooks.finalizer.detach()
    hooks.gradient.release()
    try:
        yield
    finally:
        hooks.gradient.hold(parameter)
        hooks.finalizer = weakref.finalize(parameter, access_hooks.forget, id(parameter))
        _internals.register_hooks_again(parameter)
