"""The sections on PyTorch: steps and collectives beside Gloo's, and what the wrapper costs."""

import resource
import runpy
import statistics
import time

import contestants
import jobs
from contestants import Timing, Work
from netlab import Cluster
from report import Table, time_text
from speed import MIB, MLP, Comparisons

DISTILGPT2 = {"layers": 6, "tokens": 32}
COLLECTIVES = ("allgather", "broadcast", "alltoall", "reducescatter")


def pytorch(options):
    """At 500 Mbit/s, with n=k=4."""
    table = Comparisons()
    with Cluster(8, 500) as lab:
        for label, library, work in (
            ("Step of a 35 MB MLP, stock DDP", "backend", Work(4, (MLP,), (9,), 1, "steps")),
            (
                "Step of distilgpt2, wrapped optimizer",
                "ours",
                Work(4, (DISTILGPT2,), (3,), 1, "steps"),
            ),
        ):
            ours = contestants.ours(lab, work, 4, library)
            table.compare(label, ours, "DDP on Gloo", contestants.gloo(lab, work), 1.35)
        cases = tuple((name, 64 * MIB // 4) for name in COLLECTIVES)
        work = Work(4, cases, (5,) * len(cases), 1, "collectives", warm_up=1)
        rows = zip(
            COLLECTIVES, contestants.ours(lab, work, 4), contestants.gloo(lab, work), strict=True
        )
        for name, ours, gloo in rows:
            table.compare(f"`{name}` of 64 MiB", [ours], "Gloo", [gloo], 0.95)
    return table


def cross_barrier(options):
    """The computing is made to take about as long as the exchange."""
    headings = "Computing", "Alone, ms", "Exchange alone, ms", "DistributedOptimizer, ms"
    table = Table(*headings, "CrossBarrier, ms", "Gain")
    with Cluster(8, 500) as lab:

        def step(library, **computing):
            case = {"widths": (1024,) * 9, "in_a_row": 8, **computing}
            return contestants.ours(lab, Work(4, (case,), (3,), 1, "steps", 1), 4, library)[0]

        (exchange,) = contestants.ours(lab, Work(4, ([8 * 1025 * 1024],), (5,)), 4)
        batch = round(256 * exchange.median / step("unwrapped", batch=256).median)
        pauses = exchange.median - step("unwrapped", batch=1).median
        for label, computing in (
            ("Pauses, as beside an accelerator", {"batch": 1, "pauses": pauses}),
            ("On the two cores that all hosts share", {"batch": batch}),
        ):
            alone, waiting, crossing = (
                step(n, **computing) for n in ("unwrapped", "ours", "crossing")
            )
            timings = map(time_text, (alone, exchange, waiting, crossing))
            table.add(label, *timings, f"{waiting.median / crossing.median:.2f}")
    return table


def _resnet_trainer(wrapped, batch_size):
    import torch

    import byteps_like.torch as bps

    model = runpy.run_path(str(jobs.ROOT / "example/pytorch/models.py"))["resnet50"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    if wrapped:
        optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
    batch = torch.randn(batch_size, 3, 224, 224)

    def step():
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
        return time.perf_counter() - began

    return step, sum(parameter.nbytes for parameter in model.parameters())


def _steps_in_turn():
    steps = [_resnet_trainer(wrapped, 4)[0] for wrapped in (False, True)]
    return [[step() for step in steps] for _ in range(42)][2:]


def _peak_in_gradients(wrapped):
    step, gradients = _resnet_trainer(wrapped, 1)
    for _ in range(5):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / gradients


def wrapper(options):
    table = Table("ResNet-50", "Plain", "Wrapped", "Added", "Target")
    (pairs,) = jobs.run(_steps_in_turn, ranks=1)
    added = statistics.median(wrapped / plain for plain, wrapped in pairs) - 1
    timings = (time_text(Timing(seconds, 0)) for seconds in zip(*pairs, strict=True))
    table.add("Step on one rank, ms", *timings, f"{added:.1%}", table.judge("3%", added < 0.03))
    # A fixed threshold keeps the allocator's own caching out of the peaks.
    plain, wrapped = (
        max(jobs.run(_peak_in_gradients, wrapped, ranks=[1, 1], MALLOC_MMAP_THRESHOLD_=65536))
        for wrapped in (False, True)
    )
    table.add(
        "Peak memory on two ranks, in copies of the gradients",
        *(f"{copies:.2f}" for copies in (plain, wrapped, wrapped - plain)),
        table.judge("1", wrapped - plain <= 1),
    )
    return table
