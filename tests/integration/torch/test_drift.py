"""Ranks whose weights or learning rates differ get an error, all at the same step."""

import functools
import signal

import jobs
import pytest
import torch
from torch import nn

import byteps_like
import byteps_like.torch as bps


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))


def wrapped(model, way="optimizer", **options):
    """Returns a function that takes one step, and the optimizer."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if way == "module":
        model = bps.parallel.DistributedDataParallel(model, **options)
    elif way == "crossing":
        bps.CrossBarrier(model, optimizer, **options)
    else:
        bps.DistributedOptimizer(optimizer, model.named_parameters(), **options)

    def step():
        optimizer.zero_grad()
        model(torch.full((3,), 1.0 + bps.rank())).sum().backward()
        if way != "skipping":
            return optimizer.step()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            return optimizer.step()

    return step, optimizer


refused = functools.partial(pytest.raises, byteps_like.MismatchError)


def drifting(way):
    model = layers(0)
    if way != "module":  # That broadcasts by itself.
        model[3].bias.data[2] += 0.01 * bps.rank()
    step, optimizer = wrapped(model, way)
    if way != "module":
        for _ in range(2):
            with refused(match=r'"3\.bias".*broadcast_parameters.*ranks_may_differ'):
                step()
        bps.broadcast_parameters(model.state_dict(), 0)
    for _ in range(3):
        step()

    model[1].weight.data[0, 0] += 0.01 * bps.rank()  # It leaves no trace, so its turn must come.
    with refused(match=r'"1\.weight"'):
        for _ in range(8):
            step()
    bps.broadcast_parameters(model.state_dict(), 0)
    for _ in range(3):
        step()
    if way == "module":
        return

    if bps.rank() == 1:
        model[0].load_state_dict(layers(5)[0].state_dict())
    with refused(match=r'"0\.weight" and of 1 more'):
        step()
    bps.broadcast_parameters(model.state_dict(), 0)
    optimizer.param_groups[0]["lr"] *= 1 + 0.001 * bps.rank()
    with refused(match=r"learning rate of group 0, from 0\.01 to 0\.01001"):
        step()


def differing_on_purpose_or_by_rounding(way):
    model = layers(0)
    step, optimizer = wrapped(model, way, ranks_may_differ=True)
    model[0].weight.data += bps.rank()
    optimizer.param_groups[0]["lr"] /= 1 + bps.rank()
    step(), step()
    first, second = bps.allgather(model[0].weight.detach().sum())
    assert second - first == pytest.approx(9, abs=1)

    model = layers(0)
    step, _ = wrapped(model, way)
    for parameter in model.parameters() if bps.rank() else ():
        parameter.data.copy_(parameter.data.nextafter(torch.tensor(9.0)))
    for _ in range(10):
        step()


def rows_that_each_rank_shortens():
    torch.manual_seed(0)
    table = nn.Embedding(4, 8, max_norm=0.1)
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1))
    table(torch.tensor(bps.rank())).sum().backward()
    with refused(match="do not train one model"):
        optimizer.step()


def a_frozen_layer_that_one_rank_loads():
    model = layers(0)
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[1:].parameters(), 0.1)
    bps.DistributedOptimizer(optimizer, model.named_parameters()).step()
    model[0].load_state_dict(layers(bps.rank())[0].state_dict())
    with refused(match=r'"0\.weight"'):
        optimizer.step()


def a_step_that_is_interrupted():
    model = layers(0)
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    if bps.rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    bps.barrier()
    optimizer.step()


def every_way():
    for way in ("optimizer", "skipping", "crossing", "module"):
        drifting(way)
        differing_on_purpose_or_by_rounding(way)
    rows_that_each_rank_shortens()
    a_frozen_layer_that_one_rank_loads()
    a_step_that_is_interrupted()


def test_ranks_that_drift_apart_get_an_error_unless_they_mean_to():
    jobs.run(every_way)
