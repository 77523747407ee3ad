import jobs
import pytest
import torch
from devices import DEVICES

import byteps_like
import byteps_like.torch as bps
from byteps_like.torch import ops

TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TYPES += [torch.int8, torch.uint8, torch.int32, torch.int64]


def every_form(device):
    rank = bps.rank()
    for dtype in TYPES:
        for shape in ((), (0, 2), (3, 5), (400, 500)):
            tensor = torch.full(shape, 3 + 2 * rank, dtype=dtype, device=device)
            wanted = torch.full_like(tensor, 4)
            torch.testing.assert_close(bps.push_pull(tensor, name="x"), wanted)
            torch.testing.assert_close(
                bps.synchronize(ops.push_pull_async(tensor, False)), wanted * 2
            )
            assert (tensor == 3 + 2 * rank).all()
            assert bps.synchronize(bps.byteps_push_pull(tensor, name="x", priority=2)) is tensor
            torch.testing.assert_close(tensor, wanted)
            torch.testing.assert_close(ops.push_pull_inplace(tensor, average=False), wanted * 2)

    base = torch.arange(240.0, device=device).reshape(2, 4, 5, 6)
    # The ranks may hold the same values in different layouts.
    tensor = base.contiguous(memory_format=torch.channels_last) if rank else base.clone()
    assert torch.equal(ops.push_pull_inplace(tensor, False), base * 2)
    ops.push_pull_inplace(tensor[1, :, ::2], False)
    assert torch.equal(tensor[1, :, ::2], base[1, :, ::2] * 4)
    assert torch.equal(tensor[1, :, 1::2], base[1, :, 1::2] * 2)
    assert ops.push_pull_inplace(torch.ones(3, 1).expand(3, 4), False).sum() == 24
    assert bps.push_pull(torch.tensor([1j]).conj().imag, name="negated").item() == -1
    with torch.inference_mode():
        frozen = torch.ones(3, 4).t()
    assert ops.push_pull_inplace(frozen, False).sum() == 24

    third = torch.full((3,), 1 / 3, device=device)
    result = bps.push_pull(third, name="x", compression=bps.Compression.fp16)
    torch.testing.assert_close(result, third.half().float(), rtol=0, atol=0)

    for average, wanted in ((True, 1.5), (False, 3.0)):
        leaf = torch.ones(4, requires_grad=True, device=device)
        (bps.push_pull(leaf, average, name="y").sum() * (rank + 1)).backward()
        assert leaf.grad.tolist() == [wanted] * 4

    for bad, text in (
        (torch.ones(2).to_sparse(), "dense tensor"),
        (torch.ones(2, device="meta"), "dense tensor"),
        (torch.ones(2, dtype=torch.uint16), "has type uint16"),
        ([1.0], "must be a tensor"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            bps.push_pull(bad, name="bad")


@pytest.mark.parametrize("device", DEVICES)
def test_every_form_of_push_pull(device):
    jobs.run(every_form, device)


def tensor_of(rank, rows, device):
    """With ties and zeros, where a minimum's and a product's gradients take care."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-1, 3, (rows, 4), generator=generator).to(device, torch.float64)


def collectives_and_their_gradients(device):
    """One process computes every rank's result, and differentiates the sum of their losses."""
    for ranks in (bps.global_process_set, bps.ProcessSet([0, 2] if bps.rank() != 1 else [1])):
        own, size, root = ranks.rank(), ranks.size(), ranks.ranks[-1]
        scaled = {"prescale_factor": -2, "postscale_factor": 0.25}
        folds = {bps.Sum: torch.sum, bps.Average: torch.mean, bps.Product: torch.prod}
        folds |= {bps.Min: torch.amin, bps.Max: torch.amax}
        cases = [
            (bps.broadcast, {"root_rank": root}, lambda each, r: each[-1]),
            (bps.allgather, {}, lambda each, r: torch.cat(each)),
            (bps.alltoall, {}, lambda each, r: torch.cat([x.chunk(len(each))[r] for x in each])),
        ]
        for op, fold in folds.items():

            def whole(each, _, fold=fold):
                return fold(torch.stack(each) * -2, 0) / 4

            def part(each, r, whole=whole):
                return whole(each, r).tensor_split(len(each))[r]

            cases += [(bps.allreduce, {"op": op, **scaled}, whole)]
            cases += [(bps.reducescatter, {"op": op, **scaled}, part)]
        for rows in (6, 6000):
            for call, options, expected in cases:
                lengths = [rows + r * (call == bps.allgather) for r in range(size)]
                each = [tensor_of(*pair, device).requires_grad_() for pair in enumerate(lengths)]
                results = [expected(each, r) for r in range(size)]
                sum((result * (r + 1)).sin().sum() for r, result in enumerate(results)).backward()
                leaf = each[own].detach().clone().requires_grad_()
                result = call(leaf, process_set=ranks, **options)
                torch.testing.assert_close(result, results[own])
                result.mul_(own + 1).sin().sum().backward()
                wanted = torch.zeros_like(leaf) if each[own].grad is None else each[own].grad
                torch.testing.assert_close(leaf.grad, wanted)

    rank = bps.rank()
    leaves = [torch.ones(n, device=device, requires_grad=n > 1) for n in (1, 2, 3)]
    for op, wanted in ((bps.Average, 1), (bps.Max, bps.size() * (bps.rank() == 0))):
        pair = [torch.tensor(-1.0 * bps.rank(), device=device, requires_grad=True) for _ in "ab"]
        for result in bps.grouped_allreduce(pair, op=op):
            result.backward()
        assert [leaf.grad for leaf in pair] == [wanted] * 2
    results = bps.grouped_allreduce(leaves, op=bps.Sum, compression=bps.Compression.fp16)
    (results[1].sum() * rank).backward()
    assert [leaf.grad.tolist() for leaf in leaves[1:]] == [[3, 3], [0, 0, 0]]
    sent = torch.full((3 * rank,), float(rank), device=device, requires_grad=True)
    received, splits = bps.alltoall(sent, torch.tensor([rank] * 3, device=device))
    (received.sum() * rank).backward()
    assert (received.tolist(), splits.tolist()) == ([1, 2, 2], [0, 1, 2])
    assert sent.grad.tolist() == sorted([0, 1, 2] * rank)
    sparse = torch.eye(3, device=device)[rank].to_sparse()
    assert bps.sparse_allreduce_async(sparse, "s", bps.Sum)().to_dense().tolist() == [1] * 3
    assert bps.allgather(torch.ones(0, 2, device=device)).shape == (0, 2)
    assert bps.allgather(torch.tensor(rank == 1, device=device)).tolist() == [False, True, False]


@pytest.mark.parametrize("device", DEVICES)
def test_collectives_and_their_gradients(device):
    jobs.run(collectives_and_their_gradients, device, ranks=[2, 1])


class Ranked(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((50_000,), float(index + bps.rank()))


def load_in_forked_workers():
    loader = torch.utils.data.DataLoader(Ranked(), num_workers=2, multiprocessing_context="fork")
    background = bps.byteps_push_pull(torch.ones(20_000_000), name="in flight during the fork")
    means = [bps.push_pull(batch, name="x").mean().item() for _ in range(3) for batch in loader]
    assert (bps.synchronize(background) == 1).all()
    return means


@pytest.mark.parametrize("van", ["0", "fabric"])
def test_a_data_loader_with_forked_workers(van):
    means = jobs.run(load_in_forked_workers, ranks=[2, 1], DMLC_ENABLE_RDMA=van, FI_PROVIDER="tcp")
    assert means == [list(range(1, 9)) * 3] * 3
