"""Numbers and foreign names, as a status or a report shows them."""

from __future__ import annotations

from collections.abc import Iterable


def printable(text: str | bytes) -> str:
    """With escapes for whatever a terminal would obey, or is no UTF-8."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def listed(items: Iterable[object], most: int = 6) -> str:
    texts = list(map(str, items))
    if len(texts) > most:
        texts[most - 1 :] = [f"{len(texts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def time_text(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1000, 3):.3g} ms"


def size_text(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= 0.9995 * factor:
            return f"{size / factor:.3g} {unit}" if size < 999e9 else f"{size / 1e9:,.0f} GB"
    return f"{size:.0f} B"
