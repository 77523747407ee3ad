"""Subsets of the ranks, for operations that leave the others out."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from . import _basics
from ._errors import UsageError
from ._roles import core


class ProcessSet:
    """Some ranks of the job. Only they call its operations, and it needs no set-up among them."""

    def __init__(self, ranks: Iterable[int]) -> None:
        try:
            self._ranks: list[int] | None = sorted(map(operator.index, ranks))
        except TypeError:
            raise UsageError(f"A process set takes a list of ranks, not {ranks!r}.") from None
        self.process_set_id: int | None = None
        self._known: tuple[core.Node, Circle] | None = None

    @property
    def ranks(self) -> list[int]:
        return list(range(_basics.size()) if self._ranks is None else self._ranks)

    def size(self) -> int:
        return _basics.size() if self._ranks is None else len(self._ranks)

    def rank(self) -> int:
        """This process's number in the set, or -1."""
        if self._ranks is None:
            return _basics.rank()
        return self._ranks.index(_basics.rank()) if self.included() else -1

    def included(self) -> bool:
        return self._ranks is None or _basics.rank() in self._ranks

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "global_process_set" if self._ranks is None else (in_this_order, (self._ranks,))

    def __repr__(self) -> str:
        return "global_process_set" if self._ranks is None else f"ProcessSet({self._ranks})"


class Circle:
    """What all process sets of the same ranks share, for the length of a job."""

    def __init__(self, group: core.Group) -> None:
        self.group = group
        self.unnamed = 0  # Operations so far, since the last join().
        self.joins = 0

    @property
    def next_name(self) -> str:
        return f"unnamed.{self.unnamed}" + (f".after{self.joins}" if self.joins else "")


global_process_set = ProcessSet(())
global_process_set._ranks = None
global_process_set.process_set_id = 0

_circles: dict[tuple[int, ...], Circle] = {}
_added: dict[int, ProcessSet] = {}


def in_this_order(ranks: Iterable[int]) -> ProcessSet:
    """A set whose gathers and scatters follow the order given."""
    process_set = ProcessSet(())
    process_set._ranks = list(ranks)
    return process_set


def circle_of(process_set: ProcessSet) -> Circle:
    if not isinstance(process_set, ProcessSet):
        raise UsageError(f"process_set must be a ProcessSet, not {process_set!r}.")
    node = _basics.node()
    if process_set._known is None or process_set._known[0] is not node:
        ranks = tuple(process_set.ranks)
        if any(rank.bit_length() > 31 for rank in ranks):
            raise UsageError(f"{process_set} has a rank that does not exist.")
        process_set._known = node, _circles.setdefault(ranks, Circle(node.group(ranks)))
    return process_set._known[1]


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Check a set, or a list of ranks, and give it the lowest `process_set_id` that is free."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    circle_of(process_set)
    if process_set.process_set_id is None:
        process_set.process_set_id = next(n for n in itertools.count(1) if n not in _added)
        _added[process_set.process_set_id] = process_set
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Free a set's id. False if it had none, or is the global set."""
    if _added.pop(process_set.process_set_id or 0, None) is None:
        return False
    process_set.process_set_id = None
    return True


def init(lazy: bool | None = True, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job that the environment describes, and wait until all of its roles are there.

    With no variables this is a job of one rank. A second call joins nothing. `lazy` has no effect:
    connecting at once shows a wrong set-up before the first step. `process_sets` are added; more
    can be at any time.
    """
    if not isinstance(lazy, int | None):
        raise UsageError("init() takes no communicator and no list of ranks. Use a process set.")
    if isinstance(process_sets, str) and process_sets != "dynamic":
        raise UsageError(f'process_sets must be a list or "dynamic", not {process_sets!r}.')
    _basics.enter()
    if process_sets is not None and not isinstance(process_sets, str):
        for process_set in process_sets:
            add_process_set(process_set)


def _forget() -> None:
    _circles.clear()
    global_process_set._known = None
    for process_set in () if _basics.is_aside() else list(_added.values()):
        remove_process_set(process_set)


_basics.after_leaving.append(_forget)
