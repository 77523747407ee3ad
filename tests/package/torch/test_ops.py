import jobs
import pytest
import torch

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
        (torch.ones(2, dtype=torch.int16), "has type int16"),
        ([1.0], "must be a tensor"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            bps.push_pull(bad, name="bad")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_every_form_of_push_pull(device):
    jobs.run(every_form, device)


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
