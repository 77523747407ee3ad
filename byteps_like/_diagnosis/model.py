"""The time of a step. docs/architecture.md derives the links' load, under "Shares"."""

from __future__ import annotations

PAYLOAD_SHARE = 0.955  # Of an Ethernet link's bits, under TCP with an MTU of 1500.
_BACKWARD_SHARE = 2 / 3  # Of a step's computing.
_LAYERS = 12  # Gradients are taken to come in so many equal parts.


def crossings(workers: int, spares: int) -> float:
    """The bytes that a worker's link carries each way, for each byte of a tensor."""
    if workers == 1:
        return 0.0
    n, k = workers, min(spares, workers)
    return 2 * n * (n - 1) / (n * n + k * n - 2 * k)


def crossings_of_a_ring(workers: int) -> float:
    return 2 * (workers - 1) / workers


def step_seconds(compute: float, exchange: float, overlaps: bool) -> float:
    """The first layer's computing comes before the exchange, and the last one's exchange after."""
    if not overlaps:
        return compute + exchange
    backward = _BACKWARD_SHARE * compute
    return compute - backward + max(backward, exchange) + min(backward, exchange) / _LAYERS
