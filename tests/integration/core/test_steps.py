"""What the core counts as a step, and as waiting."""

import time

import jobs
import numpy as np
import pytest

import byteps_like.numpy as bps
from byteps_like._ops import operations
from byteps_like._recording import recordings


def send(name, size=1000, **options):
    return bps.allreduce_async_(np.ones(size, np.float32), name=name, **options)


def layers(step, name="layer{layer}"):
    handles = [send(name and name.format(layer=layer, step=step)) for layer in range(12)]
    for handle in handles:
        bps.synchronize(handle)


def one_by_one(step):
    for layer in range(12):
        bps.synchronize(send(f"layer{layer}"))


def after_one_off_calls(step):
    if step == 0:
        bps.broadcast(np.ones(9), 0, name="weights")
        bps.synchronize(send("the size of the data", 5000))
    layers(step)


def with_a_maximum_and_barriers(step):
    for _ in range(2):
        bps.barrier()
        bps.synchronize(send("sync state", 5000, op=bps.Max))
    layers(step)


def with_a_metric_twice(step):
    for _ in range(2):
        bps.synchronize(send("loss", 1))
    layers(step)


def without_names(step):
    for size in (10, 5000, 700, 700):
        bps.synchronize(send(None, size))


def with_new_names(step):
    for size in (5000, 700):
        bps.synchronize(send(f"gradient {size} of step {step}", size))


def with_names_like_ours(step):
    """A script's names count as its own, even if they look like the ones that we make."""
    for layer in range(12):
        bps.synchronize(send(f"unnamed.{layer} of process group 0"))


LOOPS = [layers, one_by_one, after_one_off_calls, with_a_maximum_and_barriers, with_a_metric_twice]
LOOPS += [without_names, with_new_names, with_names_like_ours]


def count_steps(folder):
    counts = {}
    for loop in LOOPS:
        bps.start_timeline(folder / loop.__name__)
        for step in range(100):
            loop(step)
        bps.shutdown()
        (recording,) = recordings.read_all(recordings.find([folder / loop.__name__]))
        counts[loop.__name__] = recording.samples[-1].totals.step
        bps.init()
    return counts


def test_steps_of_many_kinds_of_loop(tmp_path):
    (counts,) = jobs.run(count_steps, tmp_path, ranks=1)
    assert 100 <= counts.pop("with_a_metric_twice") <= 102
    assert 100 <= counts.pop("without_names") <= 101
    assert 80 <= counts.pop("with_new_names") <= 100
    assert counts == dict.fromkeys(counts, 100)


def wait_in_three_ways(trace):
    """Rank 1 is 0.3 s late each time. The third time, rank 0 waits only after the end."""
    bps.barrier()
    bps.start_timeline(trace)
    for way in ("blocked", "told", "busy"):
        time.sleep(0.3 * bps.rank())
        call = operations.Call(operations.Kind.ALLREDUCE)
        operation = operations.start(call, {way: operations.Exchange(np.ones(4))})
        if way == "told":
            operation.when_ended(lambda: None)
        while way != "blocked" and not operation.pendings[0].poll():
            time.sleep(0.01)
        operation.wait()


def test_waiting_counts_with_or_without_a_blocked_thread(tmp_path):
    jobs.run(wait_in_three_ways, tmp_path / "trace")
    first, _ = recordings.read_all(recordings.find([tmp_path]))
    ends = {operation.ended: operation.name for operation in first.operations}
    assert [ends[wait.ended] for wait in first.waits] == ["blocked", "told"]
    totals = first.samples[-1].totals
    before = first.steps[0].totals.waiting
    assert totals.waiting - before == pytest.approx(
        sum(wait.ended - wait.began for wait in first.waits)
    )
    assert totals.for_others == pytest.approx(totals.waiting) and totals.waiting > 0.3


def train_with_equal_buckets(trace):
    import torch

    torch.distributed.init_process_group("byteps")
    layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(6)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    bps.start_timeline(trace)
    for _ in range(12):
        loss = model(torch.ones(2, 600)).mean()
        loss.backward()
        torch.distributed.all_reduce(loss.detach())


def test_stock_ddp_has_a_step_for_each_backward_pass(tmp_path):
    jobs.run(train_with_equal_buckets, tmp_path / "trace")
    for recording in recordings.read_all(recordings.find([tmp_path])):
        assert [step.totals.step for step in recording.steps] == list(range(1, 13))
    assert recording.who.rank == 1
