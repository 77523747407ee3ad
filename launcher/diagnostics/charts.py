"""Draws the report's charts as inline SVG. The page defines the colours, as classes c0 to c7."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape

_WIDTH, _HEIGHT = 920, 260
_LEFT, _TOP, _RIGHT, _BOTTOM = 60, 26, 910, 218  # The edges of the area inside the axes.
COLOURS = 8


def _ticks(highest: float) -> list[float]:
    """Choose round numbers for an axis, from 0 to at least `highest`."""
    highest = highest if highest > 0 else 1
    power = 10 ** math.floor(math.log10(highest / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _height(value: float, ticks: Sequence[float]) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * value / ticks[-1]


def _plot(marks: Iterable[str], ticks: Sequence[float], x_title: str, y_title: str) -> str:
    """Put the marks into an SVG element, with the axes' titles and a grid."""
    frame = [_text(0, 12, y_title, "start"), _text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, x_title)]
    for tick in ticks:
        y = _height(tick, ticks)
        frame.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>')
        frame.append(_text(_LEFT - 8, y + 4, f"{tick:,g}", "end"))
    label = escape(f"{y_title} by {x_title}")
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
    return "".join([opening, *frame, *marks, "</svg>"])


def legend(names: Iterable[str]) -> str:
    """Draw a legend that gives the names the colours in order."""
    keys = (
        f'<span><i class="c{index % COLOURS}"></i>{escape(name)}</span>'
        for index, name in enumerate(names)
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def columns(bars: Sequence[tuple[str, Sequence[float], str]], x_title: str, y_title: str) -> str:
    """Draw stacked columns. Each has a label, the heights of its parts, and a tooltip."""
    ticks = _ticks(max(sum(parts) for _, parts, _ in bars))
    pitch = (_RIGHT - _LEFT) / len(bars)
    width = min(0.8 * pitch, 60)
    marks = []
    for index, (label, parts, tip) in enumerate(bars):
        middle, below = _LEFT + (index + 0.5) * pitch, 0.0
        marks.append(f"<g><title>{escape(tip)}</title>")
        for colour, part in enumerate(parts):
            top, bottom = _height(below + part, ticks), _height(below, ticks)
            marks.append(
                f'<rect class="c{colour}" x="{middle - width / 2:.1f}" y="{top:.1f}" '
                f'width="{width:.1f}" height="{bottom - top:.1f}"/>'
            )
            below += part
        marks.append("</g>")
        if index % math.ceil(len(bars) / 15) == 0:
            marks.append(_text(middle, _BOTTOM + 17, label))
    return _plot(marks, ticks, x_title, y_title)


def lines(series: dict[str, list[tuple[float, float]]], x_title: str, y_title: str) -> str:
    """Draw a line through the (x, y) points of each named series."""
    points = [point for line in series.values() for point in line]
    ticks = _ticks(max((y for _, y in points), default=0))
    end = max((x for x, _ in points), default=1)

    def across(x: float) -> float:
        return _LEFT + (_RIGHT - _LEFT - 10) * x / end

    marks = [_text(across(x), _BOTTOM + 17, f"{x:,g}") for x in _ticks(end) if x <= end]
    for index, (name, line) in enumerate(series.items()):
        path = " ".join(f"{across(x):.1f},{_height(y, ticks):.1f}" for x, y in line)
        marks.append(
            f'<polyline class="c{index % COLOURS}" points="{path}">'
            f"<title>{escape(name)}</title></polyline>"
        )
    return _plot(marks, ticks, x_title, y_title)


def bar(shares: Sequence[float], first_colour: int = 0) -> str:
    """Draw a stacked bar for a table's cell. Shares that add up to 1 fill its width."""
    marks, left = [], 0.0
    for colour, share in enumerate(shares, first_colour):
        marks.append(f'<rect class="c{colour}" x="{left:.4f}" width="{share:.4f}" height="1"/>')
        left += share
    return f'<svg class="bar" viewBox="0 0 1 1" preserveAspectRatio="none">{"".join(marks)}</svg>'
