"""The sections on how well the links are filled. They send random bits."""

import functools
import re
import runpy
import statistics

import contestants
from contestants import MIB, Work
from jobs import BPS, ROOT, Job
from netlab import Cluster
from report import Table, rate_text, size_text, time_text


def link_bytes_per_byte(n, k):
    """What the speed model puts on the busiest link, each way, for each byte of gradients."""
    k = min(k, n)
    return 2 * n * (n - 1) / (n * n + k * n - 2 * k)


def push_and_pull(options):
    table = Table("Link", "`bps bench`, Gbit/s", "`iperf3 --bidir`, Gbit/s", "Share", "Target")
    for mbit, iterations, target in ((1000, 20, 0.95), (None, 200, 0.70)):
        with (
            Cluster(2, mbit) as lab,
            Job(1, 1, lab, TOTAL_DURATION=iterations, LOG_DURATION=4) as job,
        ):
            link = max(contestants.iperf3(lab, True, streams) for streams in (1, 2)) * 8e-9
            job.start_all(["bench"], launcher=[BPS]).succeed()
            rates = [float(x) for x in re.findall(r"goodput: (\S+)", job.workers[0].output)]
        rate = statistics.median(rates)
        table.add(
            rate_text(mbit),
            f"{rate:.3g} ({min(rates):.3g} to {max(rates):.3g})",
            f"{link:.3g}",
            f"{rate / link:.1%}",
            table.judge(f"{target:.0%}", rate >= target * link),
        )
    return table


@functools.cache
def tensor_lists():
    import torch

    models = runpy.run_path(str(ROOT / "example/pytorch/models.py"))
    with torch.device("meta"):
        resnet, vgg = (
            [parameter.numel() for parameter in models[name]().parameters()]
            for name in ("resnet50", "vgg16")
        )
    width = 768
    block = [width] * 4  # Two layer norms, then the weights and biases of four linear layers.
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [inputs * outputs * width * width, outputs * width]
    gpt2 = [50257 * width, 1024 * width, *block * 12, width, width]
    return {"ResNet-50": resnet, "VGG-16": vgg, "GPT-2": gpt2}


def limit(options):
    table = Table("Tensors", "Link", "Delay", "n", "k", "Time, ms", "Of the limit", "Target")
    set_ups = [
        # The bytes or the model, the rate, the one-way delay, n and k.
        *((8 * MIB, 100, 0, n, k) for n, k in ((4, 0), (4, 4))),
        *((16 * MIB, 250, 0, n, k) for n, k in ((2, 0), (3, 1), (5, 3), (4, 6), (8, 0), (8, 3))),
        *((128 * MIB, 2500, 0, n, k) for n, k in ((2, 0), (3, 3))),
        (256 * MIB, 5000, 0, 2, 0),
        *((32 * MIB, 250, delay, 4, k) for delay, k in ((2, 0), (2, 2), (5, 4))),
        (128 * MIB, 1000, 3, 2, 0),
        *((model, 1000, 0, 4, k) for model in tensor_lists() for k in (0, 4)),
    ]
    rates = {}
    for tensors, mbit, delay, n, k in set_ups:
        if mbit not in rates:
            with Cluster(2, mbit) as lab:
                rates[mbit] = contestants.iperf3(lab)
        lengths = [tensors // 4] if isinstance(tensors, int) else tensor_lists()[tensors]
        with Cluster(n + k, mbit, delay) as lab:
            iterations = 5 if sum(lengths) < 100e6 else 3
            (timing,) = contestants.ours(lab, Work(n, (lengths,), (iterations,)), k)
        share = 4 * sum(lengths) * link_bytes_per_byte(n, k) / rates[mbit] / timing.median
        table.add(
            size_text(tensors) if isinstance(tensors, int) else f"{tensors}: {len(lengths)}",
            rate_text(mbit),
            f"{delay} ms" if delay else "",
            n,
            k,
            time_text(timing),
            f"{share:.1%}",
            table.judge("93%", share >= 0.93),
        )
    return table
