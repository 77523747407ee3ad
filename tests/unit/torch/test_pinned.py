"""The pool of pinned memory."""

import random
from concurrent.futures import Future

import torch
from slow_device import SlowDevice

from byteps_like.torch._transfer.pinned import PinnedPool


def pool_of_a_mebibyte(monkeypatch):
    monkeypatch.setenv("BYTEPS_PINNED_MEMORY_MB", "1")
    return PinnedPool(), SlowDevice()


def is_pinned(block):
    return block.tensor.untyped_storage().nbytes() >= 1 << 20


def test_a_block_is_lent_again_only_after_its_copies(monkeypatch):
    pool, device = pool_of_a_mebibyte(monkeypatch)
    like = torch.empty(400, 400)
    first = pool.lend(device, like)
    address, first.last_copies["upload"] = first.tensor.data_ptr(), (upload := Future())
    assert is_pinned(first) and not is_pinned(pool.lend(device, like))
    del first
    assert not is_pinned(pool.lend(device, like))
    upload.set_result(None)
    assert pool.lend(device, like).tensor.data_ptr() == address


def test_blocks_never_overlap_and_all_memory_comes_back(monkeypatch):
    pool, device = pool_of_a_mebibyte(monkeypatch)
    generator, held = random.Random(0), {}
    for number in range(2000):
        dtype = generator.choice([torch.uint8, torch.float16, torch.float64])
        held[number] = pool.lend(device, torch.empty(generator.randrange(30_000), dtype=dtype))
        held[number].tensor.fill_(number % 200)
        while len(held) > generator.randrange(30):
            returned = generator.choice(list(held))
            assert (held.pop(returned).tensor == returned % 200).all()
    held.clear()
    assert is_pinned(pool.lend(device, torch.empty((1 << 20) - 1, dtype=torch.uint8)))
    assert device.pinned_bytes == 1 << 20
