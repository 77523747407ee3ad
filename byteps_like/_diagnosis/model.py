"""How often a sum crosses the busiest link. docs/architecture.md derives it, under "Shares"."""

from __future__ import annotations


def crossings(workers: int, spares: int) -> float:
    """The bytes that a worker's link carries each way, for each byte of a tensor."""
    if workers == 1:
        return 0.0
    n, k = workers, min(spares, workers)
    return 2 * n * (n - 1) / (n * n + k * n - 2 * k)


def crossings_of_a_ring(workers: int) -> float:
    return 2 * (workers - 1) / workers
