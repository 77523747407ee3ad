"""The sections on slow spare servers and on urgent tensors."""

import time

import contestants
import jobs
import numpy as np
from contestants import Timing, Work
from netlab import Cluster
from ranks import noise
from report import Table, rate_text, time_text

import byteps_like.numpy as bps

MIB = 1 << 20


def slow_spares(options):
    table = Table("n", "The spares' links", "Settled, ms", "With k=0, ms", "Ratio", "At most")
    for n, rates in (
        (4, [50]),
        (4, [250]),
        (4, [500, 500, 500, 50]),
        (4, [500, 250, 100]),
        (4, [125] * 4),
        (2, [400]),
    ):
        with Cluster(n + len(rates), 500) as lab:
            for spare, mbit in enumerate(rates):
                lab.limit(n + spare, mbit)
            (alone,) = contestants.ours(lab, Work(n, ([8 * MIB],), (3,)))
            (timing,) = contestants.ours(lab, Work(n, ([8 * MIB],), (7,), warm_up=24), len(rates))
        ratio = timing.median / alone.median
        table.add(
            n,
            ", ".join(map(str, rates)) + " Mbit/s",
            time_text(timing),
            time_text(alone),
            f"{ratio:.2f}",
            table.judge(1.05, ratio <= 1.05),
        )
    return table


def overtake(size):
    bulk = [noise.floats(8 * MIB) for _ in range(8)]
    urgent = noise.floats(size // 4)
    for _ in range(3):  # Until the rate is known, chunks and the window are those for 1 Gbit/s.
        bps.push_pull(bulk[0][: 2 * MIB], name="warm-up")
    began = time.perf_counter()
    handles = [bps.byteps_push_pull(tensor, name=f"bulk{i}") for i, tensor in enumerate(bulk)]
    time.sleep(0.3)
    waits = []
    for _ in range(15):
        bps.push_pull(np.zeros(0), name="barrier")
        sent = time.perf_counter()
        bps.synchronize(bps.byteps_push_pull(urgent, name="urgent", priority=1))
        waits.append(time.perf_counter() - sent)
    assert not all(map(bps.poll, handles)), "the queue was empty before the last urgent tensor"
    for handle in handles:
        bps.synchronize(handle)
    total = time.perf_counter() - began
    for tensor in [urgent, *bulk]:
        noise.check(tensor, 1, len(waits) * bps.size())
    return waits, total


def urgent(options):
    """A window is 8 ms of traffic."""
    table = Table("Link", "Urgent tensor", "Its time, ms", "The queue's time, ms", "At most, ms")
    for mbit, size in ((1000, 1024), (1000, 256 * 1024), (250, 64 * 1024)):
        with Cluster(6, mbit) as lab:
            results = jobs.run(overtake, size, ranks=[1] * 4, servers=2, lab=lab)
        timing = Timing(np.max([waits for waits, _ in results], axis=0).tolist(), 0)
        table.add(
            rate_text(mbit),
            f"{size // 1024} KiB",
            time_text(timing),
            f"{max(total for _, total in results) * 1000:,.0f}",
            table.judge(32, timing.median <= 0.032),
        )
    return table
