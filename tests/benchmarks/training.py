"""The sections on PyTorch: steps and collectives beside Gloo's, and what the wrapper costs."""

import resource
import runpy
import statistics
import time
from functools import partial

import contestants
import jobs
from contestants import MIB, MLP, Timing, Work, each_of
from netlab import Cluster
from report import Comparisons, FiveRuns, Table, time_text

COLLECTIVES = ("allgather", "broadcast", "alltoall", "reducescatter")
WAYS = {"ours": "wrapped optimizer", "backend": "stock DDP"}


def _distilgpt2(precision):
    """Returns the work of training it. Downloads the model, which the lab's hosts cannot do."""
    from ranks import models

    arguments = {"precision": precision, "tokens": 32}
    models.distilgpt2(**arguments)
    return each_of(4, "steps", [{"model": "distilgpt2", **arguments}], 3, warm_up=1)


def autocast_step(options):
    """At 500 Mbit/s, with n=4 and k=0. BBR would add a minute, and wins no other step's row."""
    table, work = Comparisons(), _distilgpt2("autocast")
    with Cluster(4, 500) as lab:
        ddp = contestants.gloo(lab, work, tries_bbr=False)
        for library, way in WAYS.items():
            ours = contestants.ours(lab, work, 0, library)
            table.compare(f"Step of distilgpt2, {way}", ours, "DDP on Gloo", ddp, 1.5)
    return table


def trainer_step(options):
    """One script for Transformers' Trainer, at 500 Mbit/s with n=4, on Gloo and with --ddp."""
    _distilgpt2("autocast")
    table, work = Comparisons(), each_of(4, "steps", [32], 5, script="rank_trainer.py")
    with Cluster(8, 500) as lab:
        gloo = contestants.gloo(lab, work, tries_bbr=False)
        for spares, target in ((0, 1.5), (4, 2)):
            ours = contestants.ours(lab, work, spares, variables={"BYTEPS_DDP": 1})
            table.compare(f"Step of distilgpt2 with bf16, k={spares}", ours, "Gloo", gloo, target)
    return table


def lossy_step(options):
    """The same step, beside DDP with the hook that rounds gradients to bfloat16."""
    table, work = Comparisons(), _distilgpt2("autocast")
    with Cluster(4, 500) as lab:
        ours, ddp = contestants.ours(lab, work), contestants.lossy_gloo(lab, work)
    table.compare("Step of distilgpt2, wrapped optimizer", ours, "DDP on Gloo", ddp, 0)
    return table


def step_with_spares(options):
    """At 500 Mbit/s, with n=k=4."""
    model = {"widths": (1200,) * 7, "batch": 8, "activation": "ReLU", "lr": 0.01}
    table, work = FiveRuns(), each_of(4, "steps", [model], 7, warm_up=3)
    with Cluster(8, 500) as lab:
        (ddp,) = contestants.gloo(lab, work)
        runs = [contestants.ours(lab, work, 4)[0] for _ in range(table.RUNS)]
    table.compare("Step of six layers of 1,200", runs, "DDP on Gloo", ddp, 1.6)
    return table


def mlp_step(options):
    """At 500 Mbit/s, with n=k=4."""
    table, work = Comparisons(), each_of(4, "steps", [MLP], 9)
    with Cluster(8, 500) as lab:
        ddp = contestants.gloo(lab, work)
        for library, way in WAYS.items():
            ours = contestants.ours(lab, work, 4, library)
            table.compare(f"Step of a 35 MB MLP, {way}", ours, "DDP on Gloo", ddp, 1.35)
    return table


def distilgpt2_step(options):
    """In float32, at 500 Mbit/s, with n=k=4."""
    table, work = Comparisons(), _distilgpt2("float32")
    with Cluster(8, 500) as lab:
        ours, ddp = contestants.ours(lab, work, 4), contestants.gloo(lab, work)
    table.compare("Step of distilgpt2, wrapped optimizer", ours, "DDP on Gloo", ddp, 1.35)
    return table


def small_parameters(options):
    """Two ranks on one host. All gradients fit into one bucket, so its size is not varied."""
    model = {"model": "small_layers", "layers": 200, "width": 32, "batch": 8}
    case = {**model, "clip": 0.01, "in_a_row": 10}
    table, work = Comparisons(), each_of(1, "steps", [case], 5, ranks_per_host=2, warm_up=1)
    with Cluster(1) as lab:
        settings = [
            partial(contestants.gloo_once, lab, work, "cubic", views=views)
            for views in (True, False)
        ]
        ours, ddp = contestants.in_turns(5, [partial(contestants.ours, lab, work)], settings)
    table.compare("Step with 400 small parameters and clipping", ours, "DDP on Gloo", ddp, 1)
    return table


def one_gpu(options):
    """Two ranks share one device, so there is no local stage. The steps are under autocast."""
    from ranks import models

    table, device = Comparisons(), options.device
    rows = [("A sum of 256 MiB", "Gloo", "sums_on_device", (256 * MIB // 4, device))]
    for name, size in (("resnet50", {"batch": 8}), ("distilgpt2", {"tokens": 128})):
        models.MODELS[name]("float32", **size)  # Downloads it.
        case = {"model": name, "precision": "autocast", "device": device, **size}
        rows.append((f"Step of {name}", "DDP on Gloo", "steps", case))
    with Cluster(1) as lab:
        for label, peer, task, case in rows:
            work = each_of(1, task, [case], 10 if device == "cuda" else 1, ranks_per_host=2)
            ours, gloo = contestants.ours(lab, work), contestants.gloo(lab, work, tries_bbr=False)
            table.compare(f"{label}, on {device}", ours, peer, gloo, 1)
    return table


def collectives(options):
    """At 500 Mbit/s, with n=k=4."""
    cases = [(name, 64 * MIB // 4) for name in COLLECTIVES]
    table, work = Comparisons(), each_of(4, "collectives", cases, 5, warm_up=1)
    with Cluster(8, 500) as lab:
        timings = contestants.ours(lab, work, 4), contestants.gloo(lab, work)
    for name, ours, gloo in zip(COLLECTIVES, *timings, strict=True):
        table.compare(f"`{name}` of 64 MiB", [ours], "Gloo", [gloo], 0.95)
    return table


def cross_barrier(options):
    """The computing is made to take about as long as the exchange."""
    headings = "Computing", "Alone, ms", "Exchange alone, ms", "DistributedOptimizer, ms"
    table = Table(*headings, "CrossBarrier, ms", "Gain", "Target")
    widths = (1024,) * 9
    with Cluster(8, 500) as lab:

        def step(library, **computing):
            case = {"widths": widths, "in_a_row": 8, **computing}
            return contestants.ours(lab, Work(4, (case,), (3,), 1, "steps", 1), 4, library)[0]

        sums = each_of(4, "exchanges", [{"widths": widths, "batch": 1}], 5)
        (exchange,) = contestants.ours(lab, sums, 4)
        batch = round(256 * exchange.median / step("unwrapped", batch=256).median)
        pauses = exchange.median - step("unwrapped", batch=1).median
        for label, computing, target in (
            ("Pauses, as beside an accelerator", {"batch": 1, "pauses": pauses}, 1.35),
            ("On the two cores that all hosts share", {"batch": batch}, 0),
        ):
            alone, waiting, crossing = (
                step(n, **computing) for n in ("unwrapped", "ours", "crossing")
            )
            timings = map(time_text, (alone, exchange, waiting, crossing))
            gain = waiting.median / crossing.median
            table.add(label, *timings, f"{gain:.2f}", table.judge(target or "", gain >= target))
    return table


def _resnet_trainer(wrapped, batch_size):
    import torch

    import byteps_like.torch as bps

    model = runpy.run_path(str(jobs.ROOT / "example/pytorch/models.py"))["resnet50"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    if wrapped:
        optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
        bps.broadcast_parameters(model.state_dict(), root_rank=0)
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
