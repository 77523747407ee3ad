"""What test_backend.py runs on each rank: stock_script.py DEVICE CHECK..."""

import functools
import itertools
import operator
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

DEVICE, *CHECKS = sys.argv[1:]


def values(rank, length, dtype=torch.float32):
    return (torch.arange(length, device=DEVICE) % 3 + rank).to(dtype)


def equal(ours, wanted):
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0)


def calls_in(group):
    own, size = group.rank(), group.size()
    last = dist.get_global_rank(group, size - 1)
    for length in (2, 60_000):
        each = [values(rank, length * size) for rank in range(size)]
        mine, total = each[own], sum(each)
        for op, wanted in (
            (dist.ReduceOp.SUM, total),
            (dist.ReduceOp.AVG, total / size),
            (dist.ReduceOp.MIN, each[0]),
            (dist.ReduceOp.MAX, each[-1]),
            (dist.ReduceOp.PRODUCT, torch.stack(each).prod(0)),
        ):
            tensor = mine.clone()
            future = dist.all_reduce(tensor, op, group, async_op=True).get_future()
            equal(future.wait(), [wanted])
            part = torch.empty_like(mine[:length])
            group._reduce_scatter_base(part, mine, op).wait()
            equal(part, wanted.chunk(size)[own])
        dist.reduce_scatter(part, list(mine.chunk(size)), group=group)
        equal(part, total.chunk(size)[own])
        dist.reduce(tensor.copy_(mine), last, group=group)
        equal(tensor, total if own == size - 1 else mine)
        dist.broadcast(tensor.copy_(mine), last, group)
        equal(tensor, each[-1])

        whole = torch.stack(each) * 0
        group._allgather_base(whole, whole[own].copy_(mine)).wait()
        equal(whole, torch.stack(each))
        parts = [torch.empty_like(mine[rank:]) for rank in range(size)]
        dist.all_gather(parts, mine[own:], group)
        equal(parts, [tensor[rank:] for rank, tensor in enumerate(each)])
        parts = [torch.zeros_like(mine) for _ in each]
        dist.gather(mine, parts if own == size - 1 else None, last, group)
        equal(parts[0], each[0] * (own == size - 1))
        dist.scatter(tensor, each[::-1] if own == size - 1 else None, last, group)
        equal(tensor, each[-1 - own])
        wanted = [tensor.chunk(size)[own] for tensor in each]
        dist.all_to_all_single(tensor, mine, group=group)
        equal(tensor, torch.cat(wanted))
        parts = [torch.empty_like(part) for _ in each]
        dist.all_to_all(parts, list(mine.chunk(size)), group)
        equal(parts, wanted)
        if size > 1:
            after, before = (dist.get_global_rank(group, (own + d) % size) for d in (1, -1))
            ring = [(dist.isend, mine, after), (dist.irecv, tensor, before)]
            for work in dist.batch_isend_irecv([dist.P2POp(*call, group) for call in ring]):
                work.wait()
            equal(tensor, each[own - 1])
    for dtype in (torch.bool, torch.complex64):
        dist.all_reduce(tensor := values(own, 3, dtype), group=group)
        equal(tensor, sum(values(rank, 3) for rank in range(size)).to(dtype))
    bitwise_and_int16(group)
    lists = [[torch.zeros(n, 2, device=DEVICE) for n in (1, 3)] for _ in range(size)]
    group.allgather_coalesced(lists, [values(own, 2)[None], values(-own, 6).view(3, 2)]).wait()
    equal(lists, [[values(r, 2)[None], values(-r, 6).view(3, 2)] for r in range(size)])
    objects = [None] * size
    dist.all_gather_object(objects, "x" * own, group)
    assert objects == ["x" * rank for rank in range(size)]
    dist.barrier(group)


def bitwise_and_int16(group):
    def noise(rank, length, dtype):
        """Most lines of 64 bytes are zero, and so are not sent."""
        generator = torch.Generator().manual_seed(rank)
        numbers = torch.randint(-(2**62), 2**62, (length,), generator=generator)
        numbers[length // 4 + rank * 100 :] = 0
        return (numbers % 2 if dtype == torch.bool else numbers).to(DEVICE, dtype)

    cases = [
        (op, fold, dtype)
        for op, fold in (("BAND", operator.and_), ("BOR", operator.or_), ("BXOR", operator.xor))
        for dtype in (torch.bool, torch.int16, torch.int64)
    ]
    cases += [("SUM", torch.add, torch.int16), ("MIN", torch.minimum, torch.int16)]
    own, size = group.rank(), group.size()
    for (name, fold, dtype), length in itertools.product(cases, (13 * size, 40_001 * size)):
        each, op = (
            [noise(rank, length, dtype) for rank in range(size)],
            getattr(dist.ReduceOp, name),
        )
        wanted, mine = functools.reduce(fold, each), each[own].clone()
        group._reduce_scatter_base(part := mine.new_empty(length // size), mine, op).wait()
        equal(part, wanted.chunk(size)[own])
        dist.all_reduce(mine, op, group)
        equal(mine, wanted)


def calls():
    size = dist.get_world_size()
    calls_in(dist.group.WORLD)
    groups = [dist.new_group(list(range(start, size, 2))) for start in (0, 1)]
    calls_in(groups[dist.get_rank() % 2])


def loose_ends():
    from torch.distributed._functional_collectives import all_reduce

    rank, size = dist.get_rank(), dist.get_world_size()
    ones = torch.ones(2_000_000, device=DEVICE)
    dist.all_reduce(pending := all_reduce(ones, "sum", dist.group.WORLD))
    equal(pending + 0, ones * size**2)

    pending = all_reduce(ones, "sum", dist.group.WORLD)
    dist.barrier()  # It finishes the Work that only C++ holds.
    equal(pending + 0, ones * size)

    strided, parts = ones.repeat(2)[::2], [ones * 0 for _ in range(size)]
    dist.all_reduce(strided, async_op=True)
    dist.all_gather(parts, ones, async_op=True)
    dist.all_reduce(dropped := ones.clone(), async_op=True)
    dropped = StorageWeakRef(dropped.untyped_storage())
    dist.barrier()
    equal([strided, parts[-1]], [ones * size, ones])
    assert DEVICE == "cuda" or dropped.expired()

    whole = torch.cat([ones * other for other in range(size)])
    dist.group.WORLD._reduce_scatter_base(whole[: len(ones)], whole).wait()
    equal(whole[: len(ones)], ones * rank * size)
    assert not dist.group.WORLD._get_backend(torch.device(DEVICE)).supports_splitting


def calls_on_one_tensor():
    """They take effect in their order, though the script waits only for the last."""
    tensor = torch.ones(500_000, device=DEVICE)
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor)
    equal(tensor, torch.full_like(tensor, dist.get_world_size() ** 2))

    rank, tensor = dist.get_rank(), torch.ones(500_000, device=DEVICE)
    if rank == 0:  # The reply shows that the message has left.
        request = dist.isend(tensor, 1)
        dist.recv(tensor, 1)
        request.wait()
        equal(tensor, torch.full_like(tensor, 2))
    elif rank == 1:
        dist.recv(tensor, 0)
        dist.send(tensor + 1, 0)


def an_early_irecv():
    word = torch.ones(1) * dist.get_rank()
    work = dist.irecv(word, 1) if dist.get_rank() == 0 else None
    for _ in range(30):
        time.sleep(0.1)
        dist.barrier()
    (work or dist.isend(word, 0)).wait()
    assert word == 1


def any_source():
    """Each sender's messages arrive once and in order, whichever kind of receive takes them."""
    rank, size = dist.get_rank(), dist.get_world_size()
    senders, count = range(1, size), 6
    for length in (2, 100_000):
        dist.barrier()
        if rank != 0:
            messages = [values(100 * rank + number, length) for number in range(count)]
            works = [dist.isend(message, 0, tag=7) for message in messages]
            dist.barrier()  # Now all of them wait at once.
            assert all(work.wait() for work in works)
            continue
        dist.barrier()
        sources = [None, None, *senders, None, *senders]
        sources += [None] * (count * len(senders) - len(sources))
        buffers = [values(0, 2 * length)[::2] for _ in sources]
        first = dist.recv(buffers[0], tag=7)
        works = [dist.irecv(*each, tag=7) for each in zip(buffers[1:], sources[1:], strict=True)]
        works[0].get_future().wait()
        assert all(work.wait() for work in works)
        found = [first, *(work._source_rank() for work in works)]
        for index, (sender, source) in enumerate(zip(found, sources, strict=True)):
            assert source in (None, sender)
            equal(buffers[index], values(100 * sender + found[:index].count(sender), length))

    # Ranks that did not send to that receive may send something else with its tag afterwards.
    for sender, source in ((1, None), (2, 2), (size - 1, None)):
        if rank == sender:
            dist.send(values(sender, sender), 0)
        elif rank == 0:
            buffer = values(0, sender)
            assert dist.recv(buffer, source) == sender
            equal(buffer, values(sender, sender))
        dist.barrier()


def any_source_after_a_rank_has_finished():
    word = values(dist.get_rank(), 1)
    if dist.get_rank() == 0:
        senders = [dist.recv(word) for _ in range(1, dist.get_world_size())]
        assert sorted(senders) == list(range(1, dist.get_world_size()))
    else:
        time.sleep(2 * (dist.get_rank() == 1))
        dist.send(word, 0)


def timeouts():
    rank, size = dist.get_rank(), dist.get_world_size()
    brief, tensor = timedelta(seconds=0.2), values(rank, 100_000)

    def with_set_timeout(group):
        group.set_timeout(brief)
        dist.all_reduce(tensor, group=group)

    def with_the_older_setter(group):
        dist.distributed_c10d._set_pg_timeout(brief, group)
        dist.all_reduce(tensor, group=group)

    for timeout, call in (
        (brief, lambda group: dist.all_reduce(tensor, group=group)),
        (brief, lambda group: group.allreduce([tensor]).get_future().wait()),
        (brief, lambda group: dist.send(tensor, 1, group)),
        (brief, lambda group: dist.recv(tensor, 1, group)),
        (brief, lambda group: dist.recv(tensor, None, group)),
        (None, lambda group: group.barrier(timeout=brief).wait()),
        (None, with_set_timeout),
        (None, with_the_older_setter),
    ):
        group = dist.new_group(timeout=timeout)
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 200ms"):
                call(group)
            with pytest.raises(RuntimeError, match="takes no more calls"):
                dist.barrier(group)
        dist.barrier()
    equal(tensor, values(rank, 100_000))

    group = dist.new_group()
    dist.monitored_barrier(group)
    if rank != size - 1:
        with pytest.raises(RuntimeError, match=f"Ranks? {size - 1} (failed to pass|did not come)"):
            if rank == 0:
                time.sleep(1)  # So that only the last rank is missing.
            dist.monitored_barrier(group, timedelta(seconds=2))
    dist.barrier()

    group = dist.new_group()
    work = dist.irecv(tensor, group=group)
    with pytest.raises(RuntimeError, match="goes on"):
        work.wait(brief)
    group.shutdown()
    with pytest.raises(RuntimeError, match="was destroyed"):
        work.wait()


def a_timeout_above_the_stall_limit():
    group = dist.new_group(timeout=timedelta(minutes=5))
    time.sleep(4.5 * dist.get_rank())
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor == 2
    time.sleep(4.5 * (dist.get_rank() == dist.get_world_size() - 1))
    dist.monitored_barrier(timeout=timedelta(minutes=5))


def a_pause_is_no_timeout():
    """Rank 0 is stopped for longer than the timeout, and rank 1 comes soon after that."""
    group, pids = dist.new_group(timeout=timedelta(seconds=6)), [None, None]
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == 1:
        time.sleep(0.3)
        os.kill(pids[0], signal.SIGSTOP)
        time.sleep(7)
        os.kill(pids[0], signal.SIGCONT)
        time.sleep(0.5)
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor == 2


def mixed():
    """Gloo's Work is a C++ object, and ours is of a subclass."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for backend in ("cpu:gloo,cuda:byteps", "cpu:byteps,cuda:gloo", "cuda:gloo,cpu:byteps"):
        dist.new_group([0], backend=backend)
        group = dist.new_group(backend=backend)
        assert dist.get_backend(group) == dist.get_backend_config(group) == backend
        for device in {"cpu", DEVICE}:
            work = dist.all_reduce(
                tensor := torch.ones(3, device=device), group=group, async_op=True
            )
            assert (type(work) is dist.Work) == (f"{device}:gloo" in backend)
            work.wait()
            equal(tensor, torch.full_like(tensor, size))
        dist.all_gather_object(objects := [None] * size, rank, group)
        assert objects == list(range(size))
        model = train(DistributedDataParallel(Model(), process_group=group), rank, size)
        torch.testing.assert_close(model.module.state_dict(), train(Model()).state_dict())
        group.set_timeout(timedelta(minutes=5))
        dist.monitored_barrier(group)
        dist.barrier(group)
        dist.barrier()
        dist.destroy_process_group(group)


def errors():
    rank, size = dist.get_rank(), dist.get_world_size()
    tensor = values(rank, size + 1)
    for call, text in (
        (lambda: dist.all_reduce(tensor, dist.ReduceOp.BXOR), "no ReduceOp.BXOR for torch.float32"),
        (lambda: dist.broadcast(tensor, size), f"no rank {size}"),
        (lambda: dist.all_to_all_single(tensor, tensor), "do not share"),
        (lambda: dist.group.WORLD._allgather_base(tensor, tensor), "does not hold"),
        (lambda: dist.group.WORLD.recv([tensor], 0, 0), "to itself"),
    )[: 5 * (rank == 0)]:
        with pytest.raises(ValueError, match=text):
            call()
    work = dist.all_reduce(tensor[rank:], async_op=True)
    for wait in (work.get_future().wait, work.wait):
        with pytest.raises(RuntimeError, match="disagree on the shape"):
            wait()
    with pytest.raises(RuntimeError, match="had room for"):
        dist.all_gather([tensor[:1].clone() for _ in range(size)], tensor[:2])
    equal(tensor, values(rank, size + 1))


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(20, 10, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(10, 301), nn.Tanh(), nn.Linear(301, 200))
        self.register_buffer("gain", torch.ones(()))
        self.to(DEVICE, torch.float64)

    def forward(self, words):
        return self.layers(self.table(words)).square().mean() * self.gain


def train(model, shard=0, shards=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for words in torch.randint(20, (3, 12), generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(words.chunk(shards)[shard].to(DEVICE)).backward()
        optimizer.step()
    return model


def ddp():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    rank, size = dist.get_rank(), dist.get_world_size()
    half, _ = dist.new_subgroups(size // 2)
    for sparse, group, options in (
        (False, None, {"bucket_cap_mb": 0.01}),
        (True, None, {"find_unused_parameters": True}),
        (False, half, {"static_graph": True, "gradient_as_bucket_view": True}),
    ):
        model = DistributedDataParallel(Model(sparse), process_group=group, **options)
        if group is not None:
            model.register_comm_hook(group, allreduce_hook)
        train(model, *((rank, size) if group is None else (group.rank(), group.size())))
        torch.testing.assert_close(model.module.state_dict(), train(Model()).state_dict())


def compiled_ddp():
    """The model's buffer makes DDP broadcast inside the compiled forward pass."""
    model = DistributedDataParallel(Model())
    train(torch.compile(model, backend="aot_eager"), dist.get_rank(), dist.get_world_size())
    torch.testing.assert_close(model.module.state_dict(), train(Model()).state_dict())


def ddp_join():
    """Rank r has r + 1 batches. A barrier finishes the Work that only DDP's C++ code holds."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for finds_unused in (False, True):
        model = nn.Linear(1, 1, bias=False, device=DEVICE)
        model = DistributedDataParallel(model, find_unused_parameters=finds_unused)
        with model.join(divide_by_initial_world_size=False):
            for step in range(rank + 1):
                model.zero_grad()
                loss = model(values(rank, 1)).sum()
                if step == 0:
                    dist.barrier()
                loss.backward()
                equal(model.module.weight.grad.item(), (step + size - 1) / 2)


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    size = dist.get_world_size()
    for shape, names in (((size,), None), ((2, size // 2), ("replicate", "shard"))):
        mesh, model = init_device_mesh(DEVICE, shape, mesh_dim_names=names), Model()
        for module in (model.layers[0], model.layers[2], model):
            fully_shard(module, mesh=mesh)
        train(model, dist.get_rank(), size)
        whole = [parameter.full_tensor() for parameter in model.parameters()]
        torch.testing.assert_close(whole, list(train(Model()).parameters()))


def plugin():
    """Both interfaces share one job."""
    import byteps_like.torch as bps

    bps.init()
    position = [bps.rank(), bps.size(), bps.local_rank(), bps.local_size()]
    assert position[:2] == [dist.get_rank(), dist.get_world_size()]
    if "INIT_METHOD" not in os.environ:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        assert position == [int(os.environ[name]) for name in names]
    ones = torch.ones(150_000, dtype=torch.float64)  # In float32 they would shrink to nothing.
    dist.all_reduce(tensor := bps.allreduce(ones, op=bps.Sum))
    assert (tensor == bps.size() ** 2).all()


def init_first():
    import byteps_like.numpy as bps

    bps.init()


def death():
    model = DistributedDataParallel(Model())
    loss = model(torch.arange(3))
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        loss.backward()
    except RuntimeError as error:
        sys.exit(f"backward() raised: {error}")


if DEVICE == "cuda":
    torch.cuda.set_device(0)
if CHECKS[0] == "init_first":
    init_first()
gpu = torch.device("cuda", 0) if DEVICE == "cuda" else None
dist.init_process_group(
    os.environ.get("BACKEND", "byteps"), os.environ.get("INIT_METHOD"), device_id=gpu
)
for check in CHECKS:
    globals()[check]()
print(f"passed on rank {dist.get_rank()} of {dist.get_world_size()}\n", end="")
dist.destroy_process_group()
