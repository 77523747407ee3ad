"""The sync state, by which ranks learn how far the others are and which gradients are due."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._job.process_sets import ProcessSet
from ..._ops.names import SYNC_STATE_NAME
from ..._ops.operations import Call, Exchange, Kind, Op, start

_FLOAT = 2  # DLPack's code.


class SyncPoint(enum.IntEnum):
    """Where a rank may want the averages, in the order in which a step passes them."""

    READING = 0
    END_OF_BACKWARD = 1
    SYNCHRONIZE = 2
    STEP = 3


class RankSyncState(NamedTuple):
    """What one rank brings to a sync. The fields that answer a question are 0 or 1.

    Attributes:
        point: Its SyncPoint.
        steps: The steps that it has taken since the last join().
        parameters_digest: Of the names and shapes of all parameters that it has wrapped.
        parameter_count: How many those are.
        optimizer: Identifies the optimizer that is stepping, or is 0.
        due_digest: Of the serial numbers and layouts of the gradients that it has to send, and of
            the names of its buckets.
        resend_needed: Has a pass added to some of them since their exchange?
        attempt: How often it has dropped gradients that it had sent, since the last sync.
        dropped_after_average: Had some of those been averaged already?
        edit: The most that the script has done to any average of this step: KEPT, DROPPED or
            CHANGED.
        edited_digest: Of the values of the gradients that it compares.
        late: Did it get some averages only after the point where the script edits them?
        rank_unless_late: Its rank, or the job's size if it is late. So the least of these values
            is a punctual rank.
        reworked: Has the script changed compared gradients again after giving them their values?
        sums_edited: Are some compared gradients sums over the ranks already?
        weights_digest: Of a sample of the weights and of the learning rates, or 0 for none.
        asks_for_all_weights: Has the script changed weights in a way that it usually does not?
        records_timeline: Does it record a timeline, for which a bucket's name lists all gradients?
        places: Where the gradients that it has sent are, as `Outbox.places`.
    """

    point: int
    steps: int
    parameters_digest: int
    parameter_count: int
    optimizer: int
    due_digest: int
    resend_needed: int
    attempt: int
    dropped_after_average: int
    edit: int
    edited_digest: int
    late: int
    rank_unless_late: int
    reworked: int
    sums_edited: int
    weights_digest: int
    asks_for_all_weights: int
    records_timeline: int
    places: int


def exchange(
    own: RankSyncState, ranks: ProcessSet, may_give_way: bool
) -> tuple[RankSyncState, RankSyncState] | None:
    """Return the least and the greatest value of each field over all ranks.

    If the rank `may_give_way`, the result is None when the others are held up in other operations.
    """
    # min(x) = -max(-x), so one allreduce gives both.
    values = np.array([*own, *(-value for value in own)], np.int64)
    operation = start(Call(Kind.ALLREDUCE, ranks, Op.MAX), {SYNC_STATE_NAME: Exchange(values)})
    (pending,) = operation.pendings
    try:
        if may_give_way and not pending.wait_unless_deadlocked() and pending.withdraw():
            return None
    except BaseException:  # Such as Ctrl-C.
        pending.withdraw()
        raise
    operation.wait_or_cancel()
    greatest, least = values.reshape(2, -1).tolist()
    return RankSyncState(*(-value for value in least)), RankSyncState(*greatest)


def table_of(layouts: dict[int, int], parameter_count: int) -> NDArray[np.int8]:
    """These layouts at the index of their serial numbers, and 0 for all other gradients."""
    table = np.zeros(parameter_count, np.int8)
    table[list(layouts)] = list(layouts.values())
    return table


def merge_due(layouts: dict[int, int], parameter_count: int, ranks: ProcessSet) -> dict[int, int]:
    """The layouts of the gradients that any rank has to send, by serial number."""
    table = table_of(layouts, parameter_count)
    start(
        Call(Kind.ALLREDUCE, ranks, Op.MAX), {f"the list of {SYNC_STATE_NAME}": Exchange(table)}
    ).wait()
    return {int(serial): int(table[serial]) for serial in table.nonzero()[0]}


def find_differences(values: Sequence[tuple[float, float]], ranks: ProcessSet) -> NDArray[np.bool_]:
    """For each (value, tolerance), whether the ranks differ by more. Never if one has NaN."""
    table = np.array([(value, -value, tolerance) for value, tolerance in values], np.float64)
    exchange = Exchange(table, type_code=_FLOAT)
    start(
        Call(Kind.ALLREDUCE, ranks, Op.MAX), {f"the checksums of {SYNC_STATE_NAME}": exchange}
    ).wait()
    with np.errstate(invalid="ignore"):
        return table[:, 0] + table[:, 1] > table[:, 2]


def digest(data: bytes) -> int:
    """A hash of 56 bits, so that it and its negative fit a sync state's integers."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
