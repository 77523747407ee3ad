"""Subsets of the ranks, for operations that leave the others out."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from .._errors import UsageError
from .._native import core
from .components import Component, Layer
from .state import job

_MAX_COUNTED_NAMES = 1 << 14


class ProcessSet:
    """Some ranks of the job. Pass it as `process_set` to an operation or an optimizer.

    Only the set's own ranks call its operations, and they need no set-up among them:

        even = bps.ProcessSet(range(0, bps.size(), 2))
        if even.included():
            mean = bps.allreduce(value, process_set=even)

    Args:
        ranks: Their numbers in the job, in any order.

    Attributes:
        process_set_id: The number that `add_process_set` has given it, or None.

    Raises:
        UsageError: `ranks` is not a list of whole numbers.
    """

    def __init__(self, ranks: Iterable[int]) -> None:
        try:
            self._ranks: list[int] | None = sorted(map(operator.index, ranks))
        except TypeError:
            raise UsageError(f"A process set takes a list of ranks, not {ranks!r}.") from None
        self.process_set_id: int | None = None
        self._cached: tuple[core.Node, GroupState] | None = None

    @property
    def ranks(self) -> list[int]:
        """The numbers that the set's ranks have in the job."""
        return list(range(job.position.size) if self._ranks is None else self._ranks)

    def size(self) -> int:
        """Return the number of ranks in the set."""
        return job.position.size if self._ranks is None else len(self._ranks)

    def rank(self) -> int:
        """Return this process's number in the set, from 0, or -1 if it is not in the set."""
        if self._ranks is None:
            return job.position.rank
        return self._ranks.index(job.position.rank) if self.included() else -1

    def included(self) -> bool:
        """Return whether this process is in the set."""
        return self._ranks is None or job.position.rank in self._ranks

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "global_process_set" if self._ranks is None else (ProcessSet, (self._ranks,))

    def __repr__(self) -> str:
        return "global_process_set" if self._ranks is None else f"ProcessSet({self._ranks})"


# A pickle, such as a saved model, names this public module and so survives changes to ours.
ProcessSet.__module__ = "byteps_like.numpy"

global_process_set = ProcessSet(())
"""All ranks of the job, however many it has at the moment."""
global_process_set._ranks = None
global_process_set.process_set_id = 0


def in_this_order(ranks: Iterable[int]) -> ProcessSet:
    """Return a set whose gathers and scatters follow the order given."""
    process_set = ProcessSet(())
    process_set._ranks = list(ranks)
    return process_set


class GroupState:
    """What all process sets of the same ranks share, for the length of a generation.

    Attributes:
        group: The core's handle for these ranks.
        unnamed: The operations without a name since the last `join()`.
        joins: The calls of `join()` so far.
        named: What `count` has counted since the last `join()`.
    """

    def __init__(self, group: core.Group) -> None:
        self.group = group
        self.unnamed = 0
        self.joins = 0
        self.named: dict[str, int] = {}

    def count(self, name: str) -> int:
        """Count an operation under its name, and return how many such came before it."""
        earlier = self.named.get(name, 0)
        self.named[name] = earlier + 1
        return earlier

    def limit_counted_names(self) -> None:
        """Start counting anew if there are many names, so that they cannot fill the memory.

        Call this only where all ranks have counted the same operations.
        """
        if len(self.named) >= _MAX_COUNTED_NAMES:
            self.named.clear()

    @property
    def next_name(self) -> str:
        """The name for the next operation that the script gives none."""
        return f"unnamed.{self.unnamed}" + (f".after{self.joins}" if self.joins else "")


class _Groups(Component):
    """A generation's groups, by their ranks."""

    layer = Layer.JOB

    def __init__(self) -> None:
        self.by_ranks: dict[tuple[int, ...], GroupState] = {}

    def close(self) -> None:
        global_process_set._cached = None  # It would keep the node alive.


class _AddedSets(Component):
    """The sets that have an id. They keep it through all generations of one job."""

    layer = Layer.JOB

    def __init__(self) -> None:
        self.by_id: dict[int, ProcessSet] = {}

    def close(self) -> None:
        if not job.awaits_next_generation:
            for process_set in list(self.by_id.values()):
                remove_process_set(process_set)


def group_state(process_set: ProcessSet) -> GroupState:
    """Return the state of the set's ranks in this generation, or raise UsageError."""
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a ProcessSet, not {process_set!r}.")
    node = job.node
    if process_set._cached is None or process_set._cached[0] is not node:
        ranks = tuple(process_set.ranks)
        if any(rank.bit_length() > 31 for rank in ranks):
            raise UsageError(f"{process_set} has a rank that does not exist.")
        groups = job.generation.component(_Groups).by_ranks
        process_set._cached = node, groups.setdefault(ranks, GroupState(node.group(ranks)))
    return process_set._cached[1]


def added_process_sets() -> dict[int, ProcessSet]:
    """Return the sets that `add_process_set` has given an id, by that id."""
    return dict(job.component(_AddedSets).by_id)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Check a set, and give it the lowest `process_set_id` that is free.

    Horovod's scripts call this. It waits for no other rank, and a set works without it too.

    Args:
        process_set: A set, or the ranks for a new one.

    Returns:
        The set.

    Raises:
        UsageError: The set is empty, or names a rank twice or one that does not exist.
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    group_state(process_set)
    if process_set.process_set_id is None:
        added = job.component(_AddedSets).by_id
        process_set.process_set_id = next(n for n in itertools.count(1) if n not in added)
        added[process_set.process_set_id] = process_set
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Free the id that `add_process_set` has given to `process_set`.

    Returns:
        False if the set had no id, or is the global set. Otherwise True.
    """
    if job.component(_AddedSets).by_id.pop(process_set.process_set_id or 0, None) is None:
        return False
    process_set.process_set_id = None
    return True
