"""An elastic job ends with the weights of one process that met no fault."""

import functools
import os
import signal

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


def take_step(step, model, optimizers, scheduler, shard=slice(None), meddle=lambda _: None):
    generator = torch.Generator().manual_seed(step)
    batch = torch.randn(8, 20, dtype=torch.float64, generator=generator)[shard]
    hidden = model[:2](batch)
    hidden.register_hook(lambda _: meddle(step))  # The later layers' gradients are on their way.
    (model[2:](hidden) - batch[:, :1]).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers[::-1]:
        optimizer.step()
    scheduler.step()
    model.zero_grad()


def train_elastically():
    model, optimizers, scheduler = build(bps.rank())
    for optimizer in optimizers:
        bps.DistributedOptimizer(optimizer, model.named_parameters())

    @bps.elastic.run
    def train(state):
        while state.step < changes.STEPS:
            shard = slice(bps.rank(), None, bps.size())
            take_step(state.step, model, optimizers, scheduler, shard, changes.meddle)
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


def die_at_an_awkward_moment(form):
    """All ranks have the same batch, so their number changes no result."""
    torch.manual_seed(0)
    is_victim, model = bps.rank() == 1, nn.Linear(1500, 1500)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    wrap = (
        bps.DistributedOptimizer if form == "scaler" else functools.partial(bps.CrossBarrier, model)
    )
    wrap(optimizer, model.named_parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=form == "scaler")

    @bps.elastic.run
    def train(state):
        while state.step < 4:
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1500)).square().mean()).backward()
            if form != "scaler":
                optimizer.step()  # It leaves the gradients in flight.
            scaler.unscale_(optimizer)
            if is_victim and state.step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if form == "scaler":
                scaler.step(optimizer)
                scaler.update()
            state.step += 1
            state.commit()

    train(bps.elastic.TorchState(model, optimizer, step=0))
    return model.bias.tolist()


@pytest.mark.parametrize("form", ["scaler", "cross barrier"])
def test_a_step_that_was_half_taken_is_taken_again(form):
    program = jobs.Program(die_at_an_awkward_moment, form)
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
    after = list(sampler)
    assert len(sampler) == len(after)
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
