"""Usage: what a process did between its samples. `bps status` and the report both judge it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .._native import core
from .samples import Identity, Traffic, Work

Key = TypeVar("Key", bound=Hashable)

_MIN_STEPS = 3
_MIN_SECONDS = 0.5


class Load(NamedTuple):
    """The shares of the time in which a thread ran, and in which it waited for a CPU."""

    is_ours: bool
    running: float
    queued: float

    @property
    def demand(self) -> float:
        """The share of a CPU that the thread would use if it always had one."""
        return self.running + self.queued


@dataclass(frozen=True)
class Usage:
    """What one process did over a period.

    Attributes:
        who: The process.
        last: Its sample at the end of the period.
        seconds: The length of the period.
        work: Its steps, bytes and waits.
        traffic: What it exchanged with each site.
        saved: The bytes that lossless packing kept off the network, in both directions.
        sent_for_tables: The bytes that it has sent for tables, which `traffic` leaves out.
        received_for_tables: The same for the bytes that it has received.
        loads: The CPU use of each of its threads.
        cpus: The CPUs on which the script's threads may run.
        other_rates: The bytes per second that each faster interface of its host sent.
    """

    who: Identity
    last: core.Sample
    seconds: float
    work: Work
    traffic: dict[int, Traffic]
    saved: int
    sent_for_tables: int
    received_for_tables: int
    loads: list[Load]
    cpus: frozenset[int]
    other_rates: dict[str, float]

    def share(self, seconds: float) -> float:
        """Convert seconds into a share of the period."""
        return min(seconds / self.seconds, 1.0)

    @property
    def is_long_enough(self) -> bool:
        return self.seconds >= _MIN_SECONDS

    @property
    def has_stepped(self) -> bool:
        """Whether there are enough steps to judge.

        Within a step or two, any rank may seem to do nothing but compute, or nothing but wait.
        """
        return self.is_long_enough and self.work.steps >= _MIN_STEPS

    @property
    def waiting(self) -> float:
        """The share of the time in which the rank was blocked on a result."""
        return self.share(self.work.waiting)

    @property
    def for_others(self) -> float:
        """The part of `waiting` in which another rank had yet to submit."""
        return min(self.share(self.work.for_others), self.waiting)

    @property
    def for_transfers(self) -> float:
        """The rest of `waiting`."""
        return self.waiting - self.for_others

    @property
    def sent(self) -> int:
        return sum(traffic.sent for traffic in self.traffic.values())

    @property
    def received(self) -> int:
        return sum(traffic.received for traffic in self.traffic.values())

    @property
    def sent_in_all(self) -> int:
        return self.sent + self.sent_for_tables

    @property
    def received_in_all(self) -> int:
        return self.received + self.received_for_tables

    @property
    def cores_used(self) -> float:
        return sum(load.running for load in self.loads)


def _loads(samples: Sequence[core.Sample]) -> list[Load]:
    seconds = samples[-1].time - samples[0].time if samples else 0
    if seconds <= 0:
        return []
    first = {thread.id: thread for thread in samples[0].threads}
    latest = {thread.id: thread for sample in samples for thread in sample.threads}

    def share(nanoseconds: int) -> float:
        return max(nanoseconds, 0) / 1e9 / seconds

    loads = []
    for thread in latest.values():
        before = first.get(thread.id)  # None if the thread has started later.
        running = thread.running_ns - (before.running_ns if before else 0)
        queued = thread.queued_ns - (before.queued_ns if before else 0)
        loads.append(Load(thread.is_ours, share(running), share(queued)))
    return loads


def measure(who: Identity, samples: Sequence[core.Sample], since: float = 0) -> Usage | None:
    """Compute the usage from the first sample to the last. None if no time lies between them.

    Samples before `since` are used only if there would be too few without them.
    """
    later = [sample for sample in samples if sample.time >= since]
    chosen = later if len(later) > 2 else samples
    if not chosen or chosen[-1].time <= chosen[0].time:
        return None
    first, last = chosen[0], chosen[-1]
    full = [sample for sample in chosen if sample.has_kernel_figures]
    if len(full) < 2:
        full = [sample for sample in samples if sample.has_kernel_figures]
    rates = {}
    if full and (span := full[-1].time - full[0].time) > 0:
        counts = zip(who.facts.faster, full[0].counters, full[-1].counters, strict=False)
        rates = {name: (after - before) / span for name, before, after in counts}
    earlier = {one.site: one for one in first.traffic}
    return Usage(
        who=who,
        last=last,
        seconds=last.time - first.time,
        work=Work.between(first.totals, last.totals),
        traffic={one.site: Traffic.between(earlier.get(one.site), one) for one in last.traffic},
        saved=last.saved - first.saved,
        sent_for_tables=last.sent_for_tables - first.sent_for_tables,
        received_for_tables=last.received_for_tables - first.received_for_tables,
        loads=_loads(full),
        cpus=frozenset(full[-1].cpus if full else ()),
        other_rates=rates,
    )


def saved_share(usages: Sequence[Usage]) -> float:
    """The share of these processes' bytes that lossless packing kept off the network."""
    saved = sum(usage.saved for usage in usages)
    return saved / max(saved + sum(one.sent_in_all + one.received_in_all for one in usages), 1)


def ranks_of(usages: Iterable[Usage]) -> list[Usage]:
    """Leave out the servers."""
    return [usage for usage in usages if not usage.who.is_server]


def grouped(usages: Iterable[Usage], key: Callable[[Usage], Key]) -> dict[Key, list[Usage]]:
    groups = defaultdict(list)
    for usage in usages:
        groups[key(usage)].append(usage)
    return dict(groups)
