"""The benchmarks' tables and plots, and how they are written into the manual.

A page holds the table of the section NAME between the comments <!-- NAME --> and <!-- end -->.
"""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import psutil
from jobs import ROOT

PAGE = ROOT / "docs/reference/performance.md"
PLOTS = ROOT / "docs/images"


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
    """Returns the median in ms, with the range of the middle 80% of the iterations."""
    ordered = sorted(timing.seconds)
    cut = len(ordered) // 10
    low, high = _milliseconds(ordered[cut]), _milliseconds(ordered[-1 - cut])
    return f"{_milliseconds(timing.median)} ({low} to {high})"


def machine_text():
    """Returns the number of usable cores, and the model of the processor."""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    name, cores = facts.get("model name", os.uname().machine), len(os.sched_getaffinity(0))
    model = f" (family {facts['cpu family']}, model {facts['model']})" if "model" in facts else ""
    return f"{cores} cores of {name}{model}"


class Table:
    """A Markdown table that prints each row as it is added, and remembers a missed target."""

    def __init__(self, *headings, page=PAGE):
        self.lines, self.missed, self.page = [], False, page
        self.add(*headings)
        self.add(*["---"] * len(headings))

    def add(self, *cells):
        self.lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(self.lines[-1], flush=True)

    def judge(self, text, met):
        """Returns the cell for the target `text`, which is marked unless the target is `met`."""
        self.missed |= not met
        return text if met else f"**{text}, missed**"

    def write(self, section, began):
        """Replaces the section's table in the page, and adds a line that names the machine.

        `began` is psutil.cpu_times() from before the section ran. It gives the share of the time
        that the hypervisor has stolen since then.
        """
        pattern = rf"(<!-- {section} -->\n).*?(<!-- end -->)"
        ended = psutil.cpu_times()
        stolen = (ended.steal - began.steal) / (sum(ended) - sum(began))
        caption = f"Section `{section}`, on {machine_text()}, with {stolen:.1%} stolen."
        body = "\n".join(["", *self.lines, "", f"*{caption}*", "", ""])
        page, count = re.subn(
            pattern, lambda m: m[1] + body + m[2], self.page.read_text(), flags=re.S
        )
        assert count == 1, f"{self.page} needs one pair of markers for {section}"
        self.page.write_text(page)


class Comparisons(Table):
    def __init__(self):
        super().__init__(
            "Work", "byteps_like, ms", "Peer and its best setting", "Peer, ms", "Gain", "Target"
        )

    def compare(self, label, ours, peer_name, peer, target):
        (ours,), (peer,) = ours, peer
        gain = peer.median / ours.median
        self.add(
            label,
            time_text(ours),
            f"{peer_name}: {peer.setting}",
            time_text(peer),
            f"{gain:.2f}",
            self.judge(target or "", gain >= target),
        )


class FiveRuns(Table):
    """Compares each of five jobs with the peer. The worst one must meet the target."""

    RUNS = 5

    def __init__(self):
        headings = "Work", "byteps_like in each run, ms", "Peer and its best setting", "Peer, ms"
        super().__init__(*headings, "Gain in the worst run", "In the best", "Target")

    def compare(self, label, runs, peer_name, peer, target):
        gains = [peer.median / run.median for run in runs]
        self.add(
            label,
            ", ".join(_milliseconds(run.median) for run in runs),
            f"{peer_name}: {peer.setting}",
            time_text(peer),
            f"{min(gains):.2f}",
            f"{max(gains):.2f}",
            self.judge(target, min(gains) >= target),
        )


@contextmanager
def _axes(file, height):
    """Yields axes to draw on, and then saves the figure among the manual's images."""
    import matplotlib  # Only --write needs it.

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "performance"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, height), layout="constrained")
    yield axes
    figure.savefig(PLOTS / file, metadata={"Date": None, "Creator": None})


def bars(file, theirs, ours, **labels):
    """Draws a bar for each timing. `theirs` and `ours` map the bars' labels to timings."""
    with _axes(file, 2.8) as axes:
        for timings, colour in ((theirs, "darkgray"), (ours, "tab:blue")):
            lengths = [1000 * timing.median for timing in timings.values()]
            axes.bar_label(axes.barh(list(timings), lengths, color=colour), fmt="%.0f", padding=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(**labels)


def plot(file, ticks, series, baseline, **labels):
    """Draws ratios over a logarithmic axis, with a line labelled `baseline` at the ratio 1.

    `ticks` maps each x value to its label. `series` maps each curve's name to its ratios.
    """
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
