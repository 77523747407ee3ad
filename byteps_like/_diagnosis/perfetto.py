"""Merges recordings into one trace, on the scheduler's clock."""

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

# As in ps_core/data/signature.h.
_KINDS = "allreduce reducescatter rows broadcast allgather alltoall join put get access"
_KIND_NAMES = dict(enumerate(_KINDS.split()))
_GROUPS = ("steps", "waiting", "serving", "tensors")

Ticks = Callable[[float], int]  # Whole microseconds, so that sums of them are exact.


class _Span(NamedTuple):
    began: int
    ended: int
    name: str
    details: dict[str, Any]
    matched: int | None = None  # It has two parts, which meet here.


def _spans(one: Recording, ticks: Ticks, tensors: dict[int, str]) -> Iterator[tuple[str, _Span]]:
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
        began, matched, ended = map(ticks, operation[:3])
        details = {"step": operation.step, "bytes": operation.bytes}
        details |= {"operation": _KIND_NAMES.get(operation.kind)}
        details |= {"failed": True} if operation.failed else {}
        middle = matched if began < matched < ended else None
        yield "tensors", _Span(began, ended, operation.name, details, middle)
    for last in one.samples[-1:]:
        finished = {(operation.began, operation.name) for operation in one.operations}
        for pending in last.pending:
            if (pending.submitted_at, pending.name) not in finished:
                details = {"unfinished": True, "matched": pending.matched, "bytes": pending.bytes}
                span = _Span(ticks(pending.submitted_at), ticks(last.time), pending.name, details)
                yield "tensors", span


def _on_tracks(spans: list[_Span]) -> Iterator[tuple[int, _Span]]:
    """Each goes on the lowest track that is free."""
    free: list[int] = []
    taken: list[tuple[int, int]] = []
    for span in sorted(spans, key=lambda one: one[:2]):
        while taken and taken[0][0] <= span.began:
            heapq.heappush(free, heapq.heappop(taken)[1])
        track = heapq.heappop(free) if free else len(taken)
        span = span._replace(ended=max(span.ended, span.began + 1))
        heapq.heappush(taken, (span.ended, track))
        yield track, span


def _span_events(groups: dict[str, list[_Span]], pid: int, tids: Iterator[int]) -> Iterator[Event]:
    for group in _GROUPS:
        places: list[Event] = []
        for track, span in _on_tracks(groups[group]):
            if track == len(places):
                places.append({"pid": pid, "tid": next(tids)})
                about = places[track] | {"ph": "M"}
                yield about | {"name": "thread_name", "args": {"name": group}}
                yield about | {"name": "thread_sort_index", "args": {"sort_index": about["tid"]}}
            parts = [span]
            if span.matched is not None:
                parts.append(_Span(span.began, span.matched, "waiting for other ranks", {}))
                parts.append(_Span(span.matched, span.ended, "transfer", {}))
            for began, ended, name, details, _ in parts:
                times = {"ph": "X", "cat": group, "ts": began, "dur": ended - began}
                yield places[track] | times | {"name": name, "args": details}


def _rates(one: Recording, ticks: Ticks, pid: int) -> Iterator[Event]:
    counts = [
        (sample.time, *(sum(site[way] for site in sample.traffic.values()) for way in (0, 1)))
        for sample in one.samples
    ]
    for before, after in itertools.pairwise(counts):
        if any(counts[-1][1:]) and after[0] > before[0]:
            factor = 8e-6 / (after[0] - before[0])
            sent, received = (round((after[way] - before[way]) * factor, 2) for way in (1, 2))
            counter = {"ph": "C", "pid": pid, "name": "Mbit/s", "ts": ticks(before[0])}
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
    tids = itertools.count(len(roles) + 1)  # Perfetto wants them to differ between processes too.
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
    write_events(_events(recordings), path)
