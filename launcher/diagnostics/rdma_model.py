"""Projects the cores that the I/O threads need to fill a link over RDMA. No card has confirmed it.

The manual's page on RDMA says where the figures come from.
"""

from __future__ import annotations

from .model import link_load, worker_share

_PASS_SPEED = 10e9  # The bytes that one core copies, or reads for a sum, in a second.
_CHUNK_BYTES = 128 << 10
_SECONDS_FOR_A_CHUNK = 5e-6  # Sent and received, without its payload.


def _cores(link: float, bytes_passed: float) -> float:
    return bytes_passed / _PASS_SPEED + link / _CHUNK_BYTES * _SECONDS_FOR_A_CHUNK


def server_cores(link: float) -> float:
    """A spare server reads each byte that arrives once, and copies none."""
    return _cores(link, link)


def host_cores(link: float, workers: int, spares: int, ranks: int, is_on_gpu: bool) -> float:
    """For a worker host whose link has `link` bytes a second, and whose `ranks` have whole tensors.

    A tensor that `is_on_gpu` arrives in pinned memory, so sending it takes no copy. Its result is
    counted as one copy, although verbs saves that too unless a spare server has summed it.
    """
    if workers == 1:
        return 0.0
    summed_here = workers * worker_share(workers, spares)  # That share of every worker's tensor.
    copies = 1 if is_on_gpu and ranks == 1 else 2 * ranks
    passes = copies + (ranks if ranks > 1 else 0) + summed_here
    return _cores(link, passes * link / link_load(workers, spares))
