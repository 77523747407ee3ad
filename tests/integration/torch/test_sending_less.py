"""Compressors and asynchronous steps under the wrapped optimizer."""

import io
import sys
import time

import definitions
import jobs
import numpy as np
import pytest
import torch

import byteps_like
import byteps_like.torch as bps

PARAMS = {"compressor": "topk", "k": 0.05, "ef": "vanilla", "momentum": "nesterov"}
LENGTH = 20_000


def slope(rank, step):
    return torch.randn(LENGTH, generator=torch.Generator().manual_seed(10 * step + rank))


def compressed(crossing):
    """The rate changes, and the state goes through torch.save."""
    weight, wanted = torch.nn.Parameter(torch.zeros(LENGTH)), np.zeros(LENGTH, np.float32)
    compression = bps.Compression.from_params(PARAMS, 0.9)
    model, plain = torch.nn.ParameterDict({"weight": weight}), torch.optim.SGD([weight], 1)
    if crossing:
        optimizer = bps.CrossBarrier(model, plain, compression=compression)
    else:
        optimizer = bps.DistributedOptimizer(
            plain, model.named_parameters(), compression, groups=[[weight]]
        )
    defined, size = definitions.Job(PARAMS, bps.size(), 0.9), bps.size()
    for step, rate in enumerate((1, 0.5, 0.125)):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (weight @ slope(bps.rank(), step)).backward()
        optimizer.step()
        wanted -= rate * defined([slope(r, step).numpy() for r in range(size)], rate) / size
        if step == 0:  # A deferred update must not count as the next step's exchange.
            continue
        optimizer.synchronize()
        torch.save(compression.state_dict(), file := io.BytesIO())
        compression.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    np.testing.assert_allclose(weight.detach(), wanted, 1e-5, 1e-5)
    assert crossing or list(compression.state_dict()["tensors"]) == ["Gradient.weight"]

    scaler = torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    scaler.scale(weight.sum() * (1e38 if bps.rank() == 0 else 1)).backward()
    scaler.step(optimizer)
    np.testing.assert_allclose(weight.detach(), wanted, 1e-5, 1e-5)

    third = torch.tensor(1 / 3)
    assert bps.allreduce(third, compression=bps.Compression.bf16) == third.bfloat16().float()
    leaf = slope(0, 0).requires_grad_()
    bps.push_pull(leaf, name="x", compression=bps.Compression.topk(1)).sum().backward()
    assert (leaf.grad == 1).all()


def scaled():
    """A scale that doubles again and again changes nothing."""
    results = []
    for is_enabled in (False, True):
        weight = torch.nn.Parameter(torch.zeros(LENGTH))
        compression = bps.Compression.from_params(PARAMS, 0.9)
        optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight], 1), compression=compression)
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=is_enabled)
        for step in range(7):
            optimizer.zero_grad()
            scaler.scale(weight @ slope(bps.rank(), step)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(weight)
    assert torch.equal(*results) and scaler.get_scale() == 32


def passes_that_were_not_announced():
    def wrapped(**params):
        weight = torch.nn.Parameter(torch.zeros(LENGTH))
        compression = bps.Compression.from_params(params, 0.9)
        return weight, bps.DistributedOptimizer(torch.optim.SGD([weight], 1), None, compression)

    params, size = {"compressor": "topk", "k": 0.05, "ef": "vanilla"}, bps.size()
    (weight, optimizer), defined, wanted = wrapped(**params), definitions.Job(params, size, 0), 0
    for step in (0, 2):
        optimizer.zero_grad()
        for part in (step, step + 1):
            (weight @ slope(bps.rank(), part)).backward()
        optimizer.step()
        wanted -= defined([slope(rank, step).numpy() for rank in range(size)], 1) / size
        wanted -= sum(slope(rank, step + 1).numpy() for rank in range(size)) / size
    np.testing.assert_allclose(weight.detach(), wanted, 1e-5, 1e-5)

    weight, optimizer = wrapped(**PARAMS)
    weight.sum().backward()
    optimizer.synchronize()  # A step that is skipped.
    optimizer.zero_grad()
    weight.sum().backward()
    with pytest.raises(byteps_like.UsageError, match="Set backward_passes_per_step"):
        weight.sum().backward()


def compressed_and_scaled():
    compressed(crossing=False)
    compressed(crossing=True)
    scaled()
    passes_that_were_not_announced()


@pytest.mark.parametrize("ranks", [[1, 1], 1], ids=str)
def test_compression_follows_its_definition(ranks):
    jobs.run(compressed_and_scaled, ranks=ranks)


def entries():
    rank = bps.rank()
    for dtype in (torch.float32, torch.complex64, torch.bfloat16):
        dense = torch.zeros(3, 4, 2, dtype=dtype)
        dense[rank, 3], dense[2, 1] = 2, 4
        wanted = bps.allgather(dense[None]).sum(0) / 2
        for dimensions in (1, 2, 3):
            result = bps.sparse_allreduce_async(dense.to_sparse(dimensions))()
            assert result.is_coalesced() and result.sparse_dim() == dimensions
            assert torch.equal(result.to_dense(), wanted)
    assert bps.sparse_allreduce_async(torch.zeros(5, 2).to_sparse(1))()._nnz() == 0
    outside = torch.sparse_coo_tensor([[5]], [1.0], (5,), check_invariants=False)
    with pytest.raises(byteps_like.UsageError, match="row id 5"):
        bps.sparse_allreduce_async(outside)


def asynchronous():
    """Every step of every rank counts in full, however many each takes."""
    weights = [torch.nn.Parameter(torch.ones(3, dtype=d)) for d in (torch.float32, torch.bfloat16)]
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(weights, 1))
    for _ in range(3 + 2 * bps.rank()):
        time.sleep(0.05 * bps.rank())
        optimizer.zero_grad()
        (sum(weight.sum() for weight in weights) * (1 + bps.rank())).backward()
        optimizer.step()
    with pytest.raises(byteps_like.UsageError, match="Two optimizers"):
        bps.DistributedOptimizer(torch.optim.SGD(weights, 1)).step()
    bps.finish_async()
    assert [weight.tolist() for weight in weights] == [[1 - 3 - 5 * 2] * 3] * 2
    model, plain = torch.nn.Linear(1, 1), torch.optim.SGD(weights, 1)
    for refused in (
        lambda: bps.DistributedOptimizer(plain, compression=bps.Compression.fp16),
        lambda: bps.parallel.DistributedDataParallel(model),
        lambda: bps.CrossBarrier(model, plain),
    ):
        with pytest.raises(byteps_like.UsageError, match="BYTEPS_ENABLE_ASYNC"):
            refused()
    entries()


def test_sparse_tensors_and_asynchronous_steps():
    jobs.run(asynchronous, ranks=[1, 1], servers=1, BYTEPS_ENABLE_ASYNC=1)


def test_stock_ddp_leaves_out_zeros(netlab):
    script = """
import torch
torch.distributed.init_process_group("byteps")
table = torch.nn.Embedding(100_000, 64)
model = torch.nn.parallel.DistributedDataParallel(table, init_sync=False)
model(torch.tensor([torch.distributed.get_rank(), 99_999])).sum().backward()
assert table.weight.grad.sum(1)[[0, 1, 2, 99_999]].tolist() == [32, 32, 0, 64]
"""
    lab = netlab(2, 1000)
    with jobs.Job(2, 0, lab) as job:
        job.start_all([sys.executable, "-c", script]).succeed()
    assert max(lab.traffic(0)) < 0.05 * 100_000 * 64 * 4


def test_the_example_with_a_large_table_learns():
    example = [sys.executable, jobs.ROOT / "example/pytorch/large_embedding.py"]
    options = ["--rows", 100_000, "--steps", 150]
    with jobs.Process([jobs.BPS, "run", "-np", 2, *example, *options]) as launcher:
        losses = [line.split()[3] for line in launcher.succeed().splitlines() if "loss" in line]
    assert float(losses[-1]) < 0.6 * float(losses[0])
