"""Small tensors go into one flat tensor and come back."""

import pytest
import torch
from devices import DEVICES

from byteps_like._ops import buckets
from byteps_like.torch._grad_sync import digests
from byteps_like.torch._grad_sync.digests import digest_of_values
from byteps_like.torch._grad_sync.outbox import name_for
from byteps_like.torch._transfer import dense, flattening


def test_batches_have_one_type_and_a_bounded_size():
    largest = torch.empty(buckets.SMALL_BYTES, dtype=torch.uint8)
    fitting = buckets.BUCKET_BYTES // buckets.SMALL_BYTES
    batches = flattening.batches([largest, torch.empty(1)] * (fitting + 1))
    assert [(batch[0].dtype, len(batch)) for batch in batches] == [
        (torch.uint8, fitting),
        (torch.uint8, 1),
        (torch.float32, fitting + 1),
    ]


def test_a_tensor_above_the_bound_is_a_run_by_itself():
    tensors = [torch.empty(size, dtype=torch.uint8) for size in (9, 2, 2, 1, 9, 4)]
    runs = flattening.split_by_size(tensors, 4)
    assert [list(map(len, run)) for run in runs] == [[9], [2, 2], [1], [9], [4]]


def test_values_come_back_to_tensors_of_any_strides_and_count_as_no_change():
    whole = torch.arange(6.0, requires_grad=True)
    for tensors in (
        [whole.detach().clone()],
        [torch.tensor(1.0), whole * 2],
        [torch.ones(1).expand(3), torch.arange(6.0).view(2, 3).t()],
        [torch.tensor([1 + 2j]).conj(), torch.tensor([3j])],
    ):
        before = [(tensor.detach().clone(), tensor._version) for tensor in tensors]
        flat = flattening.flatten(tensors).neg_()
        assert all(map(torch.equal, tensors, (values for values, _ in before)))
        flattening.unflatten(flat, tensors)
        for tensor, (values, version) in zip(tensors, before, strict=True):
            assert tensor.equal(-values) and tensor._version == version


@pytest.mark.parametrize("device", DEVICES)
def test_the_copy_of_many_tensors_counts_as_no_change_either(device):
    """On a GPU, such a list takes a kernel of its own."""
    tensors = [torch.zeros(3, device=device) for _ in range(4)]
    flattening.unflatten(torch.ones(12, device=device), tensors)
    assert all(tensor.all() and tensor._version == 0 for tensor in tensors)


def test_a_short_name_still_tells_the_lists_apart():
    short = name_for(["a", "b", "z"])
    assert short.startswith("a, z and 1 between") and short != name_for(["a", "c", "z"])
    assert name_for(["a", "b", "z"], in_full=True) == "a, b, z"


def test_a_digest_sees_every_bit_of_a_small_tensor():
    large, small = torch.full((1000,), 1e9), torch.zeros(1000, dtype=torch.bfloat16)
    found = {digest_of_values([large, small])}
    for index in (1, 2):
        found.add(digest_of_values([large, small.index_fill(0, torch.tensor(index), 1e-9)]))
    assert len(found) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("device", DEVICES)
def test_a_devices_digest_sees_the_place_of_every_value(monkeypatch, device, dtype):
    monkeypatch.setitem(dense.COPIERS, "cpu", object)
    monkeypatch.setattr(digests, "DEVICE_BUCKET_BYTES", 200_000)
    ones, zeros = (torch.full((n,), n % 2, dtype=dtype, device=device) for n in (3, 150_000))
    places = [[], [0], [1], [4096], [149_999], [0, 4097], [1, 4096], [1, 2], [0, 3]]
    edited = [zeros.index_fill(0, torch.tensor(each).to(device, int), 1e-9) for each in places]
    found = [digest_of_values([ones, tensor], uses_devices=True) for tensor in edited]
    assert len(set(found)) == len(places)
    assert found[1] == digest_of_values([ones.cpu(), edited[1].cpu()], uses_devices=True)
