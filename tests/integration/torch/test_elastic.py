"""An elastic job ends with the weights of one process that met no fault."""

import functools
import gc
import os
import signal
import weakref

import changes
import jobs
import pytest
import torch
from torch import nn

import byteps_like.torch as bps


def build(seed):
    """The last layer belongs to no optimizer, but counts in the clipping."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 30), nn.Linear(30, 1))
    model = model.double()
    optimizers = [
        torch.optim.Adam(model[0].parameters(), 0.01),
        torch.optim.SGD(model[2].parameters(), 0.1, momentum=0.9),
    ]
    return model, optimizers, torch.optim.lr_scheduler.StepLR(optimizers[0], 3, 0.5)


def take_step(
    step, model, optimizers, scheduler, shard=slice(None), change_membership=lambda _: None
):
    generator = torch.Generator().manual_seed(step)
    batch = torch.randn(8, 20, dtype=torch.float64, generator=generator)[shard]
    hidden = model[:2](batch)
    hidden.register_hook(
        lambda _: change_membership(step)
    )  # The later layers' gradients are on their way.
    (model[2:](hidden) - batch[:, :1]).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers[::-1]:
        optimizer.step()
    scheduler.step()
    model.zero_grad()


def train_elastically():
    # The survivor has freed this optimizer by the time at which the newcomer makes its own.
    bps.DistributedOptimizer(torch.optim.SGD(nn.Linear(1, 1).parameters(), 1))
    gc.collect()
    model, optimizers, scheduler = build(bps.rank())
    for optimizer in optimizers:
        bps.DistributedOptimizer(optimizer, model.named_parameters())

    @bps.elastic.run
    def train(state):
        while state.step < changes.STEPS:
            shard = slice(bps.rank(), None, bps.size())
            take_step(state.step, model, optimizers, scheduler, shard, changes.change_membership)
            state.step += 1
            state.sizes += str(bps.size())
            if state.step % 3 == 0:
                state.commit()

    more = {"second": optimizers[1], "scheduler": scheduler, "step": 0, "sizes": ""}
    train(state := bps.elastic.TorchState(model, optimizers[0], **more))
    return state.sizes, model.state_dict()


def test_a_death_in_the_backward_pass_and_a_newcomer_change_nothing():
    model, optimizers, scheduler = build(0)
    for step in range(changes.STEPS):
        take_step(step, model, optimizers, scheduler)
    survivor, newcomer = changes.run(train_elastically)
    assert survivor[0] == newcomer[0] == "222111111222"
    torch.testing.assert_close(survivor[1], model.state_dict(), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(survivor[1], newcomer[1], rtol=0, atol=0)


def die_at_an_awkward_moment(kind):
    """All ranks have the same batch, so their number changes no result."""
    torch.manual_seed(0)
    is_victim, model = bps.rank() == 1, nn.Linear(1500, 1500)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    wrap = (
        bps.DistributedOptimizer if kind == "scaler" else functools.partial(bps.CrossBarrier, model)
    )
    wrap(optimizer, model.named_parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=kind == "scaler")

    @bps.elastic.run
    def train(state):
        while state.step < 4:
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1500)).square().mean()).backward()
            if kind != "scaler":
                optimizer.step()  # It leaves the gradients in flight.
            scaler.unscale_(optimizer)
            if is_victim and state.step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "scaler":
                scaler.step(optimizer)
                scaler.update()
            state.step += 1
            state.commit()

    train(bps.elastic.TorchState(model, optimizer, step=0))
    return model.bias.tolist()


@pytest.mark.parametrize("kind", ["scaler", "cross barrier"])
def test_a_step_that_was_half_taken_is_taken_again(kind):
    program = jobs.Program(die_at_an_awkward_moment, kind)
    with jobs.Process([jobs.BPS, "run", "-np", 2, "--min-np", 1, *program.command]) as launcher:
        launcher.succeed()
    torch.manual_seed(0)
    model = nn.Linear(1500, 1500)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(1500)).square().mean().backward()
        optimizer.step()
    assert program.results() == [pytest.approx(model.bias.tolist(), abs=1e-5)]


def sample_and_pause():
    sampler = bps.elastic.ElasticSampler(range(20), seed=3)
    before = list(sampler)[:4]
    sampler.record_batch(0, 4)
    assert (sampler.num_samples, sampler.total_size) == (7, 21)
    sampler.reset()
    assert (sampler.rank, sampler.num_replicas) == (bps.rank(), 3)
    assert (sampler.num_samples, sampler.total_size, len(sampler.remaining_indices)) == (3, 9, 8)
    assert set(before) < sampler.processed_indices == set(range(20)) - {*sampler.remaining_indices}
    after = list(sampler)
    assert len(sampler) == len(after) and sampler.indices == after
    sampler.set_epoch(1)
    assert list(sampler)[:4] != before

    model = bps.parallel.DistributedDataParallel(nn.Linear(1, 1))
    bps.suspend()
    bps.resume(1, 0)
    model(torch.tensor([float(bps.rank())])).sum().backward()
    assert model.module.weight.grad.item() == pytest.approx(1)
    return before + after


def test_the_sampler_shares_out_what_is_left_and_a_model_outlives_a_pause():
    seen = [index for indices in jobs.run(sample_and_pause, ranks=3) for index in indices]
    assert set(seen) == set(range(20))
    assert len(seen) == 21


def resize_after_dropping_optimizers():
    """Only rank 0's garbage collector frees what the script has dropped."""

    def wrap(model):
        optimizer = torch.optim.SGD(model.parameters(), 1)
        return bps.DistributedOptimizer(optimizer, model.named_parameters())

    def new_model():
        model = nn.Linear(1, 1, False)
        nn.init.zeros_(model.weight)
        return model

    gc.disable()
    first, second = new_model(), new_model()
    garbage = [wrap(new_model()), wrap(second)]
    garbage.append(garbage)
    dropped = weakref.ref(garbage[0])
    optimizers = [wrap(first), wrap(second)]
    del garbage
    if bps.rank() == 0:
        gc.collect()
    assert (dropped() is None) == (bps.rank() == 0)
    for _ in range(2):
        bps.suspend()
        bps.resume(1, 0)
        for optimizer in optimizers:
            optimizer.zero_grad()
        batch = torch.tensor([1.0 + 2 * bps.rank()])
        (first(batch) + 10 * second(batch)).backward()
        assert (first.weight.grad.item(), second.weight.grad.item()) == (2, 20)
        for optimizer in optimizers:
            optimizer.step()
    return first.weight.item(), second.weight.item()


def test_a_resize_does_not_depend_on_which_dropped_optimizers_have_been_freed():
    assert jobs.run(resize_after_dropping_optimizers) == [(-4, -40)] * 2


def wrapped_line():
    """Its weight stays 0, so that a newcomer's equals the others'."""
    model = nn.Linear(1, 1, False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    return model, bps.DistributedOptimizer(optimizer, model.named_parameters())


def build_inside_the_function():
    """It keeps two models, which it uses in another order than it wraps them, and remakes one."""
    kept = []

    @bps.elastic.run
    def train(state):
        if not kept:
            kept.extend([wrapped_line(), wrapped_line()])
        lines = [wrapped_line(), *reversed(kept)]
        while state.step < changes.STEPS:
            changes.change_membership(state.step)
            for model, optimizer in lines:
                optimizer.zero_grad()
                model(torch.tensor([1.0 + 2 * bps.rank()])).backward()
                optimizer.step()
            state.step += 1
            state.commit()
        return [model.weight.grad.item() for model, _ in lines]

    return train(bps.elastic.ObjectState(step=0))


def test_a_model_that_the_elastic_function_builds_is_trained_with_a_newcomer():
    assert changes.run(build_inside_the_function) == [[2, 2, 2]] * 2


def carry_models_into_a_second_job():
    model, optimizer = wrapped_line()
    module = bps.parallel.DistributedDataParallel(nn.Linear(1, 1, False))
    gradients = []
    for _ in range(2):
        batch = torch.tensor([1.0 + 2 * bps.rank()])
        model(batch).backward()
        module(batch).backward()
        gradients.append((model.weight.grad.item(), module.module.weight.grad.item()))
        optimizer.step()
        optimizer.zero_grad()
        module.zero_grad()
        bps.shutdown()
        bps.init()
    return gradients


def test_the_first_backward_pass_of_a_second_job_averages():
    assert jobs.run(carry_models_into_a_second_job) == [[(2, 2)] * 2] * 2
