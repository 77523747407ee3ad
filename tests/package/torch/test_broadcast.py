import jobs
import pytest
import torch
from torch import nn

import byteps_like
import byteps_like.torch as bps


def trained(seed, optimizer_class, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(200, 300), nn.BatchNorm1d(300))
    model.register_buffer("mask", torch.rand(7) > 0.5)
    optimizer = optimizer_class(model.parameters(), lr=0.01 * (seed + 1))
    batch = torch.randn(4, 200)

    def closure():
        optimizer.zero_grad()
        loss = model(batch).sin().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert type(ours) is type(theirs)
        assert torch.equal(ours, theirs) if isinstance(ours, torch.Tensor) else ours == theirs


def only_the_root_has_trained():
    rank = bps.rank()
    for optimizer_class in (torch.optim.Adam, torch.optim.RMSprop, torch.optim.LBFGS):
        model, optimizer = trained(rank, optimizer_class, steps=2 * rank)
        optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
        bps.broadcast_parameters(model.state_dict(), root_rank=1)
        bps.broadcast_optimizer_state(optimizer, root_rank=1)
        for ours, roots in zip((model, optimizer), trained(1, optimizer_class, 2), strict=True):
            assert_same(ours.state_dict(), roots.state_dict())

    for form in (nn.Module.named_parameters, nn.Module.parameters):
        model, _ = trained(rank, torch.optim.SGD, 0)
        bps.broadcast_parameters(form(model), 0, prefix="Other.")
        assert torch.equal(model[0].weight, trained(0, torch.optim.SGD, 0)[0][0].weight)

    weight = nn.Parameter(torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam([weight])
    if rank == 1:
        weight.sum().backward()
        optimizer.step()
    bps.broadcast_optimizer_state(optimizer, 1)
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2 + rank))], lr=1)
    if rank == 0:
        bps.broadcast_optimizer_state(optimizer, 0)
    else:
        with pytest.raises(byteps_like.MismatchError, match="other parameters"):
            bps.broadcast_optimizer_state(optimizer, 0)


def test_every_rank_gets_the_roots_model_and_optimizer():
    jobs.run(only_the_root_has_trained)
