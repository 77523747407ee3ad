"""Tables and the plot, written into the manual between its markers."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import psutil
from jobs import ROOT

PAGE = ROOT / "docs/performance.md"
PLOTS = ROOT / "docs"


def size_text(size):
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.3g} {unit}"
    return f"{size} B"


def rate_text(mbit):
    if mbit is None:
        return "no limit"
    return f"{mbit / 1000:g} Gbit/s" if mbit >= 1000 else f"{mbit} Mbit/s"


def _milliseconds(seconds):
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def time_text(timing):
    """The median, and the range that holds the middle 80% of the rounds."""
    ordered = sorted(timing.seconds)
    cut = len(ordered) // 10
    low, high = _milliseconds(ordered[cut]), _milliseconds(ordered[-1 - cut])
    return f"{_milliseconds(timing.median)} ({low} to {high})"


def machine_text():
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    name, cores = facts.get("model name", os.uname().machine), len(os.sched_getaffinity(0))
    model = f" (family {facts['cpu family']}, model {facts['model']})" if "model" in facts else ""
    return f"{cores} cores of {name}{model}"


class Table:
    """Prints each row as it comes, and remembers whether a target was missed."""

    def __init__(self, *headings, page=PAGE):
        self.lines, self.missed, self.page = [], False, page
        self.add(*headings)
        self.add(*["---"] * len(headings))

    def add(self, *cells):
        self.lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(self.lines[-1], flush=True)

    def judge(self, text, met):
        self.missed |= not met
        return text if met else f"**{text}, missed**"

    def write(self, section, began):
        """`began` is psutil.cpu_times() from before the section."""
        pattern = rf"(<!-- {section} -->\n).*?(<!-- end -->)"
        ended = psutil.cpu_times()
        stolen = (ended.steal - began.steal) / (sum(ended) - sum(began))
        caption = f"Section `{section}`, on {machine_text()}, with {stolen:.1%} stolen."
        body = "\n".join(self.lines) + f"\n\n*{caption}*\n"
        page, count = re.subn(
            pattern, lambda m: m[1] + body + m[2], self.page.read_text(), flags=re.S
        )
        assert count == 1, f"{self.page} has no place for {section}"
        self.page.write_text(page)


@contextmanager
def _axes(file, height):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "performance"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, height), layout="constrained")
    yield axes
    figure.savefig(PLOTS / file, metadata={"Date": None, "Creator": None})


def bars(file, theirs, ours, **labels):
    """Both map names to times."""
    with _axes(file, 2.4) as axes:
        for timings, colour in ((theirs, "darkgray"), (ours, "tab:blue")):
            lengths = [1000 * timing.median for timing in timings.values()]
            axes.bar_label(axes.barh(list(timings), lengths, color=colour), fmt="%.0f", padding=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(**labels)


def plot(file, ticks, series, baseline, **labels):
    """`ticks` maps places on a logarithmic axis to their texts, and `series` names to ratios."""
    with _axes(file, 4) as axes:
        for (name, ratios), marker in zip(series.items(), "osD^", strict=False):
            axes.plot(list(ticks), ratios, marker=marker, label=name)
        axes.axhline(1, color="gray", linestyle="--", label=baseline)
        axes.set_xscale("log")
        axes.set_xticks(list(ticks), list(ticks.values()), rotation=45)
        axes.minorticks_off()
        axes.set(ylim=(0, None), **labels)
        axes.grid(alpha=0.3)
        axes.legend()
