"""Converts one rank's recording to BytePS's comm.json."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from .recordings import Recording, read
from .trace_file import Event, write_events


def _events(recording: Recording) -> Iterator[Event]:
    keys: dict[str, str] = {}
    for operation in recording.operations:
        tensor = f"Comm.byteps.{operation.name}"
        key = keys.setdefault(tensor, str(len(keys) << 16))
        began, matched, ended = (
            round((time - recording.began + recording.calendar) * 1e6)
            for time in (operation.began, operation.matched, operation.ended)
        )
        # A small tensor travels with its match request, so all of its time counts as PUSH.
        matched = matched if matched < ended else began
        spans = [
            (tensor, "total", began, ended),
            (f"{tensor}.COORDINATE_PUSH", key, began, matched),
            (f"{tensor}.PUSH", key, matched, ended),
        ]
        for name, track, start, end in spans:
            common = {"ph": "X", "cat": "Comm", "pid": tensor, "tid": track}
            yield common | {"name": name, "ts": start, "dur": end - start, "args": {"name": tensor}}


def write(source: Path, target: Path) -> None:
    """Convert the recording `source`. Writes nothing if the job never reached a recorded step."""
    if (recording := read(source)) and recording.operations:
        target.parent.mkdir(exist_ok=True)
        write_events(_events(recording), target)
