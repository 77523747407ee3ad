"""Checks before each step that the ranks have the same weights and learning rates.

The sync state carries a digest of the rates and of a sample of one parameter, a different one each
time. Only if the digests differ do the ranks compare numbers, with a tolerance for rounding. They
compare all parameters at the first step, and whenever the script has changed parameters in place
differently than between the two steps before.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch

from ..._job.process_sets import ProcessSet, group_state
from ..._training import drift
from .._internals import version_of
from . import access_hooks
from .consensus import SyncRequest
from .decision import WeightsToCompare
from .gradient import Gradient
from .snapshot import sample_of

_HOW_TO_BROADCAST = (
    "Call broadcast_parameters(model.state_dict(), root_rank) and broadcast_optimizer_state() "
    "before the first step, after a join(), and after some ranks have loaded or changed weights."
)


class DriftCheck:
    """The check of one optimizer or wrapped module."""

    def __init__(self, ranks: ProcessSet) -> None:
        self.turn = 0  # Checks since the last join(), which all ranks count alike.
        self._ranks = ranks
        self._joins: object = None
        self._versions: list[int] = []  # Autograd's counts of changes, after the last step.
        self._usual_changes: object = None  # Those that the script made before the last check.
        self._changes: object = None  # Those that it has made before this check.
        self._rates: dict[str, float] = {}

    def prepare(
        self, request: SyncRequest, gradients: Sequence[Gradient], rates: Sequence[float]
    ) -> None:
        """Give the request a digest of the weights and rates, before its syncs."""
        group = group_state(self._ranks)
        if self._joins != (group, group.joins):
            self._joins, self.turn, self._usual_changes = (group, group.joins), 0, None
        if not gradients:
            return
        versions = zip(
            _versions_of(gradients) if self._versions else (), self._versions, strict=False
        )
        self._changes = len(gradients), [now - then for now, then in versions]
        self._rates = {f"the learning rate of group {i}": rate for i, rate in enumerate(rates)}
        sweep, index = divmod(self.turn, len(gradients))
        sample = sample_of(gradients[index].parameter, sweep)
        request.weights_digest = 1 + zlib.crc32(sample.tobytes() + repr(rates).encode())
        request.asks_for_all_weights = self._changes != self._usual_changes

    def judge(self, request: SyncRequest, gradients: Sequence[Gradient]) -> None:
        """After the syncs, raise MismatchError on every rank if the ranks really differ."""
        if request.weights_to_compare == WeightsToCompare.UNKNOWN:
            return
        sweep, index = divmod(self.turn, len(gradients))
        if request.weights_to_compare != WeightsToCompare.NONE:
            is_all = request.weights_to_compare == WeightsToCompare.ALL
            weights = {
                gradient.name.partition(".")[2]: drift.fingerprint(
                    sample_of(gradient.parameter, sweep), torch.finfo(gradient.parameter.dtype).eps
                )
                for gradient in (gradients if is_all else [gradients[index]])
            }
            self._usual_changes = None  # After an error, all are compared again.
            name = "the weights of step()"
            drift.compare(weights, self._rates, self._ranks, name, _HOW_TO_BROADCAST)
        self._usual_changes = self._changes
        self.turn += 1

    def note_step(self, gradients: Sequence[Gradient]) -> None:
        """Note the parameters' counts of changes, now that the optimizer has made its own."""
        self._versions = _versions_of(gradients)


def _versions_of(gradients: Sequence[Gradient]) -> list[int]:
    with access_hooks.suspended():
        return [version_of(gradient.reference()) for gradient in gradients]
