"""The sections on zeros, rows, compression and asynchronous steps."""

import resource
import runpy
import statistics
import time

import contestants
import jobs
from contestants import MIB, MLP, Work
from netlab import Cluster
from report import Comparisons, Table, plot, time_text

SHARES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 0.95, 1)
ROWS = 41_000, 128, 1_000_000
FEEDBACK = {"ef": "vanilla"}
COMPRESSORS = {
    "onebit": {"compressor": "onebit", "scaling": True} | FEEDBACK,
    "topk of 1%": {"compressor": "topk", "k": 0.01} | FEEDBACK,
}


def zeros(options):
    table = Table("Set", "Blocks, ms", "Gain", "Rows, ms", "Gain")
    length, series = 64 * MIB // 4, {}
    with Cluster(4, 1000) as lab:
        one_percent = Work(4, ((length, 256, 0.01),), (5,), task="blocks")
        (gloo,) = contestants.gloo(lab, one_percent)
        cases = [(length, block, share) for block in (256, 100) for share in SHARES]
        timings = contestants.ours(lab, Work(4, cases, (5,) * len(cases), task="blocks"))
        (dense,) = contestants.ours(lab, Work(4, ([length],), (5,)))
    columns = {"Blocks": timings[: len(SHARES)], "Rows": timings[len(SHARES) :]}
    for share, *row in zip(SHARES, *columns.values(), strict=True):
        cells = []
        for name, timing in zip(columns, row, strict=True):
            series.setdefault(name, []).append(gain := dense.median / timing.median)
            cells += [time_text(timing), table.judge(f"{gain:.2f}", gain >= 0.98)]
        table.add(f"{share * 100:g}%", *cells)
    gain = gloo.median / columns["Blocks"][SHARES.index(0.01)].median
    verdict = table.judge(f"{gain:.1f} over it", gain >= 10)
    table.add(f"1%, by Gloo: {gloo.setting}", time_text(gloo), verdict, "", "")
    if options.write:
        ticks = {share: f"{share * 100:g}%" * (share not in (0.8, 0.95)) for share in SHARES}
        labels = {
            "xlabel": "Share that each rank has set",
            "ylabel": "Times as fast as a dense sum",
        }
        plot("sparsity.svg", ticks, series, "Dense", **labels)
    return table


def _one_sum_of_rows():
    """The result's bytes, and what the sum has added to the peak of this rank's memory."""
    from ranks import noise
    from ranks.models import zipf_rows

    import byteps_like.numpy as bps

    ids = zipf_rows(bps.rank(), ROWS[0], ROWS[2]).numpy()
    values = noise.floats(ROWS[0] * ROWS[1]).reshape(ROWS[:2])
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # The peak starts again from what is in use.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _, merged = bps.push_pull_rows(ids, values, ROWS[2])
    return merged.nbytes, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def rows(options):
    headings = "n=k", "byteps_like, ms", "Our `allgather`, ms", "Gloo, ms", "Gain over the faster"
    table = Table(*headings, "Received, of the distinct rows", "Memory, of the same")
    for hosts in (4, 8):
        work = Work(hosts, (ROWS,), (5,), task="rows")
        with Cluster(2 * hosts, 1000) as lab:
            results = jobs.run(_one_sum_of_rows, ranks=[1] * hosts, servers=hosts, lab=lab)
            distinct = results[0][0]
            received = max(max(lab.traffic(host)) for host in range(hosts)) / distinct
            (merged,) = contestants.ours(lab, work, hosts)
            (gathered,) = contestants.ours(lab, work, hosts, gathers=True)
            (gloo,) = contestants.gloo(lab, work)
        gain = min(gathered.median, gloo.median) / merged.median
        table.add(
            hosts,
            *map(time_text, (merged, gathered, gloo)),
            table.judge(f"{gain:.2f}", gain > 1),
            table.judge(f"{received:.2f}", received <= 1.1),
            f"{max(memory for _, memory in results) / distinct:.1f}",
        )
    return table


def compression(options):
    table, work = Comparisons(), Work(4, (MLP,), (5,), task="steps", warm_up=3)
    with Cluster(8, 200) as lab:
        peers = [("DDP on Gloo", contestants.gloo(lab, work), 6)]
        for hook in (
            "fp16",
            "PowerSGD",
        ):  # The latter has one bucket, so its sums keep their order.
            buckets = 4 if hook == "fp16" else 100
            timing = contestants.gloo_once(lab, work, "cubic", hook=hook, bucket_mb=buckets)
            peers.append(("DDP on Gloo", timing, 0))
        for name, params in COMPRESSORS.items():
            ours = contestants.ours(lab, work, 4, compression=params)
            for peer in peers:
                table.compare(name, ours, *peer)
    return table


class _Digits:
    def __init__(self, seed, params=None, momentum=0.9):
        import torch

        import byteps_like.torch as bps

        example = runpy.run_path(str(jobs.ROOT / "example/pytorch/train_digits.py"))
        (self.images, self.labels), self.held_out = example["load_data"](), example["TEST_IMAGES"]
        torch.manual_seed(seed)
        self.model, compression = example["make_model"](), bps.Compression.none
        if params:
            compression = bps.Compression.from_params(params | {"momentum": "nesterov"}, momentum)
        plain = torch.optim.SGD(self.model.parameters(), 0.1, momentum * (not params))
        self.optimizer = bps.DistributedOptimizer(plain, compression=compression)
        self.own = torch.arange(self.held_out + bps.rank(), len(self.labels), bps.size())
        self.shuffle = torch.Generator().manual_seed(100 * seed + bps.rank())

    def batches(self, epochs):
        import torch

        for _ in range(epochs):
            yield from self.own[torch.randperm(len(self.own), generator=self.shuffle)].split(15)

    def step(self, batch):
        import torch

        self.optimizer.zero_grad()
        guesses = self.model(self.images[batch])
        torch.nn.functional.cross_entropy(guesses, self.labels[batch]).backward()
        self.optimizer.step()

    def accuracy(self):
        guesses = self.model(self.images[: self.held_out]).argmax(1)
        return 100 * (guesses == self.labels[: self.held_out]).float().mean().item()


def _accuracies():
    found = {}
    for name, params in {"None": None, **COMPRESSORS}.items():
        for seed in range(5):
            digits = _Digits(seed, params)
            for batch in digits.batches(40):
                digits.step(batch)
            found.setdefault(name, []).append(digits.accuracy())
    return found


def accuracy(options):
    table = Table("Compressor", "Test accuracy over five seeds, %", "Points lost", "Target")
    found = jobs.run(_accuracies, ranks=[1] * 4, BYTEPS_MIN_COMPRESS_BYTES=0)[0]
    for name, values in found.items():
        lost = statistics.mean(found["None"]) - statistics.mean(values)
        text = f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"
        table.add(
            name,
            text,
            *(("", "") if name == "None" else (f"{lost:.1f}", table.judge(1, lost <= 1))),
        )
    return table


def _steps_in_a_while(slowness):
    import byteps_like.torch as bps

    digits, steps = _Digits(0, momentum=0), 0
    bps.barrier()
    began = time.monotonic()
    for batch in digits.batches(10**6):
        time.sleep(0.04 * (slowness if bps.rank() == 3 else 1))
        digits.step(batch)
        steps += 1
        if (elapsed := time.monotonic() - began) > 25:
            break
    bps.finish_async()
    return steps / elapsed, digits.accuracy()


def asynchronous(options):
    headings = "Steps", "Slow worker", "The others' steps each second", "Of their rate", "Target"
    table = Table(*headings, "Test accuracy after 25 s, %", "Target")
    with Cluster(8, 1000) as lab:
        for is_async, slowness in ((1, 1), (1, 4), (0, 4)):
            options = {"ranks": [1] * 4, "servers": 4, "lab": lab, "BYTEPS_ENABLE_ASYNC": is_async}
            results = jobs.run(_steps_in_a_while, slowness, **options)
            rate = min(rate for rate, _ in results[:3])
            if slowness == 1:
                alone = rate
            kept, is_judged = rate / alone, is_async and slowness != 1
            table.add(
                "Asynchronous" if is_async else "Synchronous",
                "One" if slowness != 1 else "None",
                f"{rate:.1f}",
                f"{kept:.0%}",
                table.judge("90%", kept >= 0.9) if is_judged else "",
                f"{results[0][1]:.1f}",
                table.judge("95", results[0][1] > 95) if is_judged else "",
            )
    return table
