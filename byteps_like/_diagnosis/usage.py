"""What a process did between its samples. The rules judge this, for a status and a report alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .samples import Identity, Sample, Thread, Totals, Traffic

Key = TypeVar("Key", bound=Hashable)

_FEWEST_STEPS = 3
_LEAST_SECONDS = 0.5


class Load(NamedTuple):
    """A thread's shares of the time."""

    is_ours: bool
    running: float
    queued: float

    @property
    def demand(self) -> float:
        return self.running + self.queued


@dataclass(frozen=True)
class Usage:
    who: Identity
    last: Sample
    seconds: float
    totals: Totals
    traffic: dict[int, Traffic]
    loads: list[Load]
    cpus: frozenset[int]
    other_rates: dict[str, float]  # Bytes a second that the faster interfaces have sent.

    def share(self, seconds: float) -> float:
        return min(seconds / self.seconds, 1.0)

    @property
    def is_long_enough(self) -> bool:
        return self.seconds >= _LEAST_SECONDS

    @property
    def has_stepped(self) -> bool:
        """Within a step or two, anybody may seem to do nothing but compute, or nothing but wait."""
        return self.is_long_enough and self.totals.step >= _FEWEST_STEPS

    @property
    def waiting(self) -> float:
        return self.share(self.totals.waiting)

    @property
    def for_others(self) -> float:
        return min(self.share(self.totals.for_others), self.waiting)

    @property
    def for_transfers(self) -> float:
        return self.waiting - self.for_others

    @property
    def sent(self) -> int:
        return sum(traffic.sent for traffic in self.traffic.values())

    @property
    def received(self) -> int:
        return sum(traffic.received for traffic in self.traffic.values())

    @property
    def cores_used(self) -> float:
        return sum(load.running for load in self.loads)


def _loads(samples: Sequence[Sample]) -> list[Load]:
    seconds = samples[-1].time - samples[0].time if samples else 0
    if seconds <= 0:
        return []
    latest = {key: thread for sample in samples for key, thread in sample.threads.items()}
    loads = []
    for key, thread in latest.items():
        before = samples[0].threads.get(key, Thread(False, 0, 0))
        running, queued = thread.running_ns - before.running_ns, thread.queued_ns - before.queued_ns
        loads.append(
            Load(thread.is_ours, *(max(ns, 0) / 1e9 / seconds for ns in (running, queued)))
        )
    return loads


def measure(who: Identity, samples: Sequence[Sample], since: float = 0) -> Usage | None:
    """Samples before `since` count only where there would be too few without them."""
    later = [sample for sample in samples if sample.time >= since]
    chosen = later if len(later) > 2 else samples
    if not chosen or chosen[-1].time <= chosen[0].time:
        return None
    first, last = chosen[0], chosen[-1]
    full = [sample for sample in chosen if sample.threads]
    if len(full) < 2:
        full = [sample for sample in samples if sample.threads]
    rates = {}
    if full and (span := full[-1].time - full[0].time) > 0:
        counts = zip(who.facts.faster, full[0].counters, full[-1].counters, strict=False)
        rates = {name: (after - before) / span for name, before, after in counts}
    traffic = {
        site: Traffic._make(map(int.__sub__, now, first.traffic.get(site, (0, 0, 0, 0))))
        for site, now in last.traffic.items()
    }
    cpus = full[-1].cpus if full else frozenset()
    totals = last.totals.since(first.totals)
    return Usage(who, last, last.time - first.time, totals, traffic, _loads(full), cpus, rates)


def ranks_of(usages: Iterable[Usage]) -> list[Usage]:
    return [usage for usage in usages if not usage.who.is_server]


def grouped(usages: Iterable[Usage], key: Callable[[Usage], Key]) -> dict[Key, list[Usage]]:
    groups = defaultdict(list)
    for usage in usages:
        groups[key(usage)].append(usage)
    return dict(groups)
