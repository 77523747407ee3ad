"""Formats numbers, lists and other processes' names for messages and reports."""

from __future__ import annotations

from collections.abc import Iterable


def printable(text: str | bytes) -> str:
    """Return `text` with escapes for whatever a terminal would obey, or is not UTF-8."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    """Return "1 rank" or "2 ranks", for example."""
    return f"{count} {noun}" + "s" * (count != 1)


def listed(items: Iterable[object], most: int = 6) -> str:
    """Return "a, b and c". Of more than `most` items, the last ones are only counted."""
    texts = list(map(str, items))
    if len(texts) > most:
        texts[most - 1 :] = [f"{len(texts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def time_text(seconds: float) -> str:
    """Return a time to three digits, in s or ms."""
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1000, 3):.3g} ms"


def size_text(size: float) -> str:
    """Return a number of bytes to three digits, in decimal units."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}" if size < 999e9 else f"{size / 1e9:,.0f} GB"
    return f"{size:.0f} B"
