"""Checks and times the sums of one path: our copies, our backend, or another backend."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from byteps_like import Error
from byteps_like import torch as bps

from ..bench.noise import factors_of_round, random_floats
from ..bench.rounds import time_rounds
from . import devices

# Even in 16 bits it is above the 256 KiB from which the stage applies. It is a prime, so that no
# number of ranks divides it.
_CHECKED_LENGTH = 600_011
_EXACT_IN_BFLOAT16 = 256


class Route(NamedTuple):
    """A way to sum tensors over all ranks."""

    name: str  # For messages.
    add_up: Callable[[Sequence[torch.Tensor]], None]  # Starts all, in place, and waits for all.


def through_copies() -> Route:
    """The route on which each rank copies its whole tensor to the host and back."""

    def add_up(tensors: Sequence[torch.Tensor]) -> None:
        for handle in [bps.allreduce_async_(tensor, op=bps.Sum) for tensor in tensors]:
            bps.synchronize(handle)

    return Route("the copies", add_up)


def through_group(name: str, group: dist.ProcessGroup | None = None) -> Route:
    """The route of `dist.all_reduce` in a group, or in the default group."""

    def add_up(tensors: Sequence[torch.Tensor]) -> None:
        for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]:
            work.wait()

    return Route(name, add_up)


@contextmanager
def default_group() -> Iterator[None]:
    """Make our backend torch.distributed's default group for a block, in a rank of a job."""
    dist.init_process_group("byteps")
    yield
    dist.destroy_process_group()


def _wrong_sum(route: Route, tensor: torch.Tensor, is_right: torch.Tensor) -> Error:
    wrong = torch.nonzero(~is_right)
    return Error(
        f"A sum of {tensor.numel()} elements of {tensor.dtype} through {route.name} is wrong on "
        f"rank {bps.rank()} in {len(wrong)} of them, first at index {int(wrong[0])}."
    )


def check_known_sums(route: Route, device: torch.device) -> None:
    """Sum small whole numbers, which each type adds exactly. Raises Error if a result is wrong."""
    ranks = bps.size()
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        own = total = torch.zeros(_CHECKED_LENGTH)
        for rank in range(ranks):
            term = torch.randint(_EXACT_IN_BFLOAT16 // ranks + 1, own.shape, generator=generator)
            own, total = term if rank == bps.rank() else own, total + term
        own, total = own.to(device, dtype), total.to(device, dtype)
        tensor = torch.full_like(own, -1)
        with devices.behind_other_work(device):
            tensor.copy_(own)
            route.add_up([tensor])
            is_right = tensor == total
        if not is_right.all():
            raise _wrong_sum(route, tensor, is_right)


def time_sums(route: Route, device: torch.device, size: int, count: int) -> float:
    """Return the median time for each of `count` sums of `size` bytes that are started together.

    Each rank sends a multiple of the same random bits, so the lossless code gains nothing.

    Raises:
        Error: A result is wrong.
    """
    values = torch.from_numpy(random_floats(count * size // 4)).to(device)
    whole = torch.empty_like(values)
    tensors, signal = whole.chunk(count), torch.zeros(1, device=device)
    rounding = (bps.size() + 2) * 2.0**-23

    def meet() -> None:
        """A barrier on the route itself. A slower one would start a fast route's ranks apart."""
        route.add_up([signal])
        devices.finish(device)

    def run_round(number: int) -> float:
        factors = factors_of_round(number, bps.size())
        torch.mul(values, factors[bps.rank()], out=whole)
        meet()
        began = time.perf_counter()
        route.add_up(tensors)
        devices.finish(device)
        elapsed = time.perf_counter() - began
        meet()  # Otherwise this rank's check could take a CPU from a rank that is still timed.
        is_right = whole.div_(values).div_(sum(factors)).sub_(1).abs_() <= rounding
        if not is_right.all():
            raise _wrong_sum(route, whole, is_right)
        return elapsed

    return float(np.median(time_rounds(run_round))) / count
