"""`join()`, after which the ranks that ran out of data early get the others' weights."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

from .._job.components import Component
from .._job.process_sets import GroupState, ProcessSet, global_process_set, group_state
from .._job.state import job
from .._ops import barriers
from .._ops.objects import allgather_object
from .._ops.operations import Call, Kind
from .._training import asynchronous


class Joinable(Protocol):
    """A trainer or an optimizer, which misses steps while its rank is in join()."""

    _steps: int

    def _catch_up(self, broadcast: Call) -> None:
        """Take over the weights and the optimizer's state of the broadcast's root."""


class _Joinables(Component):
    """The trainers and optimizers that have stepped in this generation, by their numbers.

    They are held weakly, so that a dropped model is freed. Ranks may free one at different times,
    so `_catch_up_all` uses only those that every rank still has.
    """

    def __init__(self) -> None:
        self.numbers: defaultdict[GroupState, Iterator[int]] = defaultdict(itertools.count)
        self.of_whole_job: weakref.WeakValueDictionary[int, Joinable]
        self.of_whole_job = weakref.WeakValueDictionary()


def register_joinable(joinable: Joinable, ranks: ProcessSet) -> int:
    """Return its number, which is the same on all ranks. Call this in a generation's first step."""
    group, joinables = group_state(ranks), job.generation.component(_Joinables)
    number = next(joinables.numbers[group])
    if group is group_state(global_process_set):  # Only the whole job's sums go on without a rank.
        joinables.of_whole_job[number] = joinable
    return number


def _catch_up_all() -> None:
    """Give every trainer and optimizer the state of the rank where it has taken the most steps."""
    joinables = dict(job.generation.component(_Joinables).of_whole_job)
    own = {number: joinable._steps for number, joinable in joinables.items()}
    everybody = allgather_object(own, "the steps before join()")
    for number in sorted(set(own).intersection(*everybody)):
        steps = [one[number] for one in everybody]
        if min(steps) < max(steps):
            joinables[number]._catch_up(Call(Kind.BROADCAST, root_rank=steps.index(max(steps))))
            joinables[number]._steps = max(steps)


def join(device: int = -1) -> int:
    """Wait until every rank has called this, and let the others train without this one.

    A rank calls it when it has run out of data. Meanwhile it counts as zero in the whole job's sums
    and averages. Afterwards all ranks have the weights and the optimizer state of the rank that has
    taken the most steps, provided that every rank has taken at least one.

    Args:
        device: Has no effect.

    Returns:
        The rank that has called it last.
    """
    last = barriers.join()
    _catch_up_all()
    return last


def finish_async() -> None:
    """Wait until every rank has ended its asynchronous steps, and give all the same weights.

    Every rank calls this at the end of training with `BYTEPS_ENABLE_ASYNC=1`. Training may go on
    afterwards. After synchronous training it does only what `join()` does.

    Raises:
        MismatchError: The ranks have not trained the same weights.
    """
    asynchronous.finish_async()
    _catch_up_all()
