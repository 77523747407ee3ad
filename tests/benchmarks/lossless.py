"""The sections that sum real gradients, and those on what their coder costs."""

import platform
import statistics
import subprocess
import tempfile
from collections import defaultdict
from functools import partial

import contestants
import numpy as np
from contestants import MIB, WITHOUT_CODER, each_of, one_tensor
from gradients import sample
from jobs import ROOT
from netlab import Cluster
from report import FiveRuns, Table, bars, rate_text, time_text

MODELS = {"distilgpt2": "distilgpt2", "resnet50": "ResNet-50"}
WITHOUT_SPARES = {"float32": 1.12, "bfloat16": 1.28, "autocast": 1.9}
WITH_SPARES = {"float32": 1.42, "autocast": 2.4}


def _sums(hosts, kinds):
    """`kinds` are pairs of a model and a precision."""
    return each_of(hosts, "gradients", [sample(*kind, hosts) for kind in kinds], 5)


def _time_peers(lab, hosts):
    """Returns Gloo's timing for each precision, and that of the lossy hook.

    Their times do not depend on the values, so they sum one model's gradients of each type.
    """
    wide, narrow = ("distilgpt2", "autocast"), ("distilgpt2", "bfloat16")
    float32, bfloat16 = contestants.gloo(lab, _sums(hosts, [wide, narrow]))
    (lossy,) = contestants.lossy_gloo(lab, _sums(hosts, [wide]))
    return {"float32": float32, "autocast": float32, "bfloat16": bfloat16}, lossy


def _draw_headline(gloo, timings):
    """`timings` has ours with n=4, by k, precision and model. A bar shows the slower model."""
    ours = {
        f"byteps_like, {spares or 'no'} spare servers, {precision}": max(
            (timings[spares, precision, model] for model in MODELS), key=lambda one: one.median
        )
        for precision in WITH_SPARES
        for spares in (0, 4)
    }
    label = "ms to sum 16 MiB of real gradients on 4 workers at 500 Mbit/s"
    bars("headline.svg", {"Gloo's all-reduce, float32 or autocast": gloo}, ours, xlabel=label)


def _gradients_table():
    headings = "n", "k", "Gradients", "Model", "byteps_like, ms", "Gloo's best setting", "Gloo, ms"
    return Table(*headings, "Gain", "Target", "Gloo with the lossy hook, ms")


def _compare(table, hosts, targets_by_spares):
    """Adds the rows for so many workers, at 500 Mbit/s. Returns what `_draw_headline` takes."""
    timings = {}
    with Cluster(hosts + max(targets_by_spares), 500) as lab:
        gloo, lossy = _time_peers(lab, hosts)
        for spares, targets in targets_by_spares.items():
            kinds = [(model, precision) for precision in targets for model in MODELS]
            results = contestants.ours(lab, _sums(hosts, kinds), spares)
            for (model, precision), ours in zip(kinds, results, strict=True):
                timings[spares, precision, model] = ours
                peer, target = gloo[precision], targets[precision]
                gain = peer.median / ours.median
                table.add(
                    *(hosts, spares, precision, MODELS[model], time_text(ours)),
                    *(peer.setting, time_text(peer), f"{gain:.2f}"),
                    table.judge(target, gain >= target),
                    time_text(lossy) if precision == "autocast" else "",
                )
    return gloo["float32"], timings


def real_gradients(options):
    table = _gradients_table()
    timings = _compare(table, 4, {0: WITHOUT_SPARES, 4: WITH_SPARES})
    if options.write:
        _draw_headline(*timings)
    return table


def fewer_workers(options):
    table = _gradients_table()
    for hosts in (2, 3):
        _compare(table, hosts, {0: WITHOUT_SPARES})
    return table


def sixteen_hosts(options):
    """At 250 Mbit/s, with n=k=8."""
    table, kinds = FiveRuns(), [(model, "float32") for model in MODELS]
    with Cluster(16, 250) as lab:
        (gloo,) = contestants.gloo(lab, _sums(8, kinds[:1]))
        runs = [contestants.ours(lab, _sums(8, kinds), 8) for _ in range(table.RUNS)]
    for name, timings in zip(MODELS.values(), zip(*runs, strict=True), strict=True):
        table.compare(f"{name}, float32", timings, "Gloo", gloo, 1.7)
    return table


def coder_cost(options):
    """Compares the default with no coder, where coding cannot pay. There are two hosts."""
    table = Table("Data", "Link", "By default, ms", "Without the coder, ms", "Ratio", "Target")
    real = [sample("distilgpt2", precision, 2) for precision in WITHOUT_SPARES]
    for labels, mbit, work, turns in (
        (["Random bits"], 1000, one_tensor(2, 16 * MIB, 7), 1),
        (["Random bits"], None, one_tensor(2, 16 * MIB, 60), 5),
        (WITHOUT_SPARES, None, each_of(2, "gradients", real, 40), 5),
    ):
        with Cluster(2, mbit) as lab:
            run = partial(contestants.ours, lab, work)
            timings = contestants.in_turns(turns, [run], [partial(run, variables=WITHOUT_CODER)])
        for label, default, without in zip(labels, *timings, strict=True):
            ratio = without.median / default.median
            table.add(
                *(label, rate_text(mbit), time_text(default), time_text(without)),
                *(f"{ratio:.2f}", table.judge(0.98, ratio >= 0.98)),
            )
    return table


def _time_kernels(dtype, file):
    """Yields each vector kernel's name, with the medians of the size left and of its two rates."""
    program = f"../build/native/coder-{platform.machine()}"
    subprocess.run(["make", "-s", "-C", ROOT / "tests", program], check=True, timeout=600)
    number = {"bfloat16": "1", "float32": "2"}[dtype]  # In the core's DType.
    command = [ROOT / "tests" / program, number, str(32 << 10), file]
    passes = defaultdict(list)
    for line in subprocess.check_output(command, text=True, timeout=600).splitlines():
        kernel, *figures = line.split()
        passes[kernel].append(map(float, figures))
    for kernel, figures in passes.items():
        if kernel != "portable":
            yield kernel, *map(statistics.median, zip(*figures, strict=True))


def coder(options):
    headings = "Gradients", "Kernel", "Size that is left", "Coding, GB/s", "Decoding, GB/s"
    table = Table(*headings, "Target")
    samples = {precision: sample("distilgpt2", precision, 4) for precision in WITHOUT_SPARES}
    with tempfile.NamedTemporaryFile() as total:
        sum(np.fromfile(file, np.float32) for file in samples["autocast"][1]).tofile(total.name)
        samples["autocast, a sum of four"] = "float32", [total.name]
        for label, (dtype, files) in samples.items():
            for kernel, size, *rates in _time_kernels(dtype, files[0]):
                cells = f"{size:.2f}", *(f"{rate / 1e9:.1f}" for rate in rates)
                table.add(label, kernel, *cells, table.judge(3, min(rates) >= 3e9))
    return table
