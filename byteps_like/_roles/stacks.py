"""Describes where the script's threads are, for a rank that keeps the others waiting."""

from __future__ import annotations

import sys
import threading
import traceback

_MAX_FRAMES = 30


def describe_stacks() -> str:
    """Return the Python stack of each thread but ours. The main thread comes last."""
    frames, parts = sys._current_frames(), []
    for thread in reversed(threading.enumerate()):
        if thread.ident in frames and not thread.name.startswith("bps-"):
            parts.append(f"Its thread {thread.name!r} is here (most recent call last):\n")
            parts += traceback.format_stack(frames[thread.ident], _MAX_FRAMES)
    return "".join(parts).rstrip()
