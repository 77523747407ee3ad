"""Training loops. Each runs on the ranks' shards, and in one plain process on the whole batches."""

import contextlib
import copy
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import byteps_like.torch as bps

RANKS = 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 100))
        self.extra, self.unused = nn.Linear(8, 100), nn.Linear(2, 2)

    def forward(self, batch):
        """Only the first shard of a whole batch, which is rank 0's, goes through `extra`."""
        output, chosen = self.body(batch), batch[:, 0] > 50
        loss = output.square().sum()
        return (loss + self.extra(batch[chosen]).sin().sum() if chosen.any() else loss) / len(batch)


class Setting:
    """What differs between a rank and the plain process."""

    def __init__(self, distributed, device, crossing):
        self.distributed, self.device, self.crossing = distributed, device, crossing
        self.rank = bps.rank() if distributed else 0
        self.models = nn.ModuleList()

    def model(self, make=Net):
        torch.manual_seed(0)
        self.models.append(make().to(self.device, torch.float64))
        return self.models[-1]

    def whole_batches(self, count):
        generator = torch.Generator().manual_seed(1)
        for _ in range(count):
            batch = torch.randn(4 * RANKS, 8, generator=generator, dtype=torch.float64)
            batch[0, 0] = 51
            yield batch.to(self.device)

    def batches(self, count):
        for batch in self.whole_batches(count):
            yield batch.chunk(RANKS)[self.rank] if self.distributed else batch

    def backward_on(self, ranks, model, batch):
        """Only these ranks run a backward pass, each on its shard of a whole batch."""
        shards = batch.chunk(RANKS)
        if not self.distributed:
            (sum(model(shards[rank]) for rank in ranks) / RANKS).backward()
        elif self.rank in ranks:
            model(shards[self.rank]).backward()

    def wrap(self, optimizer, *arguments, **options):
        if not self.distributed:
            return optimizer
        if self.crossing:
            return bps.CrossBarrier(self.models, optimizer, *arguments, **options)
        return bps.DistributedOptimizer(optimizer, *arguments, **options)

    def start(self, make=Net, **options):
        model = self.model(make)
        return model, self.wrap(sgd(model.parameters()), model.named_parameters(), **options)

    def wait_for_all(self):
        if self.distributed:
            bps.allreduce(torch.ones(1))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9, weight_decay=0.1)


def train(model, optimizer, batches, **zeroing):
    for batch in batches:
        optimizer.zero_grad(**zeroing)
        model(batch).backward()
        optimizer.step()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


LOOPS, CROSSING_LOOPS = [], []


def loop(function):
    """Register a loop, to be run under DistributedOptimizer."""
    LOOPS.append(function)
    return function


def also_crossing(function):
    """Run the loop under CrossBarrier too. It must not mind that step() clears the gradients."""
    CROSSING_LOOPS.append(function)
    return loop(function)


@also_crossing
def plain(setting):
    train(*setting.start(), setting.batches(4))


@loop
def adam_without_names_and_zeroing_in_place(setting):
    model = setting.model()
    optimizer = setting.wrap(torch.optim.AdamW(model.parameters()))
    train(model, optimizer, setting.batches(4), set_to_none=False)


@also_crossing
def clipping(setting):
    model, optimizer = setting.start()
    for step, batch in enumerate(setting.batches(6)):
        model.zero_grad()
        model(batch).backward()
        if setting.distributed and step % 3:
            optimizer.synchronize()
        clip(model)
        if setting.distributed and step % 3 == 2:
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()


@also_crossing
def an_overflow_on_one_rank(setting):
    model, optimizer = setting.start(backward_passes_per_step=2)
    scaler = torch.amp.GradScaler(setting.device)
    for step, batch in enumerate(setting.batches(6)):
        optimizer.zero_grad()
        for _ in range(1 + step // 3):
            poison = torch.inf if step % 3 == 1 and setting.rank == 0 else 1
            scaler.scale(model(batch) * poison).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            clip(model)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**14


@also_crossing
def seven_batches_in_threes(setting):
    model, optimizer = setting.start(backward_passes_per_step=3)
    for epoch in range(2):
        for index, batch in enumerate(setting.batches(7)):
            model(batch).backward()
            if index in (2, 5, 6):
                if epoch:
                    clip(model)
                optimizer.step()
                optimizer.zero_grad()


@also_crossing
def more_passes_than_announced(setting):
    for announced in (1, 2):
        model, optimizer = setting.start(backward_passes_per_step=announced)
        for index, batch in enumerate(setting.batches(9)):
            model(batch).backward()
            if index in (2, 8):
                clip(model)
                optimizer.step()
                optimizer.zero_grad()


@also_crossing
def discarded_gradients(setting):
    for passes in (1, 2):
        model, optimizer = setting.start(lambda: Net().body, backward_passes_per_step=passes)
        for index, batch in enumerate(setting.batches(8)):
            model(batch).square().mean().backward()
            if index % 2:
                optimizer.step()
            (model, optimizer)[index // 2 % 2].zero_grad(set_to_none=index < 4)


@loop
def gradients_that_are_never_cleared(setting):
    model, optimizer = setting.start()
    for batch in setting.batches(3):
        model(batch).backward()
        optimizer.step()
    optimizer.step()


@also_crossing
def ranks_with_different_numbers_of_passes(setting):
    for announced in (1, 2, 5):
        model, optimizer = setting.start(backward_passes_per_step=announced)
        for batch in setting.whole_batches(2):
            optimizer.zero_grad()
            for ranks in ([0, 1], [0, 1], [0]):
                setting.backward_on(ranks, model, batch)
            if setting.distributed:
                optimizer.synchronize()
            clip(model)
            optimizer.step()


@also_crossing
def a_rank_with_an_empty_batch(setting):
    model, optimizer = setting.start()
    for step, batch in enumerate(setting.whole_batches(3)):
        optimizer.zero_grad()
        setting.backward_on([0, 2], model, batch)
        if step:
            setting.wait_for_all()  # Rank 1 is here while the others are in backward().
        if step != 1:
            clip(model)
        optimizer.step()


@also_crossing
def an_empty_batch_with_two_optimizers_and_edits_that_leave_no_trace(setting):
    model = setting.model()
    optimizers = [setting.wrap(sgd(part.parameters())) for part in (model.body, model.extra)]
    for step, batch in enumerate(setting.whole_batches(2)):
        model.zero_grad()
        setting.backward_on([0, 2], model, batch)
        for parameter in model.parameters() if step else ():
            if parameter.grad is not None:
                parameter.grad.data.clamp_(-0.01, 0.01)
        if not step:
            clip(model)
        for optimizer in optimizers:
            optimizer.step()


@also_crossing
def only_the_head_is_trained_but_all_are_clipped(setting):
    model = setting.model()
    optimizer = setting.wrap(sgd(model.body[2].parameters()), model.named_parameters())
    for batch in setting.batches(3):
        model.zero_grad()
        model(batch).backward()
        clip(model)
        optimizer.step()


@also_crossing
def parameters_are_replaced_and_the_state_is_reset(setting):
    model, optimizer = setting.start(lambda: Net().body)
    optimizer.register_step_pre_hook(lambda *_: clip(model))
    for batch in setting.batches(3):
        old, new = model[0].bias, nn.Parameter(model[0].bias.detach() / 2)
        model[0].bias = optimizer.param_groups[0]["params"][1] = new
        optimizer.state.clear()
        old = weakref.ref(old)
        optimizer.zero_grad()
        assert old() is None
        model(batch).square().mean().backward()
        optimizer.step()


@also_crossing
def gradients_in_one_buffer(setting):
    model, optimizer = setting.start(lambda: nn.Linear(8, 2))
    flat = torch.zeros(18, dtype=torch.float64, device=setting.device)
    model.weight.grad, model.bias.grad = flat[:16].view(2, 8), flat[16:]
    for batch in setting.batches(3):
        flat.zero_()
        model(batch).square().mean().backward()
        flat /= flat.norm()
        optimizer.step()


@also_crossing
def one_rank_runs_a_pass_of_its_own(setting):
    model, optimizer = setting.start()
    for index, batch in enumerate(setting.batches(2)):
        if setting.rank == 0:
            model(batch).backward()
            assert model.extra.weight.grad.any()
        setting.wait_for_all()
        (model, optimizer)[index].zero_grad()
        model(batch).backward()
        optimizer.step()


@also_crossing
def one_rank_logs_its_gradients(setting):
    model, optimizer = setting.start(backward_passes_per_step=2)
    for index, batch in enumerate(setting.batches(4)):
        model(batch).backward()
        if setting.rank == 0:
            if setting.distributed and index == 3:
                optimizer.synchronize()
            assert model.body[0].weight.grad.norm() > 0
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@loop
def gradients_made_by_hand(setting):
    model, optimizer = setting.start()
    parameters = list(model.body.parameters())
    for step, batch in enumerate(setting.batches(4)):
        gradients = torch.autograd.grad(model(batch), parameters)
        if step == 3:
            model(batch).backward()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if step < 2:
                parameter.grad = gradient
            elif step == 2:
                parameter.grad.data.copy_(gradient)
            else:
                parameter.grad.add_(gradient)
        optimizer.step()


@also_crossing
def gradients_made_by_hand_and_clipped(setting):
    model, optimizer = setting.start(lambda: Net().body)
    parameters = list(model.parameters())
    for step, batch in enumerate(setting.batches(4)):
        optimizer.zero_grad(set_to_none=step < 2)
        for part in batch, 2 * batch:
            gradients = torch.autograd.grad(model(part).square().mean(), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if parameter.grad is None:
                    parameter.grad = gradient
                elif step < 3:
                    parameter.grad += gradient
                else:
                    parameter.grad.data.copy_(gradient)
        if step % 2:
            clip(model)
        for parameter in parameters:
            parameter.grad.data.clamp_(-0.01, 0.01)
        optimizer.step()


@also_crossing
def gradients_made_by_hand_one_at_a_time(setting):
    model, optimizer = setting.start(lambda: nn.ParameterList([*torch.randn(3, 8)]))
    for step, batch in enumerate(setting.batches(4)):
        optimizer.zero_grad()
        for parameters in (model[:1], model[1:]):  # The last two get one and the same tensor.
            loss = ((model[0].sin() + (model[1] + model[2])) @ batch.t()).square().mean()
            gradients = torch.autograd.grad(loss, list(parameters))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
                if step == 1 and setting.rank == 0 and parameter is model[0]:
                    assert parameter.grad.norm() > 0
        for parameter in model if step >= 2 else ():
            nn.utils.clip_grad_value_(parameter, 0.5)
        if step == 3 and setting.rank == 0:
            assert model[0].grad.norm() > 0
        optimizer.step()


@loop
def references_to_gradients_in_steps_with_fewer_passes(setting):
    for in_one_buffer in (False, True):
        model, optimizer = setting.start(lambda: nn.Linear(8, 2), backward_passes_per_step=3)
        flat = torch.zeros(18, dtype=torch.float64, device=setting.device)
        kept = [flat] if in_one_buffer else [flat[:16].view(2, 8).clone(), flat[16:].clone()]
        model.weight.grad, model.bias.grad = (
            (flat[:16].view(2, 8), flat[16:]) if in_one_buffer else kept
        )
        for passes, batch in enumerate(setting.batches(3), 1):
            model.zero_grad(set_to_none=False)
            for _ in range(passes):
                model(batch).square().mean().backward()
            norm = sum(gradient.norm() for gradient in kept)
            for gradient in kept:
                gradient /= norm
            optimizer.step()
        assert all(type(gradient) is torch.Tensor for gradient in kept)


@also_crossing
def a_function_that_is_only_named_zero_grad(setting):
    def zero_grad(gradients_of):
        for parameter in gradients_of.parameters():
            parameter.grad[parameter.grad.abs() < 0.1] = 0

    model, optimizer = setting.start(lambda: nn.Linear(8, 2), backward_passes_per_step=2)
    for batch in setting.batches(2):
        model.zero_grad()
        model(batch).square().mean().backward()
        zero_grad(model)
        optimizer.step()


@also_crossing
def conversions_that_swap_the_parameters(setting):
    model, optimizer = setting.start()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for batch in setting.batches(3):
            optimizer.zero_grad()
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            model(batch).backward()
            clip(model)
            optimizer.step()
            model.float().double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def in_stock_ddp(setting, model, backend, **options):
    if not setting.distributed:
        return model
    if not dist.is_initialized():
        dist.init_process_group("byteps")
    return DistributedDataParallel(model, process_group=dist.new_group(backend=backend), **options)


@also_crossing
def stock_ddp_as_well(setting):
    for backend, ddp_first, as_view in (("gloo", True, False), ("byteps", False, True)):
        model = setting.model()
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": as_view}
        outer = in_stock_ddp(setting, model, backend, **options) if ddp_first else None
        optimizer = setting.wrap(sgd(model.parameters()), model.named_parameters())
        outer = outer or in_stock_ddp(setting, model, backend, **options)
        no_sync = getattr(outer, "no_sync", contextlib.nullcontext)
        for step, batch in enumerate(setting.batches(6)):
            model.zero_grad()
            if step % 2:
                with no_sync():
                    outer(2 * batch).backward()
            if step != 3:  # There only the optimizer can average.
                (model if step == 4 else outer)(batch).backward()
                clip(model)
            optimizer.step()


@loop
def stock_ddp_with_sums_and_uneven_data(setting):
    model = setting.model(lambda: Net().body)
    outer = in_stock_ddp(setting, model, "gloo")
    optimizer = setting.wrap(sgd(model.parameters()), op=bps.Sum)
    weight = 1 if setting.distributed else RANKS
    with outer.join() if setting.distributed else contextlib.nullcontext():
        for step, batch in enumerate(setting.whole_batches(RANKS)):
            if not setting.distributed or setting.rank >= step:
                optimizer.zero_grad()
                setting.backward_on(
                    range(step, RANKS), lambda x: outer(x).square().mean() * weight, batch
                )
                optimizer.step()


@loop
def closures(setting):
    model = setting.model()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, 3, line_search_fn="strong_wolfe")
    optimizer = setting.wrap(optimizer)
    (batch,) = setting.batches(1)

    def closure():
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        return loss

    optimizer.step(closure)


@also_crossing
def scheduler_and_hooks_from_before(setting):
    model = setting.model()
    optimizer, steps = torch.optim.RMSprop(model.parameters(), 1e-3), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    optimizer = setting.wrap(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for batch in setting.batches(3):
        train(model, optimizer, [batch])
        scheduler.step()
    assert len(steps) == 3


@also_crossing
def groups_come_and_thaw(setting):
    model = setting.model()
    model.body[0].requires_grad_(False)
    optimizer = setting.wrap(sgd(model.body.parameters()), model.named_parameters())
    train(model, optimizer, setting.batches(2))
    model.zero_grad()
    model.body[0].requires_grad_(True)
    optimizer.add_param_group({"params": model.extra.parameters()})
    for batch in setting.batches(2):
        optimizer.zero_grad()
        model(batch).backward()
        clip(model)
        optimizer.step()


@also_crossing
def a_new_optimizer_takes_over(setting):
    model, first = setting.start()
    train(model, first, setting.batches(2))
    second = setting.wrap(torch.optim.Adam(model.parameters()), model.named_parameters())
    train(model, second, setting.batches(2))
    train(model, first, setting.batches(2))


@loop
def an_optimizer_that_is_dropped(setting):
    model, optimizer = setting.start()
    setting.wrap(sgd(model.parameters()), op=bps.Sum)  # It does not matter when this is freed.
    train(model, optimizer, setting.batches(2))


@also_crossing
def two_models_with_the_same_names(setting):
    (first, one), (second, other) = setting.start(), setting.start()
    for batch in setting.batches(3):
        (first(batch) + 2 * second(batch)).backward()
        for optimizer in (one, other):
            optimizer.step()
            optimizer.zero_grad()


@also_crossing
def adversaries_with_a_gradient_penalty(setting):
    (forger, forging), (judge, judging) = setting.start(lambda: nn.Linear(8, 8)), setting.start()
    for batch in setting.batches(3):
        judging.zero_grad()
        fake = forger(batch).detach().requires_grad_()
        (slope,) = torch.autograd.grad(judge(fake) * len(fake), fake, create_graph=True)
        (judge(batch) - judge(fake) + slope.square().mean()).backward()
        judging.step()
        forging.zero_grad()
        judge(forger(batch)).backward()
        forging.step()


@also_crossing
def each_rank_trains_another_model(setting):
    pairs = [setting.start() for _ in range(RANKS)]
    for batch in setting.whole_batches(2):
        for rank, (model, _) in enumerate(pairs):
            setting.backward_on([rank], model, batch)
        for _, optimizer in pairs:
            optimizer.step()
            optimizer.zero_grad()


@also_crossing
def a_weight_in_two_checkpoints(setting):
    for reentrant in (True, False):
        model, optimizer = setting.start(lambda: nn.Linear(8, 8))

        def twice(batch, layer=model, reentrant=reentrant):
            batch = batch.clone().requires_grad_()
            for _ in range(2):
                batch = checkpoint(layer, batch, use_reentrant=reentrant).tanh()
            return batch.square().mean()

        train(twice, optimizer, setting.batches(3))


@also_crossing
def a_gradient_that_other_branches_still_read(setting):
    model, optimizer = setting.start(lambda: nn.ParameterList([*torch.randn(2, 200_000)]))

    def both(batch):
        early = (model[0].view(2, -1) * 2).sin()
        # This gives an average the time to overwrite what the other branch has yet to read.
        early.register_hook(lambda _: setting.wait_for_all() or setting.wait_for_all())
        return (early + model[1].view(2, -1)).square().sum() * batch.square().mean()

    train(both, optimizer, setting.batches(2))


@loop
def a_pass_that_fails_halfway(setting):
    model, optimizer = setting.start()

    def out_of_memory(_):
        raise MemoryError

    for index, batch in enumerate(setting.batches(4)):
        hidden = model.body[0](batch)
        hidden.register_hook(out_of_memory)
        with pytest.raises(MemoryError):
            model.body[2](hidden).sum().backward()
        (model, optimizer)[index % 2].zero_grad()
        model(batch).backward()
        optimizer.step()


@loop
def hooks_that_edit_and_step(setting):
    model = setting.model(lambda: Net().body)
    for parameter in model.parameters():
        optimizer = sgd([parameter])

        def hook(parameter, optimizer=optimizer):
            parameter.grad.clamp_(-0.01, 0.01)
            optimizer.step()
            optimizer.zero_grad()

        parameter.register_post_accumulate_grad_hook(hook)
        setting.wrap(optimizer)
    for batch in setting.batches(2):
        model(batch).square().mean().backward()


@also_crossing
def sparse_embeddings(setting):
    for options in ({}, {} if setting.crossing else {"sparse_as_dense": True}):
        table = setting.model(lambda: nn.Embedding(50, 3, sparse=True))
        optimizer = setting.wrap(torch.optim.SGD(table.parameters(), 0.1), **options)
        for step, batch in enumerate(setting.whole_batches(3)):
            optimizer.zero_grad()
            for _ in range(2):
                ranks = range(step, RANKS)
                setting.backward_on(
                    ranks, lambda x, t=table: t(x.abs().long() % 50).sin().sum(), batch
                )
            optimizer.step()


@loop
def sparse_adam_with_sparse_as_dense(setting):
    table = setting.model(lambda: nn.Embedding(50, 3, sparse=True))
    optimizer = setting.wrap(torch.optim.SparseAdam(table.parameters()), sparse_as_dense=True)
    train(lambda x: table(x.abs().long() % 50).sin().mean(), optimizer, setting.batches(3))


@loop
def sums_and_a_predivide_factor(setting):
    model, optimizer = setting.start(op=bps.Sum, gradient_predivide_factor=4)
    model.extra.weight.register_hook(lambda gradient: gradient.tril())
    weight = 1 if setting.distributed else RANKS
    for index, batch in enumerate(setting.batches(4)):
        (model(batch) * weight).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    (model.extra.bias.grad,) = torch.autograd.grad(
        model.extra(batch).mean() * weight, model.extra.bias
    )
    optimizer.step()


@also_crossing
def odd_parameters(setting):
    def make():
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.LazyLinear(2))
        model.phase = nn.Parameter(torch.randn(2, 2))
        return model

    model = setting.model(make)
    model[0].to(memory_format=torch.channels_last)
    model.phase = nn.Parameter(torch.view_as_complex(model.phase.detach()))
    optimizer = setting.wrap(sgd(model.parameters()))
    torch.manual_seed(0)
    for batch in setting.batches(3):
        optimizer.zero_grad()
        (model(batch.view(-1, 2, 2, 2)) * model.phase).abs().mean().backward()
        clip(model)
        optimizer.step()


@also_crossing
def weights_read_outside_their_layers(setting):
    model, optimizer = setting.start(lambda: nn.MultiheadAttention(8, 2, batch_first=True))
    average = setting.model(lambda: copy.deepcopy(model))
    for batch in setting.batches(3):
        optimizer.zero_grad()
        penalty = model.in_proj_bias.square().sum()
        words = batch.view(-1, 1, 8)
        (model(words, words, words)[0].square().mean() + penalty).backward()
        optimizer.step()
        with torch.inference_mode():
            average.out_proj.weight.lerp_(model.out_proj.weight, 0.5)
    setting.model(lambda: copy.deepcopy(model))
    assert all(type(parameter) is nn.Parameter for parameter in setting.models[-1].parameters())


@also_crossing
def a_checkpoint_that_rank_0_alone_loads(setting):
    model = setting.model()
    optimizer = setting.wrap(torch.optim.AdamW(model.parameters(), 0.01, betas=(0.5, 0.9)))
    train(model, optimizer, setting.batches(2))
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    model = setting.model()
    plain, optimizer = (torch.optim.AdamW(model.parameters(), 5) for _ in range(2))
    optimizer = setting.wrap(optimizer)
    if setting.rank == 0:
        model.load_state_dict(weights)
        plain.load_state_dict(state)
        optimizer.load_state_dict(plain.state_dict())
    if setting.distributed:
        bps.broadcast_parameters(model.state_dict(), 0)
        bps.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, setting.batches(2))


@loop
def uneven_data_and_join(setting):
    model, optimizer = setting.start()
    for _ in range(2):
        for step, batch in enumerate(setting.whole_batches(RANKS)):
            if not setting.distributed or setting.rank >= step:
                optimizer.zero_grad()
                setting.backward_on(range(step, RANKS), model, batch)
                clip(model)
                optimizer.step()
        if setting.distributed:
            last = bps.join()
            bps.broadcast_parameters(model.state_dict(), last)
            bps.broadcast_optimizer_state(optimizer, last)


@also_crossing
def losses_across_ranks(setting):
    def make():
        norm = bps.SyncBatchNorm if setting.distributed else nn.BatchNorm1d
        layers = norm(6), nn.Tanh(), norm(6, 1e-3, None, False), norm(6, track_running_stats=False)
        return nn.Sequential(nn.Linear(8, 6), *layers)

    model, optimizer = setting.start(make)
    for batch in setting.whole_batches(3):
        optimizer.zero_grad()
        if setting.distributed:  # Shards of different sizes, one of them empty.
            features = bps.allgather(model(batch.split([9, 0, 3])[setting.rank]))
        else:
            features = model(batch)
        (features @ features.t()).logsumexp(1).mean().backward()
        optimizer.step()


@loop
def the_module_wrapper(setting):
    model = setting.model()
    if setting.rank:
        nn.init.zeros_(model.body[0].weight)
    wrapped = bps.parallel.DistributedDataParallel(model) if setting.distributed else model
    optimizer = sgd(wrapped.parameters())
    for index, batch in enumerate(setting.batches(6)):
        if setting.distributed and index % 3 != 1:
            with wrapped.no_sync():
                wrapped(batch).backward()
        else:
            wrapped(batch).backward()
        if index % 3 == 2:
            if setting.distributed:
                wrapped.synchronize()
            clip(model)
            optimizer.step()
            optimizer.zero_grad()


def state_after(function, distributed, device, crossing=False):
    setting = Setting(distributed, device, crossing)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
        function(setting)
    return {name: tensor.cpu() for name, tensor in setting.models.state_dict().items()}


CASES = [(function, False) for function in LOOPS] + [(f, True) for f in CROSSING_LOOPS]


def all_states(device):
    return {(f.__name__, crossing): state_after(f, True, device, crossing) for f, crossing in CASES}
