"""One rank's recording as BytePS's comm.json."""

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
            round((time - recording.began + recording.calendar) * 1e6) for time in operation[:3]
        )
        matched = matched if matched < ended else began  # A small tensor goes with its offer.
        spans = [
            (tensor, "total", began, ended),
            (f"{tensor}.COORDINATE_PUSH", key, began, matched),
            (f"{tensor}.PUSH", key, matched, ended),
        ]
        for name, track, start, end in spans:
            place = {"ph": "X", "cat": "Comm", "pid": tensor, "tid": track}
            yield place | {"name": name, "ts": start, "dur": end - start, "args": {"name": tensor}}


def write(source: Path, target: Path) -> None:
    """Nothing, if the job never came to the first step that was asked for."""
    if (recording := read(source)) and recording.operations:
        target.parent.mkdir(exist_ok=True)
        write_events(_events(recording), target)
