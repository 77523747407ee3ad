"""`bps.Embedding` and `bps.EmbeddingBag` train as PyTorch's sparse layers do in one process."""

import copy
import io
import logging
import os

import devices
import jobs
import pytest
import torch
from torch import nn, optim

import byteps_like
import byteps_like.torch as bps

IDS, WIDTH, STEPS = 40, 6, 5


class Model(nn.Module):
    def __init__(self, items, words):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.words, self.head = items, words, nn.Linear(WIDTH, 1)

    def forward(self, items, words, offsets):
        weights = (words % 3).to(self.head.weight) if self.words.mode == "sum" else None
        both = self.items(items).sum(1) * self.words(words, offsets, weights)
        return (self.head(both) - 1).square().sum()


def twins(mode="mean", device="cpu", **options):
    """A model with tables, and the same with plain layers."""
    words = bps.EmbeddingBag(IDS, WIDTH, mode=mode, padding_idx=-1, **options)
    ours = Model(bps.Embedding(IDS, WIDTH, padding_idx=3, **options), words)
    plain = Model(ours.items.to_plain(), ours.words.to_plain())
    assert not plain.items.weight[3].any()
    return ours.to(device), plain.to(device)


def batch_of(rank, step, device="cpu"):
    """Rank 1 has no ids in step 2."""
    random = torch.Generator().manual_seed(100 * step + rank)
    count = 0 if (rank, step) == (1, 2) else 4
    items = torch.randint(IDS, (count, 3), generator=random)
    words = torch.randint(IDS, (3 * count,), generator=random, dtype=torch.int32)
    return items.to(device), words.to(device), torch.tensor([0, 1, 1, 7][:count]).int().to(device)


def loss_of(model, step, device="cpu"):
    if isinstance(getattr(model, "module", model).items, bps.Embedding):
        return model(*batch_of(bps.rank(), step, device))
    return sum(model(*batch_of(rank, step, device)) for rank in range(bps.size())) / bps.size()


def assert_alike(ours, plain, what):
    for name in ("items", "words"):
        rows = getattr(ours, name).to_plain().weight
        wanted = getattr(plain, name).weight.cpu()
        torch.testing.assert_close(rows, wanted, atol=2e-5, rtol=2e-5, msg=lambda m: f"{what}: {m}")
        getattr(ours, name).table.close()
    torch.testing.assert_close(ours.head.weight, plain.head.weight, atol=2e-5, rtol=2e-5)


def plain_loop(model, optimizers, device):
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, step, device).backward()
        for optimizer in optimizers:
            optimizer.step()


def scheduled_loop(model, optimizers, device):
    """With accumulation, a pass that is dropped, an evaluation and a scheduler."""
    (optimizer,) = optimizers
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    for step in range(STEPS):
        loss_of(model, 50, device).backward()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for part in range(1 + step % 3):
            loss_of(model, step + 10 * part, device).backward()
        with torch.no_grad():
            loss_of(model, 60, device)
        optimizer.step()
        scheduler.step()


def closure_loop(model, optimizers, device):
    """As Lightning does it."""
    for step in range(STEPS):

        def closure(step=step):
            optimizers[0].zero_grad()
            loss_of(model, step, device).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3, (2, 1, "inf")[step % 3])

        optimizers[0].step(closure)


def scaled_loop(model, optimizers, device):
    """In step 1, only one table's gradient on rank 0 overflows."""
    (optimizer,), scaler = optimizers, torch.amp.GradScaler(device)
    items = getattr(model, "module", model).items
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, step, device)
        if step == 1 and (bps.rank() == 0 or isinstance(items, nn.Embedding)):
            loss = loss + items(torch.tensor([7], device=device)).sum() * 1e38
        scaler.scale(loss).backward()
        if step > 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.3, foreach=step == 3)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


def tables_of(model):
    return [model.items.weight, model.words.weight]


def sgd(model, **options):
    return [optim.SGD(model.parameters(), 0.01, **options)]


def adagrad(model):
    return [optim.Adagrad(model.parameters(), 0.1, 0.2, initial_accumulator_value=0.3, eps=0.01)]


def sparse_adam(model):
    return [optim.SparseAdam(tables_of(model), 0.05, eps=0.01), *sgd(model.head)]


# The loop, the optimizers, the bag's mode, and whether the plain layers are sparse. They are dense
# only where PyTorch cannot do the loop otherwise, and the rule is then the same for both.
CASES = [
    (plain_loop, adagrad, "sum", True),
    (plain_loop, sparse_adam, "mean", True),
    (plain_loop, sgd, "max", False),
    (scheduled_loop, adagrad, "mean", True),
    (closure_loop, sgd, "sum", False),
    (scaled_loop, adagrad, "mean", False),
    (scaled_loop, lambda model: sgd(model, fused=True), "mean", False),
]


def train_as_one_process(how, device="cpu"):
    if how == "stock DDP":
        torch.distributed.init_process_group("byteps")
    for number, (loop, make, mode, is_sparse) in enumerate(CASES):
        ours, plain = twins(mode, device)
        plain.items.sparse = plain.words.sparse = is_sparse
        model, optimizers = ours, make(ours)
        if how == "wrapped":
            optimizers = [
                bps.DistributedOptimizer(one, ours.named_parameters()) for one in optimizers
            ]
            bps.broadcast_parameters(ours.state_dict(), 0)
            bps.broadcast_optimizer_state(optimizers[0], 0)
        elif how == "stock DDP":
            model = nn.parallel.DistributedDataParallel(ours)
        else:
            model = bps.parallel.DistributedDataParallel(ours)
        loop(model, optimizers, device)
        loop(plain, make(plain), device)
        assert_alike(ours, plain, f"case {number}")


@pytest.mark.parametrize("how", ["wrapped", "stock DDP", "our DDP"])
def test_each_loop_trains_as_one_process_does(how):
    jobs.run(train_as_one_process, how, ranks=[1, 1] if how == "wrapped" else 2, servers=2)


@devices.needs_gpu
def test_ids_and_rows_on_a_gpu():
    jobs.run(train_as_one_process, "wrapped", "cuda", ranks=2)


def train_lazily():
    """If every step touches every row, the lazy rules are the dense ones."""
    every = torch.arange(IDS)
    for kind, options in [
        (optim.Adam, {"eps": 0.1, "weight_decay": 0.1}),
        (optim.AdamW, {"betas": (0.5, 0.6), "weight_decay": 0.3}),
        (optim.SGD, {"momentum": 0.8, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.8, "nesterov": True}),
    ]:
        ours = bps.Embedding(IDS, WIDTH, lazy=True)
        plain = ours.to_plain()
        for layer in (ours, plain):
            optimizer = kind(layer.parameters(), 0.1, **options)
            for step in range(STEPS):
                optimizer.zero_grad()
                (layer(every) * (step + 1)).sin().sum().backward()
                optimizer.step()
        torch.testing.assert_close(ours.to_plain().weight, plain.weight, atol=1e-4, rtol=1e-4)

    layer = bps.Embedding(None, 2, init=0, rowwise=True, dtype=torch.bfloat16)
    optimizer = bps.DistributedOptimizer(optim.Adagrad(layer.parameters(), 5), op=bps.Sum)
    rows = layer(torch.tensor(-(2**60)))
    assert rows.dtype == torch.bfloat16
    torch.compile(layer, backend="eager")(torch.tensor([-(2**60)])).mul(
        torch.tensor([1, 7])
    ).sum().backward()
    assert layer.weight.grad.norm(float("inf")) == 7 * bps.size()
    optimizer.step()
    assert layer.float()(torch.tensor(-(2**60))).tolist() == [-1, -7]


def test_lazy_and_rowwise_rules():
    jobs.run(train_lazily, ranks=2)


def make_mistakes():
    layer, ids = bps.Embedding(10, 2, name="items"), torch.tensor([1])
    before = layer(ids)

    def step(kind, **options):
        layer(ids).sum().backward()
        kind(layer.parameters(), 0.1, **options).step()

    def initialise():
        other = bps.Embedding(10, 2)
        other.weight.data.normal_()
        other(ids)

    def tie():
        other = bps.Embedding(10, 2)
        other.weight = layer.weight
        other(ids)

    for mistake, text in [
        (tie, 'has been given the weight of table "items"'),
        (lambda: layer.weight.norm().backward(), 'The loss uses the weight of table "items"'),
        (lambda: step(optim.Adam), '"items" cannot be trained by Adam.*Use SparseAdam.*lazy=True'),
        (lambda: step(optim.SGD, momentum=0.9), "with momentum, which would move every row"),
        (lambda: step(optim.Adagrad, weight_decay=0.1), "Set weight_decay=0"),
        (lambda: step(optim.SGD, maximize=True), "with maximize=True"),
        (lambda: step(optim.RMSprop), "cannot be trained by RMSprop"),
        (lambda: layer(torch.tensor([1.0])), "must be a tensor of integers, not torch.float32"),
        (lambda: layer(torch.tensor([10])), "has the ids 0 to 9, but got 10"),
        (lambda: nn.utils.clip_grad_value_(layer.parameters(), 1), "cannot take part in clamp_"),
        (lambda: torch.autograd.grad(layer(ids).sum(), layer.weight), "returned by autograd.grad"),
        (lambda: layer.weight.grad.sum(), "cannot take part in sum"),
        (lambda: setattr(layer.weight, "grad", torch.ones(1)), "cannot be assigned"),
        (lambda: copy.deepcopy(layer), "cannot be copied or pickled"),
        (lambda: torch.save(layer, io.BytesIO()), r"Use save_tables\(\)"),
        (layer.table.step, "its optimizer steps it"),
        (initialise, "Set first values with init="),
        (lambda: bps.Embedding(10, 2, max_norm=1), "cannot have max_norm"),
        (lambda: bps.Embedding(10, 2, lr=1), "has no option lr"),
        (lambda: bps.Embedding(10, 2, padding_idx=10), "but got 10"),
        (lambda: bps.Embedding(None, 2).to_plain(), "has no size"),
    ]:
        with pytest.raises(byteps_like.UsageError, match=text):
            mistake()
    assert torch.equal(layer(ids), before)


def test_mistakes_are_refused_by_name():
    jobs.run(make_mistakes, ranks=1)


def save_and_load(folder):
    log = io.StringIO()
    logging.getLogger("byteps_like").addHandler(logging.StreamHandler(log))
    weights, ids = torch.arange(8.0).view(4, 2) + bps.rank(), torch.arange(4)
    frozen = bps.Embedding.from_pretrained(weights)
    layer = bps.Embedding.from_pretrained(weights, freeze=False, name="trained")
    optimizer = optim.SGD([frozen.weight, layer.weight], 1)

    def step():
        (frozen(ids) + layer(ids)).sum().backward()
        optimizer.step()

    step()
    state = layer.state_dict()
    step()
    assert 'without the rows of table "trained". Call save_tables' in log.getvalue()
    assert frozen(ids)[0].tolist() == [0, 1]
    assert layer(ids)[0].tolist() == [-2, -1]
    layer.load_state_dict(state)
    with pytest.raises(byteps_like.UsageError, match=r"after 1 steps.*Call load_tables"):
        layer(ids)

    empty = bps.Embedding(4, 2)
    empty.load_state_dict(frozen.state_dict())
    with pytest.raises(byteps_like.UsageError, match="had rows when the model was saved"):
        empty(ids)
    empty.table.close()
    frozen.load_state_dict(frozen.state_dict())

    layer.load_state_dict(nn.Embedding.from_pretrained(weights * 2).state_dict())
    state = layer.state_dict()
    bps.save_tables(folder)
    step()
    layer.load_state_dict(state)
    bps.load_tables(folder)
    assert layer(ids)[1].tolist() == [4, 6]


def test_a_saved_model_gets_its_rows_back_or_says_what_to_call(tmp_path):
    jobs.run(save_and_load, tmp_path, ranks=2)


def wrap_for_some_ranks(is_async):
    plain = optim.SGD(bps.Embedding(None, 1, name="items").parameters(), 1)
    ranks = bps.global_process_set if is_async else bps.ProcessSet([0])
    with pytest.raises(byteps_like.UsageError, match=r'"items" .* process set or .*_ENABLE_ASYNC'):
        bps.DistributedOptimizer(plain, process_set=ranks)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_optimizer_that_cannot_train_a_table_is_refused_when_it_is_wrapped(is_async):
    jobs.run(wrap_for_some_ranks, is_async, BYTEPS_ENABLE_ASYNC=int(is_async))


def lose_a_rank_in_training():
    """The dense weights and the rows must go back to the same step."""
    model = nn.ModuleDict({"rows": bps.Embedding(None, 1, init=0), "dense": nn.Embedding(1, 1)})
    nn.init.zeros_(model.dense.weight)
    optimizer = bps.DistributedOptimizer(optim.SGD(model.parameters(), 1), model.named_parameters())
    is_victim, zero = bps.rank() == 1, torch.tensor(0)

    @bps.elastic.run
    def train(state):
        while state.step < 10:
            optimizer.zero_grad()
            (model.rows(zero) + model.dense(zero)).mul(-bps.size()).backward()
            optimizer.step()
            state.step += 1
            if is_victim and state.step == 7:
                os._exit(1)
            if state.step % 4 == 0:
                state.commit()

    train(bps.elastic.TorchState(model, optimizer, step=0))
    return model.rows(zero).item(), model.dense(zero).item()


def test_an_elastic_model_and_its_table_go_back_together():
    program = jobs.Program(lose_a_rank_in_training)
    with jobs.Process([jobs.BPS, "run", "-np", 3, "--min-np", 2, *program.command]) as launcher:
        launcher.succeed()
    assert program.results() == [pytest.approx((4 * 3 + 6 * 2,) * 2)] * 2
