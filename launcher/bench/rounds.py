"""Chooses the sizes to time, repeats each equally often on all ranks, and takes the slowest."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from byteps_like import numpy as bps

_SECONDS = 0.5
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200


def sizes_between(smallest: int, largest: int) -> list[int]:
    """Return sizes in bytes that grow by factors of four. Each is a whole number of floats."""
    sizes = [max(smallest - smallest % 4, 4)]
    while 4 * sizes[-1] <= largest:
        sizes.append(4 * sizes[-1])
    return sizes


def slowest(seconds: list[float]) -> NDArray[np.float64]:
    """Return, for each round, the time of the slowest rank."""
    table = np.zeros((bps.size(), len(seconds)))
    table[bps.rank()] = seconds
    return np.asarray(bps.push_pull(table, average=False, name="times").max(axis=0))


def time_rounds(run_round: Callable[[int], float]) -> NDArray[np.float64]:
    """Return the times of about half a second of rounds, after two rounds to warm up.

    `run_round` takes the round's number, and returns its time on this rank.
    """
    estimate = slowest([run_round(-2), run_round(-1)]).min()
    rounds = int(np.clip(_SECONDS / estimate, _MIN_ROUNDS, _MAX_ROUNDS))
    return slowest([run_round(number) for number in range(rounds)])
