import functools
import pickle

import jobs
import loops
import pytest
import torch
from devices import DEVICES
from loops import Net, sgd
from torch import nn

import byteps_like
import byteps_like.torch as bps


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return request.param, jobs.run(loops.all_states, request.param, ranks=[2, 1])


@pytest.mark.parametrize(("loop", "crossing"), loops.CASES)
def test_ranks_end_with_the_weights_of_one_process(results, loop, crossing):
    device, ranks = results
    first, *others = (states[loop.__name__, crossing] for states in ranks)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close(first, loops.state_after(loop, False, device), rtol=1e-7, atol=1e-9)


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
        ([sgd(model.parameters())], {"op": bps.Adasum}, "Adasum is not supported"),
        ([sgd(model.parameters())], {"op": bps.Max}, "Average or Sum"),
        ([sgd(model.parameters())], {"compression": "fp16"}, "must be a compressor"),
        ([sgd(model.parameters())], {"gradient_predivide_factor": 0}, "positive"),
    ):
        with pytest.raises(ValueError, match=text):
            bps.DistributedOptimizer(*arguments, **options)
    with pytest.raises(ValueError, match="LBFGS"):
        bps.CrossBarrier(model, torch.optim.LBFGS(model.parameters()))


def a_step_that_does_not_wait():
    # Weights of two types are never in one bucket, so each has an update of its own.
    model = nn.ModuleList([nn.Linear(1, 1, False), nn.Linear(1, 1, False).double()])
    optimizer = bps.CrossBarrier(model, torch.optim.SGD(model.parameters(), 1), num_steps=2)
    for parameter in model.parameters():
        nn.init.ones_(parameter)

    def backward(value):
        model[1](model[0](torch.full((1,), value)).double()).backward()

    def peek():
        with torch._C.DisableTorchFunctionSubclass():
            return [parameter.item() for parameter in model.parameters()]

    backward(4.0 * bps.rank())
    optimizer.step()
    model.zero_grad()
    assert peek() == [1, 1]
    model[0](torch.ones(1))
    assert peek() == [-1, 1]
    backward(1.0)
    optimizer.step()
    assert peek() == [0, 0]


def weights_that_are_read_past_the_access_hooks():
    one = torch.ones(1)

    def slope(model):
        run = functools.partial(torch.func.functional_call, model, args=one)
        return torch.func.grad(lambda weights: run(weights).square().sum() / 2)

    for make_reader in (
        lambda model: functools.partial(torch.clone, model.state_dict()["weight"]),
        lambda model: functools.partial(torch.jit.script(model), one),
        lambda model: lambda: slope(model)(dict(model.named_parameters()))["weight"],
        lambda model: lambda: torch.vmap(torch.clone)(model.weight),
    ):
        model = nn.Linear(1, 1, False)
        nn.init.zeros_(model.weight)
        optimizer = bps.CrossBarrier(model, torch.optim.SGD(model.parameters(), 1))
        read = make_reader(model)
        model(one + 2 * bps.rank()).backward()
        optimizer.step()
        assert read().item() == -2


def a_set_of_its_own():
    parameter = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([parameter], lr=1)
    optimizer = bps.DistributedOptimizer(optimizer, process_set=bps.ProcessSet([0, 2]))
    for _ in range(1 + bps.rank() % 2):
        (parameter * (bps.rank() + 1)).backward()
    optimizer.step()
    return parameter.item()


def buffers_of_the_module_wrapper():
    model = bps.parallel.DistributedDataParallel(nn.BatchNorm1d(2, momentum=0))
    batch = torch.randn(4, 2)
    for step in range(3):
        model.module.running_mean.fill_(step + 10 * bps.rank())
        (model(batch) + model(batch)).sum().backward()
        assert model.module.running_mean.tolist() == [step] * 2
        if bps.rank() == 0:
            with torch.no_grad():
                assert model.eval()(batch).equal(pickle.loads(pickle.dumps(model))(batch))
            model.train()
        bps.barrier()
    model = bps.parallel.DistributedDataParallel(
        nn.BatchNorm1d(1, momentum=0), None, False, bps.Compression.fp16
    )
    model.module.running_mean.fill_(bps.rank())
    (model(batch[:, :1])[0] / 3).backward()
    assert model.module.running_mean == bps.rank()
    assert model.module.bias.grad == torch.tensor(1 / 3).half().float()


def compiled():
    """Access hooks change the parameters' class, which may cost one more compilation."""
    for crossing in (False, True):
        torch.compiler.reset()
        model, graphs = nn.Linear(2, 1, False), []
        nn.init.zeros_(model.weight)
        fast = torch.compile(model, backend=lambda graph, _, seen=graphs: seen.append(1) or graph)
        wrap = functools.partial(bps.CrossBarrier, model) if crossing else bps.DistributedOptimizer
        optimizer = wrap(torch.optim.SGD(model.parameters(), lr=1), backward_passes_per_step=2)
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(3):
                fast(torch.full((2,), 2.0 * bps.rank())).backward()
            optimizer.step()
        assert fast(torch.ones(2)) == -24 and 1 <= len(graphs) <= 3


def a_pass_that_fails_on_one_rank():
    first, last = (nn.Parameter(torch.ones(100_000)) for _ in range(2))  # Too large for a bucket.
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([first, last], lr=1))

    def backward(fails):
        optimizer.zero_grad()
        hidden = first * (1 + 2 * bps.rank())
        if fails:  # Once the other rank has averaged with what this pass has produced.
            hidden.register_hook(lambda _: jobs.wait_until(lambda: (last.grad == 2).all()) or 1 / 0)
        (hidden * last).sum().backward()

    if bps.rank() == 0:
        with pytest.raises(ZeroDivisionError):
            backward(fails=True)
    with pytest.raises(byteps_like.MismatchError, match="redo this step"):
        backward(fails=False)
    backward(fails=False)
    optimizer.step()
    assert (first == -1).all() and (last == -1).all()


def loops_with_no_right_answer():
    model = nn.Linear(2, 3)
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
    if bps.rank() == 0:
        model(torch.ones(2)).sum().backward()
        loops.clip(model)
    bps.barrier()
    if bps.rank() == 0:
        with pytest.raises(byteps_like.UsageError, match="changed before it had been averaged"):
            optimizer.step()
    optimizer.zero_grad()
    bps.barrier()
    for edit in (loops.clip, lambda model: model.weight.grad.data.mul_(0.5)):
        with pytest.raises(byteps_like.MismatchError, match=r"synchronize\(\) before you clip"):
            for _ in range(1 + bps.rank()):
                model(torch.ones(2)).sum().backward()
            edit(model)
            optimizer.step()
        optimizer.zero_grad()
        bps.barrier()


def edits_that_come_before_the_average():
    """No access hook can see these in time."""
    model, own = nn.Linear(2, 1, False), torch.full((1, 2), 1.0 + 2 * bps.rank())
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizer = bps.DistributedOptimizer(optimizer, backward_passes_per_step=2)
    model.weight.grad = torch.func.grad(lambda weight: (weight * own).sum())(model.weight.detach())
    model.weight.grad.clamp_(max=1.5)
    with pytest.raises(byteps_like.MismatchError, match="clip after that"):
        optimizer.step()
    model.weight.grad = own.clone()
    optimizer.synchronize()
    model.weight.grad.clamp_(max=1.5)
    optimizer.step()
    assert model.weight.tolist() == [[-1.5, -1.5]]

    (returned,) = torch.autograd.grad(model(own).sum(), model.weight)
    model.weight.grad = returned
    returned.clamp_(max=1.5)
    with pytest.raises(byteps_like.MismatchError, match="clip after that"):
        optimizer.step()
    optimizer.synchronize()
    optimizer.step()

    summed = nn.Parameter(torch.zeros(1, 2))
    summing = bps.DistributedOptimizer(sgd([summed]), op=bps.Sum)
    summed.sum().backward()
    summed.grad += own
    with pytest.raises(byteps_like.MismatchError, match="summed over the ranks already"):
        summing.step()

    alias = model.weight.grad.data
    optimizer.zero_grad(set_to_none=False)
    model(own).sum().backward()
    alias.clamp_(max=0.5)
    with pytest.raises(byteps_like.UsageError, match="changed before it had been averaged"):
        optimizer.step()


def beside_stock_ddp():
    torch.distributed.init_process_group("byteps")
    gloo, own = (
        torch.distributed.new_group(backend="gloo"),
        torch.full((200_000,), 1.0 + bps.rank()),
    )
    model = nn.Linear(len(own), 1, False)
    ddp = nn.parallel.DistributedDataParallel(
        model, process_group=gloo, gradient_as_bucket_view=True
    )
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()))
    with ddp.join():
        ddp(own).backward()
        optimizer.step()
    for _ in range(20):  # As in Lightning's manual optimization.
        optimizer.zero_grad(set_to_none=False)
        ddp.reducer._rebuild_buckets()
        ddp.reducer.prepare_for_backward([])
        model(own).backward()
        assert (model.weight.grad == 1.5).all()
        optimizer.step()

    optimizer.zero_grad(set_to_none=False)
    with ddp.no_sync():
        ddp(own).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.5)
    with pytest.raises(byteps_like.UsageError, match="no_sync"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] *= 1 + bps.rank()
    ddp(own).backward()
    with pytest.raises(byteps_like.MismatchError, match="learning rate"):
        optimizer.step()
    bps.DistributedOptimizer(lossy := sgd(model.parameters()), None, bps.Compression.onebit())
    with pytest.raises(byteps_like.UsageError, match="Remove one of the two"):
        ddp(own)
    lossy.zero_grad()
    torch.distributed.destroy_process_group()


def two_optimizers_that_want_different_gradients():
    weight = nn.Parameter(torch.zeros(1))
    averaging, summing = (
        bps.DistributedOptimizer(sgd([weight]), op=op) for op in (bps.Average, bps.Sum)
    )
    weight.sum().backward()
    with pytest.raises(byteps_like.UsageError, match="exchanged for another optimizer"):
        averaging.step()
    summing.step()
    assert weight.item() == pytest.approx(-0.002)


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
        with pytest.raises(byteps_like.MismatchError, match="optimizers differ"):
            torch.cat(parameters).sum().backward()
            optimizer.step()
        bps.shutdown()
        bps.init()


def all_of_these(*names):
    for name in names:
        globals()[name]()


def test_gradients_leave_during_the_backward_pass_and_misuse_is_refused():
    checks = [overlap, compressed, interface, gradients_that_are_views_of_one_tensor, compiled]
    checks += [a_step_that_does_not_wait, buffers_of_the_module_wrapper]
    checks += [a_pass_that_fails_on_one_rank, edits_that_come_before_the_average]
    checks += [weights_that_are_read_past_the_access_hooks, beside_stock_ddp]
    checks += [two_optimizers_that_want_different_gradients]
    checks += [loops_with_no_right_answer, different_models]
    jobs.run(all_of_these, *(check.__name__ for check in checks))


def test_an_optimizer_for_a_process_set():
    assert jobs.run(a_set_of_its_own, ranks=3) == [-2, -4, -2]


def bytes_sent():
    with open("/sys/class/net/eth0/statistics/tx_bytes") as file:
        return int(file.read())


def traffic_of_each_loop():
    parameter = nn.Parameter(torch.zeros(1 << 20))
    optimizer = bps.DistributedOptimizer(sgd([parameter]))
    exchanges = []
    for passes, announced, synchronize in (
        (1, 1, True),
        (1, 1, False),
        (3, 3, True),
        (2, 3, False),
    ):
        optimizer.set_backward_passes_per_step(announced)
        before = bytes_sent()
        optimizer.zero_grad(set_to_none=False)
        for _ in range(passes):
            (parameter * torch.randn_like(parameter)).sum().backward()
        if synchronize:
            optimizer.synchronize()
        nn.utils.clip_grad_norm_(parameter, 1)
        optimizer.step()
        exchanges.append(round((bytes_sent() - before) / parameter.nbytes, 1))

    torch.distributed.init_process_group("byteps")
    model = nn.parallel.DistributedDataParallel(nn.Linear(1 << 20, 1, False))
    optimizer, before = bps.DistributedOptimizer(sgd(model.parameters())), bytes_sent()
    model(torch.randn(1 << 20)).sum().backward()
    loops.clip(model)
    optimizer.step()
    return [*exchanges, round((bytes_sent() - before) / parameter.nbytes, 1)]


def test_a_step_takes_one_reduction(netlab):
    job = {"ranks": [1, 1], "lab": netlab(2), "BYTEPS_LOSSLESS": "off"}
    assert jobs.run(traffic_of_each_loop, **job) == [[1] * 5] * 2
