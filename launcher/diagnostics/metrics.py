"""Serves a job's state to Prometheus. Each scrape asks the scheduler, as `bps status` does."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from byteps_like import ConfigError, Error, _frameworks
from byteps_like._recording.usage import Usage, ranks_of
from byteps_like._roles.status_client import MemberState, MemberStatus, Scheduler, Snapshot, ask

from .live_status import Status, status_between

_frameworks.require("prometheus_client", extra="metrics")

import prometheus_client  # noqa: E402
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric  # noqa: E402

# Gauges and findings cover the time since the latest scrape that is at least this old.
_WINDOW_SECONDS = 30.0


class _Counter(NamedTuple):
    name: str
    text: str
    read: Callable[[Any], float]  # From a sample.
    is_of_servers_too: bool = True


_COUNTERS = (
    _Counter("steps", "Training steps.", lambda sample: sample.totals.step, False),
    _Counter("tensor_bytes", "Bytes of finished operations.", lambda s: s.totals.bytes, False),
    _Counter("sent_bytes", "Bytes sent over the network.", lambda s: s.sent + s.sent_for_tables),
    _Counter(
        "received_bytes",
        "Bytes received over the network.",
        lambda sample: sample.received + sample.received_for_tables,
    ),
    _Counter("saved_bytes", "Bytes that packing has kept off the network.", lambda s: s.saved),
)


def _gauge(name: str, text: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"byteps_{name}", text, labels=["role"])
    for role, value in values.items():
        family.add_metric([role], value)
    return family


def _counters(roles: list[MemberStatus]) -> Iterator[Metric]:
    for name, text, read, is_of_servers_too in _COUNTERS:
        family = CounterMetricFamily(f"byteps_{name}", text, labels=["role"])
        for role in roles:
            if role.sample and (is_of_servers_too or not role.is_server):
                family.add_metric([role.name], read(role.sample))
        yield family


def _gauges(usages: list[Usage]) -> Iterator[Metric]:
    ranks = {usage.who.role: usage for usage in ranks_of(usages)}
    steps = {role: one.seconds / one.work.steps for role, one in ranks.items() if one.work.steps}
    yield _gauge("step_seconds", "The mean time of a step.", steps)
    waiting = {role: one.waiting for role, one in ranks.items()}
    yield _gauge("waiting_ratio", "The share of the time spent waiting for results.", waiting)
    for_ranks = {role: one.for_others for role, one in ranks.items()}
    yield _gauge("waiting_for_ranks_ratio", "The share spent waiting for other ranks.", for_ranks)
    of_ranks = max(sum(one.sent + one.received for one in ranks.values()), 1)
    shares = {
        one.who.role: (one.sent + one.received) / of_ranks for one in usages if one.who.is_server
    }
    yield _gauge("server_share_ratio", "A server's share of the ranks' network traffic.", shares)


def _metrics_of(status: Status) -> Iterator[Metric]:
    roles = [role for role in status.snapshot.roles if role.rank >= 0]
    running = GaugeMetricFamily("byteps_role_up", "1 if the role runs.", labels=["role", "host"])
    for role in roles:
        running.add_metric([role.name, role.location], role.state is MemberState.RUNNING)
    yield running
    yield from _counters(roles)
    yield from _gauges(status.running)
    found = GaugeMetricFamily("byteps_finding", "1 for each finding.", labels=["kind", "culprit"])
    for finding in status.findings():
        found.add_metric([finding.kind, finding.culprit], 1)
    yield found


class _JobCollector:
    """Makes the metrics of one scrape. The HTTP server calls it from several threads."""

    def __init__(self, find_schedulers: Callable[[], list[Scheduler]], timeout: float) -> None:
        self._find_schedulers, self._timeout = find_schedulers, timeout
        self._lock = threading.Lock()
        self._earlier: deque[tuple[float, Snapshot]] = deque()  # With their times, oldest first.

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            status = self._measure()
        yield GaugeMetricFamily("byteps_up", "1 if the scheduler answers.", status is not None)
        if status is not None:
            yield from _metrics_of(status)

    def _measure(self) -> Status | None:
        try:
            (scheduler,) = self._find_schedulers()
            snapshot = ask(scheduler, self._timeout)
        except (Error, ValueError):  # The job has yet to begin, or has ended.
            return None
        now, earlier = time.monotonic(), self._earlier
        earlier.append((now, snapshot))
        while len(earlier) > 1 and earlier[1][0] <= now - _WINDOW_SECONDS:
            earlier.popleft()
        return status_between(earlier[0][1], snapshot)


def serve(
    address: tuple[str, int], find_schedulers: Callable[[], list[Scheduler]], timeout: float = 3
) -> threading.Thread:
    """Answer scrapes on a thread of its own until this process ends, and return that thread."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_JobCollector(find_schedulers, timeout))
    host, port = address
    try:
        thread: threading.Thread = prometheus_client.start_http_server(port, host, registry)[1]
    except OSError as error:
        raise ConfigError(
            f"Cannot serve metrics at {host}:{port}: {error.strerror}. Give --metrics a free port, "
            "and an address of this host or none."
        ) from None
    return thread
