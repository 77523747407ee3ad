"""A model of a step's time, from the load on the links. The manual derives the formulas."""

from __future__ import annotations

import math

PAYLOAD_SHARE = 0.955  # The share of Ethernet's bits that is TCP payload, at an MTU of 1500.
_BACKWARD_SHARE = 2 / 3  # The backward pass's share of a step's computation.
_LAYERS = 12  # The model assumes that gradients come in so many equal parts.

# What the lossless code leaves of one rank's gradients of each kind.
CODED_SHARES = {"float32": 0.85, "bfloat16": 0.71, "autocast": 0.36, "uncoded": 1.0}
CODER_SPEED = 3e9  # The bytes of gradients that one core codes, or decodes, in a second.


def coded_share(gradients: str, ranks: int) -> float:
    """What the lossless code leaves of a sum of so many ranks' gradients.

    Under autocast a sum needs more of its low bits than its terms do: about two more for each
    doubling of the ranks.
    """
    if gradients != "autocast" or ranks == 1:
        return CODED_SHARES[gradients]
    return min(0.41 + 0.06 * math.log2(ranks), CODED_SHARES["float32"])


def worker_share(workers: int, spares: int) -> float:
    """The share of each tensor that one worker host sums.

    With n workers and k <= n spare servers, it is (n - k) / (n^2 + kn - 2k).
    """
    if workers == 1:
        return 1.0
    n, k = workers, min(spares, workers)
    return (n - k) / (n * n + k * n - 2 * k)


def link_load(workers: int, spares: int) -> float:
    """The bytes that a worker's link carries each way, for each byte of a tensor."""
    return link_load_at_share(workers, worker_share(workers, spares))


def link_load_at_share(workers: int, share: float) -> float:
    """The same, if each worker sums this share.

    A worker sends the 1 - share that others sum, and its own share's result to n - 1 workers.
    """
    return 1 + (workers - 2) * share


def coded_link_load(workers: int, spares: int, push: float, result: float) -> float:
    """As `link_load`, if the code shrinks a sum's terms to `push`, and its result to `result`.

    A spare server's link carries only results in one direction, and results are the larger. A
    worker's link carries both kinds each way.
    """
    return link_load(workers, spares) * (result if spares else (push + result) / 2)


def step_seconds(compute: float, exchange: float, overlaps: bool) -> float:
    """The time of a step, from the times of its computation and of its exchange alone.

    With overlap it is forward + max(backward, exchange) + min(backward, exchange) / layers. The
    last term is there because one layer must be computed before the exchange can begin, and one
    must be exchanged after the computation has ended.
    """
    if not overlaps:
        return compute + exchange
    backward = _BACKWARD_SHARE * compute
    return compute - backward + max(backward, exchange) + min(backward, exchange) / _LAYERS
