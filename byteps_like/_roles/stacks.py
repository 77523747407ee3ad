"""Describes where the script's threads are, for a rank that keeps the others waiting."""

from __future__ import annotations

import sys
import threading
import traceback

_MAX_FRAMES = 30


def describe_stacks() -> str:
    """Return the Python stack of each thread but ours. The main thread comes last."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames, parts = sys._current_frames(), []
    del frames[threading.get_ident()]
    for number in sorted(frames, key=lambda number: number == threading.main_thread().ident):
        name = names.get(number, "without a name")  # Such as PyTorch's for a GPU's backward pass.
        if not name.startswith("bps-"):
            parts.append(f"Its thread {name} is here (most recent call last):\n")
            parts += traceback.format_stack(frames[number], _MAX_FRAMES)
    return "".join(parts).rstrip()
