"""Records what the script has wrapped, so that all ranks name its gradients alike after a resize.

A gradient's name and serial number follow from everything that was wrapped before it. A newcomer
gets them by running the script from its start. So in each new generation, a survivor replays its
whole record. That includes the optimizers that the script has dropped since, because each rank's
garbage collector frees those at a moment of its own.

Two kinds of dropped optimizers are left out, since no newcomer has them: those of an earlier job,
and those that an earlier call of the `elastic.run` function has wrapped. A script does not say that
it drops an optimizer, so there the ranks must run the collector to agree on which are gone.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from ..._errors import UsageError
from ..._job.components import Component
from ..._job.process_sets import ProcessSet, group_state
from ..._job.state import job
from .consensus import GradientConsensus, GradientId, consensus_of


@dataclass(eq=False)
class AveragerEntry:
    """One wrapped optimizer or module.

    Attributes:
        process_set: The ranks that train it.
        restart: Gives the averager's method for a new generation, or None once it is freed.
        is_replayed_if_dropped: Whether a newcomer will have wrapped it in any case.
        is_recorded: Whether the record of the running generation has it.
        consensus: Where it has its number. None while the rank trains it alone.
        number: Counts from 1, in the order of wrapping.
    """

    process_set: ProcessSet
    restart: weakref.WeakMethod[Callable[[], None]]
    is_replayed_if_dropped: bool
    is_recorded: bool = False
    consensus: GradientConsensus | None = None
    number: int = 0

    def enrol(self, consensus: GradientConsensus | None) -> None:
        """Take the next number of `consensus`, unless this entry has one there."""
        if consensus is not self.consensus:
            self.consensus = consensus
            if consensus is not None:
                consensus.averager_count += 1
                self.number = consensus.averager_count


@dataclass(eq=False)
class ParameterEntry:
    """One parameter, with the averager that was the first to have it.

    Attributes:
        shape: None for a lazy parameter.
        consensus: Where `reserved` is valid.
    """

    averager: AveragerEntry
    name: str
    shape: tuple[int, ...] | None
    consensus: GradientConsensus | None = None
    reserved: GradientId = field(init=False)

    def enrol(self) -> None:
        """Reserve a name and a serial number in the averager's consensus."""
        self.consensus, number = self.averager.consensus, self.averager.number
        if self.consensus is not None:
            prefix = "Gradient." if number == 1 else f"Gradient{number}."  # Models may share names.
            self.reserved = self.consensus.reserve(prefix + self.name, self.shape)


class Enrolments(Component):
    """The record of the job that is running. It holds no tensor and keeps no averager alive."""

    def __init__(self) -> None:
        self._record: list[AveragerEntry | ParameterEntry] = []
        self._previous: list[AveragerEntry | ParameterEntry] = []  # For the next generation.

    def add_averager(self, entry: AveragerEntry, consensus: GradientConsensus | None) -> None:
        """Record the averager unless it is recorded, and give it a number in `consensus`."""
        if not entry.is_recorded:
            entry.is_recorded = True
            self._record.append(entry)
        entry.enrol(consensus)

    def add_parameter(self, entry: ParameterEntry) -> None:
        """Record a parameter, and give it a name and a serial number."""
        self._record.append(entry)
        entry.enrol()

    def close(self) -> None:
        for entry in self._record:
            entry.consensus = None
            if isinstance(entry, AveragerEntry):
                entry.is_recorded = False
        self._previous, self._record = self._previous + self._record, []
        if job.suspension is None:  # The job is over.
            for entry in self._previous:
                _averager_of(entry).is_replayed_if_dropped = False

    def open(self) -> None:
        previous, self._previous = _without_dropped(self._previous), []
        for entry in previous:
            if isinstance(entry, ParameterEntry):
                self.add_parameter(entry)
            else:
                takes_part = _exists(entry.process_set) and entry.process_set.included()
                self.add_averager(entry, consensus_of(entry.process_set) if takes_part else None)
        for entry in previous:
            # An averager whose ranks no longer exist raises when the script next uses it.
            if isinstance(entry, AveragerEntry) and _exists(entry.process_set):
                restart = entry.restart()
                if restart is not None:
                    restart()


def _averager_of(entry: AveragerEntry | ParameterEntry) -> AveragerEntry:
    return entry.averager if isinstance(entry, ParameterEntry) else entry


def _without_dropped(
    record: list[AveragerEntry | ParameterEntry],
) -> list[AveragerEntry | ParameterEntry]:
    """Leave out the entries of dropped averagers that a newcomer will not have."""
    optional = {one for one in map(_averager_of, record) if not one.is_replayed_if_dropped}
    if optional:
        gc.collect()  # An optimizer is part of reference cycles, so only this frees it for sure.
    dropped = {one for one in optional if one.restart() is None}
    return [entry for entry in record if _averager_of(entry) not in dropped]


def _exists(process_set: ProcessSet) -> bool:
    """Whether this generation has all of the set's ranks."""
    try:
        group_state(process_set)
    except UsageError:
        return False
    return True
