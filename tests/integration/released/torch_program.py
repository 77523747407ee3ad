"""Compressors, and whole objects that `torch.save` has pickled. See samples.py."""

import samples
import torch
from torch import nn

import byteps_like.torch as bps


def start(compression, weights):
    model = nn.ParameterList(map(torch.tensor, weights))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters(), compression)

    def take_step(step):
        optimizer.param_groups[0]["lr"] = samples.rate(step)
        optimizer.zero_grad()
        pairs = zip(model, samples.gradients(step), strict=True)
        sum(weight @ torch.tensor(gradient) for weight, gradient in pairs).backward()
        optimizer.step()
        return [weight.detach().numpy().copy() for weight in model]

    return take_step


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 2, bias=False), bps.SyncBatchNorm(2))


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        inputs = torch.tensor(samples.gradients(step)[0][:12]).view(4, 3) / 50
        model(inputs)[0].square().sum().backward()
        optimizer.step()
    return [value.numpy().copy() for value in model.state_dict().values()]


# Each wraps a model, and returns it with its optimizer.
def with_optimizer(model):
    return model, bps.DistributedOptimizer(new_optimizer(model), model.named_parameters())


def with_cross_barrier(model):
    return model, bps.CrossBarrier(model, new_optimizer(model), model.named_parameters())


def with_ddp(model):
    return bps.parallel.DistributedDataParallel(model), new_optimizer(model)


def save(file, value):
    if bps.rank() == 0:
        torch.save(value, file)


def write(folder):
    samples.write_compressors(folder / "torch-compressors.pickle", bps.Compression, start)
    later = {}
    for wrap in (with_optimizer, with_cross_barrier, with_ddp):
        model, optimizer = wrap(new_model())
        train(model, optimizer, samples.FIRST_STEPS)
        sampler = bps.elastic.ElasticSampler(range(20), seed=3)
        sampler.set_epoch(2)
        sampler.record_batch(0, 4)
        state = bps.elastic.TorchState(model, optimizer, sampler=sampler, step=2)
        save(folder / f"torch-{wrap.__name__}.pt", state)
        later[wrap.__name__] = train(model, optimizer, samples.LATER_STEPS)
    indices = bps.allgather_object(list(sampler))
    samples.store(folder / "torch-later.pickle", (later, sampler.state_dict(), indices))


def resume(folder):
    samples.resume_compressors(folder / "torch-compressors.pickle", bps.Compression, start)
    later, sampler_state, indices = samples.load(folder / "torch-later.pickle")
    for name, expected in later.items():
        state = torch.load(folder / f"torch-{name}.pt", weights_only=False)
        assert type(state.optimizer) is torch.optim.SGD
        if name != "with_ddp":
            bps.DistributedOptimizer(state.optimizer, state.model.named_parameters())
        train(state.model, state.optimizer, [9])
        state.restore()
        assert state.step == 2 and list(state.sampler) == indices[bps.rank()]
        samples.check(train(state.model, state.optimizer, samples.LATER_STEPS), expected, name)
        state.sync()
        state.commit()
    sampler = bps.elastic.ElasticSampler(range(20), seed=3)
    sampler.load_state_dict(sampler_state)
    assert list(sampler) == indices[bps.rank()]


if __name__ == "__main__":
    samples.main(write, resume)
