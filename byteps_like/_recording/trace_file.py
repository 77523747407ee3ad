"""Writes events in Chrome's trace format."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def write_events(events: Iterable[Event], path: Path) -> None:
    """Write a trace atomically, so that it is whole even if several hosts write it at once."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("w") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            for number, event in enumerate(events):
                file.write((",\n" if number else "\n") + json.dumps(event))
            file.write("\n]}\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
