"""What test_backend.py runs on each rank: stock_script.py DEVICE CHECK..."""

import os
import signal
import sys
import time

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
    objects = [None] * size
    dist.all_gather_object(objects, "x" * own, group)
    assert objects == ["x" * rank for rank in range(size)]
    dist.barrier(group)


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


def an_early_irecv():
    word = torch.ones(1) * dist.get_rank()
    work = dist.irecv(word, 1) if dist.get_rank() == 0 else None
    for _ in range(30):
        time.sleep(0.1)
        dist.barrier()
    (work or dist.isend(word, 0)).wait()
    assert word == 1


def errors():
    rank, size = dist.get_rank(), dist.get_world_size()
    tensor = values(rank, size + 1)
    for call, text in (
        (lambda: dist.all_reduce(tensor.int(), dist.ReduceOp.BXOR), "no ReduceOp.BXOR"),
        (lambda: dist.broadcast(tensor, size), f"no rank {size}"),
        (lambda: dist.all_to_all_single(tensor, tensor), "do not share"),
        (lambda: dist.group.WORLD._allgather_base(tensor, tensor), "does not hold"),
        (lambda: dist.recv(tensor), "source"),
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
    place = [bps.rank(), bps.size(), bps.local_rank(), bps.local_size()]
    assert place[:2] == [dist.get_rank(), dist.get_world_size()]
    if "PLACE" not in os.environ:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        assert place == [int(os.environ[name]) for name in names]
    dist.all_reduce(tensor := bps.allreduce(torch.ones(300_000), op=bps.Sum))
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
dist.init_process_group("byteps", os.environ.get("PLACE"), device_id=gpu)
for check in CHECKS:
    globals()[check]()
print(f"passed on rank {dist.get_rank()} of {dist.get_world_size()}\n", end="")
dist.destroy_process_group()
