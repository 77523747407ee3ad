import copy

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

    for listing in (nn.Module.named_parameters, nn.Module.parameters):
        model, _ = trained(rank, torch.optim.SGD, 0)
        bps.broadcast_parameters(listing(model), 0, prefix="Other.")
        assert torch.equal(model[0].weight, trained(0, torch.optim.SGD, 0)[0][0].weight)

    weight = nn.Parameter(torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam([weight])
    if rank == 1:
        weight.sum().backward()
        optimizer.step()
    bps.broadcast_optimizer_state(optimizer, 1)
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2 + rank))], lr=1)
    with pytest.raises(byteps_like.MismatchError, match="rank 1 has other parameters"):
        bps.broadcast_optimizer_state(optimizer, 0)


class WithExtraState(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return copy.deepcopy(self.extra)

    def set_extra_state(self, state):
        self.extra = state


def halve(_module, state, prefix, _metadata):
    state[f"{prefix}weight"] = state[f"{prefix}weight"].half()


def odd_model(seed):
    torch.manual_seed(seed)
    extras = {"gain": seed, "table": torch.rand(3), "name": str(seed)}, torch.rand(2 + seed)
    model = nn.Sequential(*map(WithExtraState, (*extras, None if seed else torch.rand(1))))
    model.register_buffer("graph", torch.rand(4, 4).round().to_sparse())
    model.register_buffer("small", torch.rand(4).to(torch.float8_e4m3fn))
    model.quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3)))
    return model


def state_that_is_not_dense_tensors():
    rank, batch = bps.rank(), torch.ones(1, 3)
    model, roots = odd_model(rank), odd_model(0)
    filtered = dict(model.state_dict())
    with pytest.raises(byteps_like.MismatchError, match="on rank 1 differs from the root's"):
        bps.broadcast_parameters(filtered, 0)
    bps.broadcast_parameters(model.state_dict(), 0)
    for wrapped in (model, bps.parallel.DistributedDataParallel(odd_model(rank)).module):
        for index in range(3):
            assert_same(wrapped[index].extra, roots[index].extra)
        assert wrapped.graph.to_dense().equal(roots.graph.to_dense())
        assert wrapped.small.float().equal(roots.small.float())
        assert wrapped.quantized(batch).equal(roots.quantized(batch))
    bps.broadcast_parameters(dict(model.state_dict()), 0)

    layer = nn.Linear(1, 1, False)
    nn.init.constant_(layer.weight, 1 + rank)
    average = layer.state_dict()
    average["weight"] = average["weight"] + 10  # This is no longer the layer's state.
    bps.broadcast_parameters(average, 0)
    assert (average["weight"].item(), layer.weight.item()) == (11, 1 + rank)
    layer.register_state_dict_post_hook(halve)
    bps.broadcast_parameters(layer.state_dict(), 0)
    assert layer.weight.item() == 1


def everything():
    only_the_root_has_trained()
    state_that_is_not_dense_tensors()


def test_every_rank_gets_the_roots_model_and_optimizer():
    jobs.run(everything)
