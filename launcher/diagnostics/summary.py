"""Computes the figures of a report from a job's recordings.

The fields of these classes are the JSON that `bps timeline --json` prints, so their names are
fixed.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, median

from byteps_like._native import core
from byteps_like._ops.names import SYNC_STATE_NAME
from byteps_like._recording.clocks import Clock
from byteps_like._recording.recordings import Recording, clocks, usages
from byteps_like._recording.samples import Work
from byteps_like._recording.usage import Usage, grouped, ranks_of, saved_share
from byteps_like._text import printable, size_text

from . import network_rules
from .findings import Finding
from .tables import TableSize, tables_of
from .verdict import findings_of, verdict_of

_MAX_TENSORS = 15
_MAX_POINTS = 200
# The running number in the name of an unnamed operation. The report adds such operations up.
_SERIAL = re.compile(r"(?<=^unnamed\.)[0-9]+|[0-9]+(?= of process group )")


@dataclass(frozen=True)
class StepTime:
    """How one step's seconds were spent, averaged over the ranks."""

    step: int
    compute: float
    for_others: float
    for_transfers: float


@dataclass(frozen=True)
class RankTime:
    """How one rank spent its time, and how far it lagged behind the others."""

    rank: int
    host: str
    compute: float  # This and the next two are shares of the rank's time.
    for_others: float
    for_transfers: float
    latest_in_steps: int  # How many steps it was the last to begin.
    seconds_late: float  # How long after the first rank it begins a step, on average.


@dataclass(frozen=True)
class LinkUse:
    """The traffic on the link of one host or server."""

    name: str
    interface: str
    nominal_mbit: int
    sent_bytes: int
    received_bytes: int
    saved: float  # The share of the bytes that lossless packing kept off the link.
    bytes_per_second: float  # While chunks are on their way.
    queue_seconds: float | None  # The shortest queueing time to any of its peers.
    sending: list[tuple[float, float]]  # Points of (seconds since the start, bytes per second).


@dataclass
class TensorCost:
    """The totals of one tensor, averaged over the ranks."""

    name: str
    calls: float = 0
    bytes: float = 0
    seconds_in_flight: float = 0
    seconds_awaited: float = 0  # The length of the waits that this tensor ended.


@dataclass(frozen=True)
class Summary:
    """Everything that the report shows."""

    job: str
    began: float  # In seconds since 1970.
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
    tables: list[TableSize]


def _steps(recordings: Sequence[Recording]) -> list[StepTime]:
    parts = defaultdict(list)
    for one in recordings:
        for step, following in itertools.pairwise(one.steps):
            spent = Work.between(step.totals, following.totals)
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
            rank=usage.who.rank,
            host=usage.who.facts.host,
            compute=1 - usage.waiting,
            for_others=usage.for_others,
            for_transfers=usage.for_transfers,
            latest_in_steps=latest[usage.who.rank],
            seconds_late=mean(delays[usage.who.rank] or [0]),
        )
        for usage in ranks_of(measured)
    ]


def _sending(aligned: list[tuple[Recording, Clock]]) -> dict[int, list[tuple[float, float]]]:
    """Compute each site's sending rate over time, in buckets of equal length.

    The bytes between two samples are spread evenly over the buckets that the interval overlaps.
    """
    series = [
        (one.who.site, [(clock(s.time), s.sent + s.sent_for_tables) for s in samples])
        for one, clock in aligned
        if (samples := one.samples)
    ]
    times = [time for _, points in series for time, _ in points]
    if not times or (span := max(times) - (origin := min(times))) <= 0:
        return {}
    count = min(max(int(span / 0.2), 2), _MAX_POINTS)
    width = span / count
    buckets: dict[int, list[float]] = defaultdict(lambda: [0.0] * count)
    for site, points in series:
        for (began, before), (ended, after) in itertools.pairwise(points):
            start, end = (began - origin) / width, (ended - origin) / width
            for bucket in range(int(start), min(int(end) + 1, count)) if end > start else ():
                part = (min(end, bucket + 1) - max(start, bucket)) / (end - start)
                buckets[site][bucket] += part * (after - before) / width
    return {
        site: [((bucket + 0.5) * width, rate) for bucket, rate in enumerate(rates)]
        for site, rates in buckets.items()
    }


def _links(aligned: list[tuple[Recording, Clock]], measured: list[Usage]) -> list[LinkUse]:
    sending, queues = _sending(aligned), network_rules.queues(measured)
    links = []
    for site, group in grouped(measured, lambda usage: usage.who.site).items():
        who = group[0].who
        if any(usage.sent_in_all for usage in group):
            links.append(
                LinkUse(
                    name=str(who) if who.is_server else who.facts.host,
                    interface=who.facts.interface,
                    nominal_mbit=who.facts.mbit,
                    sent_bytes=sum(usage.sent_in_all for usage in group),
                    received_bytes=sum(usage.received_in_all for usage in group),
                    saved=saved_share(group),
                    bytes_per_second=network_rules.link_rate(group, measured),
                    queue_seconds=min(
                        (time for pair, time in queues.items() if site in pair), default=None
                    ),
                    sending=sending.get(site, []),
                )
            )
    return links


def _tensors(recordings: Sequence[Recording]) -> list[TensorCost]:
    """Find the tensors that the ranks waited for longest."""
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
    # The plugin's own sync only measures the wait for other ranks.
    costs.pop(SYNC_STATE_NAME, None)
    order = sorted(costs.values(), key=lambda one: (one.seconds_awaited, one.seconds_in_flight))
    return order[::-1][:_MAX_TENSORS]


def _last_with_tables(recording: Recording) -> core.Sample | None:
    return next((sample for sample in reversed(recording.samples) if sample.tables), None)


def _role_named_by(text: str) -> str:
    """Return the role that a recorded text starts with, such as "rank 3", or else "the job".

    A recording stores a failure and a lost server only as text, with no field for the role.
    """
    role = re.match(r"(?:worker )?((?:rank|server) \d+)", text)
    return role[1] if role else "the job"


def _failure(recordings: Sequence[Recording]) -> Iterator[Finding]:
    """Report the cause of failure that most of the processes have recorded."""
    causes = Counter(printable(one.failure) for one in recordings if one.failure)
    for cause, _ in causes.most_common(1):
        fix = "Read that role's output. The trace marks what was in flight as unfinished."
        yield Finding("failure", _role_named_by(cause), f"The job failed: {cause}", fix)


def _lost_servers(recordings: Sequence[Recording]) -> Iterator[Finding]:
    witness = max(recordings, key=lambda one: len(one.lost_servers))
    for lost in witness.lost_servers:
        name = printable(lost.name)
        step = max((one.totals.step for one in witness.steps if one.began <= lost.time), default=0)
        problem = f"The job lost {name} in step {step}."
        fix = "Read its log. A server that you start with the job's variables takes its place."
        yield Finding("lost-server", _role_named_by(name), problem, fix)


def summarise(recordings: Sequence[Recording]) -> Summary:
    """Compute the report's figures from the recordings of one job. There must be at least one."""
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
        clock_doubt_seconds=max(clock.uncertainty for _, clock in aligned),
        verdict=verdict_of(measured, findings),
        findings=findings,
        steps=_steps(recordings),
        rank_times=_rank_times(aligned, measured),
        links=_links(aligned, measured),
        tensors=_tensors(recordings),
        tables=tables_of(filter(None, map(_last_with_tables, recordings))),
    )
