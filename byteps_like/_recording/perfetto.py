"""Merges a job's recordings into one trace for Perfetto, on the scheduler's clock."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .clocks import Clock
from .recordings import Recording, clocks
from .trace_file import Event, write_events

# The groups of tracks that each process has, from top to bottom.
_GROUPS = ("steps", "waiting", "serving", "tensors")

# Converts a process's time to the trace's. Ticks are whole microseconds, so their sums are exact.
Ticks = Callable[[float], int]


class _Span(NamedTuple):
    """One bar in the trace."""

    began: int
    ended: int
    name: str
    details: dict[str, Any]
    matched: int | None = None  # If set, the wait for other ranks ends and the transfer begins.


def _spans(one: Recording, ticks: Ticks, tensors: dict[int, str]) -> Iterator[tuple[str, _Span]]:
    """Yield each span of a recording with its group. `tensors` has the names by plan id."""
    for step, following in itertools.pairwise(one.steps):
        name = f"step {step.totals.step}"
        yield "steps", _Span(ticks(step.began), ticks(following.began), name, {})
    for wait in one.waits:
        yield "waiting", _Span(ticks(wait.began), ticks(wait.ended), "waiting", {})
    for service in one.services:
        name = tensors.get(service.plan, "chunks")
        details: dict[str, Any] = {"bytes": service.bytes, "work_us": round(service.work * 1e6)}
        yield "serving", _Span(ticks(service.began), ticks(service.ended), name, details)
    for operation in one.operations:
        began, matched, ended = map(ticks, (operation.began, operation.matched, operation.ended))
        details = {"step": operation.step, "bytes": operation.bytes}
        details |= {"operation": operation.kind}
        details |= {"failed": True} if operation.failed else {}
        middle = matched if began < matched < ended else None
        yield "tensors", _Span(began, ended, operation.name, details, matched=middle)
    for last in one.samples[-1:]:
        finished = {(operation.began, operation.name) for operation in one.operations}
        for pending in last.pending:
            if (pending.submitted_at, pending.name) not in finished:
                details = {"unfinished": True, "matched": pending.matched, "bytes": pending.bytes}
                span = _Span(ticks(pending.submitted_at), ticks(last.time), pending.name, details)
                yield "tensors", span


def _on_tracks(spans: list[_Span]) -> Iterator[tuple[int, _Span]]:
    """Assign each span to the lowest track that is free, so that no two spans overlap."""
    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for span in sorted(spans, key=lambda one: (one.began, one.ended)):
        while taken and taken[0][0] <= span.began:
            heapq.heappush(free, heapq.heappop(taken)[1])
        track = heapq.heappop(free) if free else len(taken)
        span = span._replace(ended=max(span.ended, span.began + 1))
        heapq.heappush(taken, (span.ended, track))
        yield track, span


def _span_events(groups: dict[str, list[_Span]], pid: int, tids: Iterator[int]) -> Iterator[Event]:
    for group in _GROUPS:
        tracks: list[Event] = []
        for track, span in _on_tracks(groups[group]):
            if track == len(tracks):
                tracks.append({"pid": pid, "tid": next(tids)})
                about = tracks[track] | {"ph": "M"}
                yield about | {"name": "thread_name", "args": {"name": group}}
                yield about | {"name": "thread_sort_index", "args": {"sort_index": about["tid"]}}
            parts = [span]
            if span.matched is not None:
                parts.append(_Span(span.began, span.matched, "waiting for other ranks", {}))
                parts.append(_Span(span.matched, span.ended, "transfer", {}))
            for part in parts:
                times = {"ph": "X", "cat": group, "ts": part.began, "dur": part.ended - part.began}
                yield tracks[track] | times | {"name": part.name, "args": part.details}


def _rates(one: Recording, ticks: Ticks, pid: int) -> Iterator[Event]:
    """Yield the points of a process's network counter, unless it never used the network."""
    if not one.samples or not (one.samples[-1].sent or one.samples[-1].received):
        return
    for before, after in itertools.pairwise(one.samples):
        if after.time > before.time:
            to_mbit = 8e-6 / (after.time - before.time)
            sent = round((after.sent - before.sent) * to_mbit, 2)
            received = round((after.received - before.received) * to_mbit, 2)
            counter = {"ph": "C", "pid": pid, "name": "Mbit/s", "ts": ticks(before.time)}
            yield counter | {"args": {"sent": sent, "received": received}}


def _events(recordings: Sequence[Recording]) -> Iterator[Event]:
    aligned = list(zip(recordings, clocks(recordings), strict=True))
    origin = min((clock(one.began) for one, clock in aligned), default=0) - 1e-3
    tensors = {
        operation.plan: operation.name
        for one in recordings
        for operation in one.operations
        if operation.matched < operation.ended
    }

    def ticks_of(clock: Clock) -> Ticks:
        return lambda time: max(round((clock(time) - origin) * 1e6), 0)

    roles = defaultdict(list)
    for one, clock in aligned:
        roles[str(one.who)].append((one, ticks_of(clock)))
    tids = itertools.count(len(roles) + 1)  # Perfetto needs ids that no other process has.
    for pid, (name, parts) in enumerate(roles.items(), 1):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
        yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}
        groups = defaultdict(list)
        for one, ticks in parts:
            yield from _rates(one, ticks, pid)
            for group, span in _spans(one, ticks, tensors):
                groups[group].append(span)
        yield from _span_events(groups, pid, tids)


def write(recordings: Sequence[Recording], path: Path) -> None:
    """Write the recordings of one job as a trace."""
    write_events(_events(recordings), path)
