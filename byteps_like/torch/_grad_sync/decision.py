"""What a rank does after a sync. The package's docstring has the same rules as a table.

Nothing here exchanges anything or has state. All ranks get the same `least` and `most`, so they
all find the same errors and ask for the same further exchanges.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .sync_state import RankSyncState, SyncPoint


class Mismatch(enum.Enum):
    """A difference between the ranks that no exchange can mend."""

    PARAMETERS = enum.auto()  # They have wrapped different parameters.
    STEPS = enum.auto()  # They have taken different numbers of steps.
    DROPPED = enum.auto()  # Only some have dropped gradients that had been averaged.
    EDITED_BEFORE_PASS = enum.auto()  # They edited averages unalike, and some ran another pass.
    REWORKED = enum.auto()  # The script changed its own values again before their average.
    SUMS_EDITED = enum.auto()  # The script added its own values to sums over the ranks.


class Comparison(enum.Enum):
    """Which gradients' values a rank compares with the others' in its next sync."""

    EDITED = enum.auto()  # Those that the script may have edited. Every request starts here.
    ALL = enum.auto()
    NONE = enum.auto()  # A difference has been found, and is being mended.


class WeightsToCompare(enum.Enum):
    """What a sync has found out about the ranks' weights and learning rates."""

    UNKNOWN = enum.auto()  # Not all ranks have brought a digest of the same optimizer's weights.
    NONE = enum.auto()
    SAMPLED = enum.auto()  # The digests differ.
    ALL = enum.auto()


class Decision(NamedTuple):
    """The outcome of one sync, for one rank.

    Attributes:
        mismatch: Raise this at once.
        merges_due: The ranks have different gradients to send, so they must merge their lists.
        mismatch_if_due: Raise this if any rank has a gradient to send.
        checks_averages: If any rank has a gradient to send, compare checksums of this step's
            averages. They show edits that autograd has not counted.
        mismatch_if_far_apart: Raise this if the edited gradients differ by more than rounding.
        attempt: The number under which all ranks send their gradients.
        is_late: The gradients that this rank gets now come too late for its script to edit them.
        resends_edited: Send the compared gradients in the next sync.
        root_rank: Whose gradients the next sync copies, in place of averaging them.
        comparison: What this rank compares in the next sync.
        may_leave: This rank needs no further sync.
        is_agreed: It leaves, and all ranks are known to have the same gradients.
        weights_to_compare: What the check for drifting weights must do.
    """

    mismatch: Mismatch | None
    merges_due: bool
    mismatch_if_due: Mismatch | None
    checks_averages: bool
    mismatch_if_far_apart: Mismatch | None
    attempt: int
    is_late: bool
    resends_edited: bool
    root_rank: int | None
    comparison: Comparison
    may_leave: bool
    is_agreed: bool
    weights_to_compare: WeightsToCompare


def decide(
    least: RankSyncState, most: RankSyncState, point: SyncPoint, comparison: Comparison
) -> Decision:
    """Decide what one rank does after a sync.

    Args:
        least: The least value that any rank has brought, for each field.
        most: The greatest value, for each field.
        point: This rank's point.
        comparison: What this rank has compared in this sync.
    """
    are_partly_final = least.point < SyncPoint.SYNCHRONIZE <= most.point
    are_together = least.point == most.point and least.optimizer == most.optimizer
    are_all_final = are_together and least.point >= SyncPoint.SYNCHRONIZE
    have_compared = are_all_final and comparison is not Comparison.NONE

    # A late rank has missed whatever the others did to the averages, even edits that nobody saw.
    must_compare_all = have_compared and bool(most.late) and comparison is Comparison.EDITED
    values_differ = (
        have_compared and not must_compare_all and least.edited_digest != most.edited_digest
    )
    root_rank = mismatch_if_far_apart = None
    if must_compare_all:
        comparison = Comparison.ALL
    elif values_differ:
        comparison = Comparison.NONE
        if most.late:
            root_rank = None if least.late else least.rank_unless_late
        elif most.sums_edited:
            mismatch_if_far_apart = Mismatch.SUMS_EDITED
        elif most.reworked:
            mismatch_if_far_apart = Mismatch.REWORKED

    edits_differ = are_partly_final and least.edit != most.edit
    needs_another_sync = most.resend_needed or values_differ or must_compare_all
    may_leave = point == least.point and not needs_another_sync
    return Decision(
        mismatch=_mismatch(least, most),
        merges_due=least.due_digest != most.due_digest,
        mismatch_if_due=Mismatch.EDITED_BEFORE_PASS if edits_differ else None,
        checks_averages=are_partly_final and not edits_differ,
        mismatch_if_far_apart=mismatch_if_far_apart,
        attempt=most.attempt,
        is_late=are_partly_final and point >= SyncPoint.SYNCHRONIZE,
        resends_edited=values_differ,
        root_rank=root_rank,
        comparison=comparison,
        may_leave=may_leave,
        is_agreed=may_leave and are_all_final,
        weights_to_compare=_weights_to_compare(least, most, are_together),
    )


def _mismatch(least: RankSyncState, most: RankSyncState) -> Mismatch | None:
    if least.parameters_digest != most.parameters_digest:
        return Mismatch.PARAMETERS
    if least.steps != most.steps:
        return Mismatch.STEPS
    if least.dropped_after_average != most.dropped_after_average:
        return Mismatch.DROPPED
    return None


def _weights_to_compare(
    least: RankSyncState, most: RankSyncState, are_together: bool
) -> WeightsToCompare:
    if not least.weights_digest or not are_together:
        return WeightsToCompare.UNKNOWN
    if most.asks_for_all_weights:
        return WeightsToCompare.ALL
    if least.weights_digest == most.weights_digest:
        return WeightsToCompare.NONE
    return WeightsToCompare.SAMPLED
