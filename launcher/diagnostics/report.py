"""Renders a summary as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from html import escape
from statistics import mean, median

from byteps_like._text import counted, listed, printable, size_text, time_text

from . import charts
from .findings import mbit_text, rate_text
from .summary import Summary
from .tables import HEADINGS

_MAX_COLUMNS = 120
_LONG_QUEUE_SECONDS = 0.02  # A healthy link queues 8 ms, because of the sending window.
_MAX_ROWS = 32
_PARTS = ("Compute", "Waiting for other ranks", "Waiting for transfers")
_COLOURS = ("#3f7fbf", "#e8a33d", "#c8524a", "#4fa37a", "#8a6bbe", "#4bb3c4", "#a0785a", "#8c949e")
_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --soft: #8881; --muted: #6b7480 }
@media (prefers-color-scheme: dark) { :root { --muted: #9aa4b0 } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 920px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em; line-height: 1.25; margin: .2em 0 .6em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 2em 0 .1em }
.note { color: var(--muted); margin: 0 0 .6em }
.finding { border-left: 4px solid #c8524a; background: var(--soft); padding: .1em 1em;
  margin: 1em 0 }
.finding p { margin: .6em 0; overflow-wrap: anywhere }
.legend { margin: .4em 0 }
.legend span { margin-right: 1.4em; display: inline-block }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em;
  background: var(--c) }
svg { display: block; width: 100% }
svg.bar { height: 14px; min-width: 12em; background: var(--soft) }
text { font-size: 12px; fill: var(--muted) }
rect { fill: var(--c) }
polyline { fill: none; stroke: var(--c); stroke-width: 2; stroke-linejoin: round }
.grid { stroke: var(--faint) }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; text-align: right; white-space: nowrap }
th { color: var(--muted); font-weight: 500 }
tr { border-bottom: 1px solid var(--faint) }
tr > :first-child { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 9em }
""" + "".join(f".c{index} {{ --c: {colour} }}\n" for index, colour in enumerate(_COLOURS))


class _Markup(str):
    """A table cell that is HTML already. All other cells are escaped."""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        texts = (cell if isinstance(cell, _Markup) else escape(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>\n"

    body = "".join(row("td", cells) for cells in rows)
    return f'<div class="table"><table>{row("th", headings)}{body}</table></div>'


def _section(key: str, title: str, note: str, *content: str) -> str:
    head = f'<h2>{title}</h2><p class="note">{escape(note)}</p>'
    return f'<section id="{key}">{head}{"".join(content)}</section>\n'


def _steps(summary: Summary) -> str:
    title, steps = "Compute and waiting", summary.steps
    if not steps:
        return _section("steps", title, "No whole step was recorded.")
    size = math.ceil(len(steps) / _MAX_COLUMNS)
    times = [(step.compute, step.for_others, step.for_transfers) for step in steps]
    bars = []
    for first in range(0, len(steps), size):
        parts = [mean(part) for part in zip(*times[first : first + size], strict=True)]
        tip = ", ".join(f"{n.lower()} {time_text(t)}" for n, t in zip(_PARTS, parts, strict=True))
        number = steps[first].step
        bars.append((str(number), [1000 * part for part in parts], f"Step {number}: {tip}"))
    note = f"The median step takes {time_text(median(map(sum, times)))}. A column is the mean of "
    note += "the ranks" + (f" over {size} steps." if size > 1 else ".")
    return _section("steps", title, note, charts.legend(_PARTS), charts.columns(bars, "step", "ms"))


def _ranks(summary: Summary) -> str:
    latest = sorted(summary.rank_times, key=lambda rank: -rank.seconds_late)[:_MAX_ROWS]
    note = "How each rank spends its time."
    if total := sum(rank.latest_in_steps for rank in summary.rank_times):
        worst = max(summary.rank_times, key=lambda rank: rank.latest_in_steps)
        note = f"Rank {worst.rank} comes last in {worst.latest_in_steps} of {total} steps."
        if worst.latest_in_steps < 1.3 * total / len(summary.rank_times):
            note = "No rank comes last much more often than the others."
    if len(latest) < len(summary.rank_times):
        note += f" These are the {len(latest)} latest ranks."
    rows = [
        (
            f"rank {rank.rank} ({rank.host})",
            _Markup(charts.bar([rank.compute, rank.for_others, rank.for_transfers])),
            f"{1 - rank.compute:.0%}",
            counted(rank.latest_in_steps, "step"),
            time_text(rank.seconds_late),
        )
        for rank in sorted(latest, key=lambda rank: rank.rank)
    ]
    table = _table(["Rank", "Its time", "Waiting", "Last in", "After the first"], rows)
    return _section("ranks", "The latest rank", note, charts.legend(_PARTS), table)


def _links(summary: Summary) -> str:
    if not summary.links:
        return _section("links", "Links", "Nothing crossed the network.")
    worst = sorted(summary.links, key=lambda link: -(link.queue_seconds or 0))
    links = summary.links if len(worst) <= charts.COLOURS else worst[:_MAX_ROWS]
    names = [link.name for link in links]
    series = {
        link.name + f" ({index})" * (names.count(link.name) > 1): [
            (moment, rate * 8e-6) for moment, rate in link.sending
        ]
        for index, link in enumerate(links[: charts.COLOURS])
    }
    longest = max(worst[0].queue_seconds or 0, _LONG_QUEUE_SECONDS)
    rows = [
        (
            link.name,
            link.interface + f", {mbit_text(link.nominal_mbit)}" * (link.nominal_mbit > 0),
            size_text(link.sent_bytes),
            size_text(link.received_bytes),
            f"{link.saved:.0%}",
            rate_text(link.bytes_per_second),
            "" if link.queue_seconds is None else time_text(link.queue_seconds),
            _Markup(charts.bar([(link.queue_seconds or 0) / longest], 2)),
        )
        for link in links
    ]
    note = "The slowest link sets the pace of all. It is the one at which chunks queue."
    if len(series) < len(worst):
        note += " Those with the longest queues are shown."
    headings = ["Host", "Interface", "Sent", "Received", "Saved", "Rate in use", "Queue", ""]
    plot = charts.lines(series, "seconds", "Mbit/s sent")
    return _section("links", "Links", note, charts.legend(series), plot, _table(headings, rows))


def _tensors(summary: Summary) -> str:
    longest = max((tensor.seconds_awaited for tensor in summary.tensors), default=0) or 1
    rows = [
        (
            printable(tensor.name),
            f"{tensor.calls:,.0f}",
            size_text(tensor.bytes / tensor.calls),
            time_text(tensor.seconds_in_flight),
            time_text(tensor.seconds_awaited),
            _Markup(charts.bar([tensor.seconds_awaited / longest], 2)),
        )
        for tensor in summary.tensors
    ]
    note = "Totals for the mean rank. A wait counts for the tensor that ends it."
    table = _table(["Tensor", "Calls", "Size", "In flight", "Awaited", ""], rows)
    return _section("tensors", "The costliest tensors", note, table)


def _tables(summary: Summary) -> str:
    if not summary.tables:
        return ""
    table = _table(HEADINGS, (table.cells() for table in summary.tables))
    note = "As last recorded, with all copies. The balance is the fullest holder beside the mean."
    return _section("tables", "Tables", note, table)


def _about(summary: Summary) -> str:
    began = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(summary.began, 0), 1e11)))
    text = (
        f"{counted(summary.ranks, 'rank')} on {counted(summary.hosts, 'host')} and "
        f"{counted(summary.servers, 'server')}, {began}. Clocks agree within "
        f"{time_text(summary.clock_doubt_seconds)}."
    )
    if summary.missing_ranks:
        text += f" There is no recording of rank {listed(summary.missing_ranks)}."
    return text


def page(summary: Summary) -> str:
    """Return the whole page."""
    findings = "".join(
        f'<div class="finding" data-kind="{finding.kind}"><p>{escape(finding.problem)}</p>'
        f"<p><b>Fix:</b> {escape(finding.fix)}</p></div>\n"
        for finding in summary.findings
    )
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>byteps_like job {summary.job}</title><style>{_STYLE}</style></head>
<body><p class="note">{escape(_about(summary))}</p>
<h1 id="verdict">{escape(summary.verdict)}</h1>
{findings}{_steps(summary)}{_ranks(summary)}{_links(summary)}{_tensors(summary)}
{_tables(summary)}</body></html>
"""
