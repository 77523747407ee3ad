"""Each loop runs on two ranks, and in one plain process on the whole batches."""

import copy
import pickle
import warnings

import jobs
import pytest
import torch
from torch import nn

import byteps_like
import byteps_like.torch as bps


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 100))
        self.extra, self.unused = nn.Linear(8, 100), nn.Linear(2, 2)
        self.double()

    def forward(self, batch):
        """Only the first half of a whole batch, which is rank 0's, goes through `extra`."""
        output, chosen = self.body(batch), batch[:, 0] > 50
        loss = output.square().sum()
        return (loss + self.extra(batch[chosen]).sin().sum() if chosen.any() else loss) / len(batch)


class Setting:
    """What differs between a rank and the plain process."""

    def __init__(self, distributed):
        self.distributed = distributed

    def batches(self, count):
        generator = torch.Generator().manual_seed(1)
        for _ in range(count):
            batch = torch.randn(8, 8, generator=generator, dtype=torch.float64)
            batch[0, 0] = 51
            yield batch.chunk(2)[bps.rank()] if self.distributed else batch

    def wrap(self, optimizer, *arguments, **options):
        if not self.distributed:
            return optimizer
        return bps.DistributedOptimizer(optimizer, *arguments, **options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9, weight_decay=0.1)


def train(model, optimizer, batches, **zeroing):
    for batch in batches:
        optimizer.zero_grad(**zeroing)
        model(batch).backward()
        optimizer.step()


def plain_loop(setting, model):
    train(
        model, setting.wrap(sgd(model.parameters()), model.named_parameters()), setting.batches(4)
    )


def adam_without_names(setting, model):
    optimizer = setting.wrap(torch.optim.AdamW(model.parameters()))
    train(model, optimizer, setting.batches(4), set_to_none=False)


def clipping(setting, model):
    optimizer = setting.wrap(sgd(model.parameters()))
    for step, batch in enumerate(setting.batches(4)):
        model.zero_grad()
        model(batch).backward()
        if setting.distributed:
            optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if setting.distributed and step % 2:
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()


def loss_scaling(setting, model):
    optimizer = setting.wrap(sgd(model.parameters()))
    scaler = torch.amp.GradScaler("cpu")
    for batch in setting.batches(3):
        optimizer.zero_grad()
        scaler.scale(model(batch)).backward()
        if setting.distributed:
            optimizer.synchronize()
        scaler.step(optimizer)
        scaler.update()


def accumulation(setting, model):
    optimizer = setting.wrap(sgd(model.parameters()), backward_passes_per_step=3)
    for index, batch in enumerate(setting.batches(7)):
        model(batch).backward()
        if index in (2, 5, 6):
            optimizer.step()
            optimizer.zero_grad()


def discarded_gradients(setting, model):
    optimizer = setting.wrap(sgd(model.parameters()))
    for index, batch in enumerate(setting.batches(4)):
        model(batch).backward()
        if index % 2:
            optimizer.step()
        optimizer.zero_grad()


def closures(setting, model):
    optimizer = setting.wrap(
        torch.optim.LBFGS(model.parameters(), 0.1, 3, line_search_fn="strong_wolfe")
    )
    (batch,) = setting.batches(1)

    def closure():
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        return loss

    optimizer.step(closure)


def scheduler_and_hooks_from_before(setting, model):
    optimizer, steps = sgd(model.parameters()), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    optimizer = setting.wrap(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for batch in setting.batches(3):
        train(model, optimizer, [batch])
        scheduler.step()
    assert len(steps) == 3


def groups_come_and_thaw(setting, model):
    model.body[0].requires_grad_(False)
    optimizer = setting.wrap(sgd(model.body.parameters()), model.named_parameters())
    train(model, optimizer, setting.batches(2))
    model.zero_grad()
    model.body[0].requires_grad_(True)
    optimizer.add_param_group({"params": model.extra.parameters()})
    train(model, optimizer, setting.batches(2))


def a_new_optimizer_takes_over(setting, model):
    first = setting.wrap(sgd(model.parameters()), model.named_parameters())
    train(model, first, setting.batches(2))
    second = setting.wrap(torch.optim.Adam(model.parameters()), model.named_parameters())
    train(model, second, setting.batches(2))
    train(model, first, setting.batches(2))


def two_models_with_the_same_names(setting, model):
    models = [model, copy.deepcopy(model)]
    optimizers = [setting.wrap(sgd(m.parameters()), m.named_parameters()) for m in models]
    for batch in setting.batches(3):
        (models[0](batch) + 2 * models[1](batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


LOOPS = [plain_loop, adam_without_names, clipping, accumulation, discarded_gradients, closures]
LOOPS += [scheduler_and_hooks_from_before, groups_come_and_thaw, a_new_optimizer_takes_over]
LOOPS += [loss_scaling, two_models_with_the_same_names]


def weights_after(loop, distributed):
    model = Net()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loop(Setting(distributed), model)
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def all_loops():
    return {loop.__name__: weights_after(loop, distributed=True) for loop in LOOPS}


@pytest.fixture(scope="module")
def results():
    return jobs.run(all_loops, ranks=[1, 1])


@pytest.mark.parametrize("loop", LOOPS)
def test_ranks_end_with_the_weights_of_one_process(results, loop):
    first, second = (result[loop.__name__] for result in results)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, weights_after(loop, distributed=False), rtol=1e-7, atol=1e-9)


def overlap():
    first, last = (nn.Parameter(torch.ones(100_000)) for _ in range(2))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([first, last], lr=1))
    hidden = first * 2
    # The pass cannot go on to the first layer until the last layer's average has come back.
    hidden.register_hook(lambda _: jobs.wait_until(lambda: (last.grad == 3).all(), 60))
    (hidden * last * (bps.rank() + 1)).sum().backward()
    optimizer.step()
    assert (first == -2).all()


def compressed():
    parameter = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([parameter], lr=1)
    optimizer = bps.DistributedOptimizer(optimizer, compression=bps.Compression.fp16)
    (parameter * (bps.rank() * 2 / 3)).sum().backward()
    optimizer.step()
    assert parameter.tolist() == [-torch.tensor(1 / 3).half().item()] * 3


def interface():
    model = Net()
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
    assert isinstance(optimizer, torch.optim.SGD)
    assert type(pickle.loads(pickle.dumps(optimizer))) is torch.optim.SGD
    pair = ("w", model.extra.weight)
    for arguments, options, text in (
        ([optimizer], {}, "already"),
        ([model], {}, "PyTorch optimizer"),
        ([sgd(model.parameters()), [pair, pair]], {}, "more than once"),
        ([sgd(model.parameters()), model.parameters()], {}, "pairs"),
        ([sgd(model.parameters())], {"backward_passes_per_step": 0}, "1 or more"),
    ):
        with pytest.raises(ValueError, match=text):
            bps.DistributedOptimizer(*arguments, **options)
    batch = torch.ones(1, 8, dtype=torch.float64)
    optimizer.set_backward_passes_per_step(2)
    model(batch).backward()
    model(batch).backward()
    with pytest.raises(AssertionError, match="backward_passes_per_step") as error:
        model(batch).backward()
    assert isinstance(error.value, byteps_like.Error)


def changed_in_flight():
    def clip(model, optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def unscale(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(()))
        scaler.step(optimizer)

    def replace(model, optimizer):
        model.weight.grad = torch.ones_like(model.weight)

    for change in (clip, unscale, replace):
        model = nn.LazyLinear(3) if change is clip else nn.Linear(2, 3)
        optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
        for _ in range(2):
            optimizer.step()
            model(torch.ones(2)).sum().backward()
        with pytest.raises(byteps_like.UsageError, match=r"Call optimizer.synchronize\(\)"):
            change(model, optimizer)
            optimizer.step()
        optimizer.zero_grad()


def gradients_that_are_views_of_one_tensor():
    halves = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(halves, lr=1))
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        (torch.cat(halves) * torch.full((4,), 2.0 * bps.rank())).sum().backward()
        optimizer.step()
    assert torch.cat(halves).tolist() == [-2] * 4


def different_models():
    for sizes in ([2] * (1 + bps.rank()), [2 + bps.rank()]):
        parameters = [nn.Parameter(torch.ones(size)) for size in sizes]
        optimizer = bps.DistributedOptimizer(sgd(parameters))
        torch.cat(parameters).sum().backward()
        with pytest.raises(byteps_like.MismatchError, match=f"rank {bps.rank()} has {len(sizes)},"):
            optimizer.step()


def overlap_compression_and_interface():
    overlap()
    compressed()
    interface()
    changed_in_flight()
    gradients_that_are_views_of_one_tensor()
    different_models()


def test_gradients_leave_during_the_backward_pass_and_misuse_is_refused():
    jobs.run(overlap_compression_and_interface)
