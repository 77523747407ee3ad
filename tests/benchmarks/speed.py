"""The sections that compare times: with the peers, and with the limit that the links set."""

import functools
import re
import runpy
import statistics

import contestants
from contestants import Work
from jobs import BPS, ROOT, Job
from netlab import Cluster
from report import Table, bars, plot, rate_text, size_text, time_text

MIB = 1 << 20
MLP = {"widths": (1024, 2048, 2048, 1024, 256), "batch": 8}  # 35 MB
TURNS = 5


def one_tensor(hosts, size, rounds, ranks_per_host=1):
    return Work(hosts, ([size // 4],), (rounds,), ranks_per_host)


def link_bytes_per_byte(n, k):
    """What the speed model puts on the busiest link, each way, for each byte of gradients."""
    k = min(k, n)
    return 2 * n * (n - 1) / (n * n + k * n - 2 * k)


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


def targets(options):
    table = Comparisons()
    compare = table.compare
    with Cluster(8, 1000) as lab:
        work = one_tensor(4, 64 * MIB, 7)
        gloo, shown = contestants.gloo(lab, work), {}
        for spares, target in ((0, 0.98), (2, 1.19), (4, 1.42)):
            label, ours = f"64 MiB, 1 Gbit/s, n=4, k={spares}", contestants.ours(lab, work, spares)
            compare(label, ours, "Gloo", gloo, target)
            shown[f"byteps_like, {spares or 'no'} spare servers"] = ours[0]
        horovod = contestants.horovod(lab, work, options.horovod)
        compare(label, ours, "Horovod", horovod, 1.42)
    if options.write:
        peers = {"Horovod's all-reduce": horovod[0], "Gloo's all-reduce": gloo[0]}
        bars("headline.svg", peers, shown, xlabel="ms to sum 64 MiB on 4 workers at 1 Gbit/s")
    for label, hosts, mbit, spares, work, target in (
        ("16 MiB, 250 Mbit/s, n=k=8", 16, 250, 8, one_tensor(8, 16 * MIB, 7), 1.65),
        (
            "Step of a 35 MB MLP, 500 Mbit/s, n=k=4",
            8,
            500,
            4,
            Work(4, (MLP,), (9,), 1, "steps"),
            1.35,
        ),
    ):
        with Cluster(hosts, mbit) as lab:
            ours, peer = contestants.ours(lab, work, spares), contestants.gloo(lab, work)
            compare(label, ours, "DDP on Gloo" if work.task == "steps" else "Gloo", peer, target)
    runs = {"Gloo": contestants.gloo_runs, "Open MPI": contestants.open_mpi_runs}
    for label, work, gains in (
        ("64 MiB, 2 hosts, no limit", one_tensor(2, 64 * MIB, 20), {"Gloo": 2}),
        ("4 bytes, n=4, no limit", one_tensor(4, 4, 400), {"Gloo": 2}),
        (
            "64 MiB, 2 ranks on one host",
            one_tensor(1, 64 * MIB, 20, ranks_per_host=2),
            {"Gloo": 3, "Open MPI": 1.5},
        ),
    ):
        with Cluster(work.hosts) as lab:
            ours, *peers = contestants.in_turns(
                TURNS,
                [functools.partial(contestants.ours, lab, work)],
                *(runs[name](lab, work) for name in gains),
            )
        for (name, target), peer in zip(gains.items(), peers, strict=True):
            compare(label, ours, name, peer, target)
    return table


def push_and_pull(options):
    table = Table("Link", "`bps bench`, Gbit/s", "`iperf3 --bidir`, Gbit/s", "Share", "Target")
    for mbit, rounds, target in ((1000, 20, 0.95), (None, 200, 0.70)):
        with Cluster(2, mbit) as lab, Job(1, 1, lab, TOTAL_DURATION=rounds, LOG_DURATION=4) as job:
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
        # A label, the rate, the one-way delay, n and k.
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
            rounds = 5 if sum(lengths) < 100e6 else 3
            (timing,) = contestants.ours(lab, Work(n, (lengths,), (rounds,)), k)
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


def sizes(options):
    """With no spare server, where a parameter server has the least to gain."""
    all_sizes = [4, 64, *(1024 << shift for shift in range(0, 21, 2))]
    set_ups = {
        "n=4, 1 Gbit/s": (4, 1, 1000),
        "n=4, no limit": (4, 1, None),
        "2 ranks on one host": (1, 2, None),
    }
    columns = {}
    for name, (hosts, ranks, mbit) in set_ups.items():
        rounds = [min(max((64 if mbit else 512) * MIB // size, 2), 100) for size in all_sizes]
        work = Work(
            hosts, tuple([size // 4] for size in all_sizes), tuple(rounds), ranks, warm_up=1
        )
        with Cluster(hosts, mbit) as lab:
            pairs = zip(contestants.ours(lab, work), contestants.gloo(lab, work), strict=True)
        columns[name] = [(ours, gloo.median / ours.median) for ours, gloo in pairs]
    table = Table("Size", *(text for name in columns for text in (f"{name}: ms", "Gain")))
    for size, *cells in zip(all_sizes, *columns.values(), strict=True):
        texts = [
            (time_text(ours), table.judge(f"{gain:.2f}", gain >= 0.98)) for ours, gain in cells
        ]
        table.add(size_text(size), *(text for pair in texts for text in pair))
    if options.write:
        series = {name: [gain for _, gain in cells] for name, cells in columns.items()}
        labels = {"xlabel": "Tensor size", "ylabel": "Times as fast as Gloo"}
        plot("performance.svg", {n: size_text(n) for n in all_sizes}, series, "Gloo", **labels)
    return table
