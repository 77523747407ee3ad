"""The figures of a report, from a job's recordings."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, median

from .._names import CENSUS
from .._wording import printable, size_text
from . import network_rules
from .clocks import Clock
from .findings import Finding
from .recordings import Recording, clocks, usages
from .usage import Usage, grouped, ranks_of
from .verdict import findings_of, verdict_of

_MOST_TENSORS = 15
_MOST_POINTS = 200
_SERIAL = re.compile(r"(?<=^unnamed\.)[0-9]+|[0-9]+(?= of process group )")


@dataclass(frozen=True)
class StepTime:
    """Seconds, as the mean of the ranks."""

    step: int
    compute: float
    for_others: float
    for_transfers: float


@dataclass(frozen=True)
class RankTime:
    rank: int
    host: str
    compute: float  # These three are shares of its time.
    for_others: float
    for_transfers: float
    latest_in_steps: int
    seconds_late: float  # After the first rank, in the mean step.


@dataclass(frozen=True)
class LinkUse:
    name: str
    interface: str
    nominal_mbit: int
    sent_bytes: int
    received_bytes: int
    bytes_per_second: float  # While chunks are on their way.
    queue_seconds: float | None  # With the peer with which that is shortest.
    sending: list[tuple[float, float]]  # Seconds since the start, and bytes a second.


@dataclass
class TensorCost:
    name: str
    calls: float = 0  # All are for one rank.
    bytes: float = 0
    seconds_in_flight: float = 0
    seconds_awaited: float = 0  # In the waits that it has ended.


@dataclass(frozen=True)
class Summary:
    job: str
    began: float  # By the calendar.
    ranks: int
    hosts: int
    servers: int
    missing_ranks: list[int]
    clock_doubt_seconds: float
    verdict: str
    findings: list[Finding]
    steps: list[StepTime]
    rank_times: list[RankTime]
    links: list[LinkUse]
    tensors: list[TensorCost]


def _steps(recordings: Sequence[Recording]) -> list[StepTime]:
    parts = defaultdict(list)
    for one in recordings:
        for step, following in itertools.pairwise(one.steps):
            spent = following.totals.since(step.totals)
            compute = max(following.began - step.began - spent.waiting, 0)
            transfers = max(spent.waiting - spent.for_others, 0)
            parts[step.totals.step].append((compute, spent.for_others, transfers))
    return [StepTime(step, *map(mean, zip(*parts[step], strict=True))) for step in sorted(parts)]


def _rank_times(aligned: list[tuple[Recording, Clock]], measured: list[Usage]) -> list[RankTime]:
    arrivals = defaultdict(list)
    for one, clock in aligned:
        for step in one.steps:
            arrivals[step.totals.step].append((clock(step.began), one.who.rank))
    shared = [sorted(times) for times in arrivals.values() if len(times) > 1]
    latest = Counter(times[-1][1] for times in shared)
    delays = defaultdict(list)
    for times in shared:
        for time, rank in times:
            delays[rank].append(time - times[0][0])
    return [
        RankTime(
            usage.who.rank,
            usage.who.facts.host,
            1 - usage.waiting,
            usage.for_others,
            usage.for_transfers,
            latest[usage.who.rank],
            mean(delays[usage.who.rank] or [0]),
        )
        for usage in ranks_of(measured)
    ]


def _sending(aligned: list[tuple[Recording, Clock]]) -> dict[int, list[tuple[float, float]]]:
    """Each interval's bytes are spread over the slots that it touches."""
    series = [
        (one.who.site, [(clock(s.time), sum(t.sent for t in s.traffic.values())) for s in samples])
        for one, clock in aligned
        if (samples := one.samples)
    ]
    times = [time for _, points in series for time, _ in points]
    if not times or (span := max(times) - (origin := min(times))) <= 0:
        return {}
    count = min(max(int(span / 0.2), 2), _MOST_POINTS)
    width = span / count
    slots: dict[int, list[float]] = defaultdict(lambda: [0.0] * count)
    for site, points in series:
        for (began, before), (ended, after) in itertools.pairwise(points):
            start, end = (began - origin) / width, (ended - origin) / width
            for slot in range(int(start), min(int(end) + 1, count)) if end > start else ():
                part = (min(end, slot + 1) - max(start, slot)) / (end - start)
                slots[site][slot] += part * (after - before) / width
    return {
        site: [((slot + 0.5) * width, rate) for slot, rate in enumerate(rates)]
        for site, rates in slots.items()
    }


def _links(aligned: list[tuple[Recording, Clock]], measured: list[Usage]) -> list[LinkUse]:
    sending, queues = _sending(aligned), network_rules.queues(measured)
    links = []
    for site, group in grouped(measured, lambda usage: usage.who.site).items():
        who = group[0].who
        if any(usage.sent for usage in group):
            links.append(
                LinkUse(
                    str(who) if who.is_server else who.facts.host,
                    who.facts.interface,
                    who.facts.mbit,
                    sum(usage.sent for usage in group),
                    sum(usage.received for usage in group),
                    network_rules.link_rate(group, measured),
                    min((time for pair, time in queues.items() if site in pair), default=None),
                    sending.get(site, []),
                )
            )
    return links


def _tensors(recordings: Sequence[Recording]) -> list[TensorCost]:
    ranks = len({one.who.rank for one in recordings if not one.who.is_server})
    costs: dict[str, TensorCost] = {}
    for one in recordings:
        waits = {wait.ended: wait.ended - wait.began for wait in one.waits}
        for operation in one.operations:
            name, is_numbered = _SERIAL.subn("*", operation.name)
            name += f", {size_text(operation.bytes)}" if is_numbered else ""
            cost = costs.get(name) or costs.setdefault(name, TensorCost(name))
            cost.calls += 1 / ranks
            cost.bytes += operation.bytes / ranks
            cost.seconds_in_flight += (operation.ended - operation.began) / ranks
            cost.seconds_awaited += waits.pop(operation.ended, 0) / ranks
    costs.pop(CENSUS, None)  # It is the wait for the other ranks.
    order = sorted(costs.values(), key=lambda one: (one.seconds_awaited, one.seconds_in_flight))
    return order[::-1][:_MOST_TENSORS]


def _failure(recordings: Sequence[Recording]) -> Iterator[Finding]:
    causes = Counter(printable(one.failure) for one in recordings if one.failure)
    for cause, _ in causes.most_common(1):
        role = re.match(r"(?:worker )?((?:rank|server) \d+)", cause)
        fix = "Read that role's output. The trace marks what was in flight as unfinished."
        yield Finding("failure", role[1] if role else "the job", f"The job failed: {cause}", fix)


def _lost_servers(recordings: Sequence[Recording]) -> Iterator[Finding]:
    witness = max(recordings, key=lambda one: len(one.lost_servers))
    for time, name in witness.lost_servers:
        step = max((one.totals.step for one in witness.steps if one.began <= time), default=0)
        problem = f"The job lost {printable(name)} in step {step}."
        fix = "Read its log. A server that you start with the job's variables takes its place."
        yield Finding("lost-server", printable(name).partition(" (")[0], problem, fix)


def summarise(recordings: Sequence[Recording]) -> Summary:
    aligned = list(zip(recordings, clocks(recordings), strict=True))
    measured = usages(recordings)
    findings = [*_failure(recordings), *_lost_servers(recordings), *findings_of(measured)]
    who = recordings[0].who
    present = {one.who.rank for one in recordings if not one.who.is_server}
    sites = max((len(usage.last.traffic) for usage in measured), default=0)
    return Summary(
        job=recordings[0].job,
        began=median(one.calendar for one in recordings),
        ranks=who.ranks,
        hosts=who.hosts,
        servers=max(sites - who.hosts, 0),
        missing_ranks=[rank for rank in range(min(who.ranks, 1 << 20)) if rank not in present],
        clock_doubt_seconds=max(clock.doubt for _, clock in aligned),
        verdict=verdict_of(measured, findings),
        findings=findings,
        steps=_steps(recordings),
        rank_times=_rank_times(aligned, measured),
        links=_links(aligned, measured),
        tensors=_tensors(recordings),
    )
