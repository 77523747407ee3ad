"""What BYTEPS_ENABLE_ASYNC=1 adds to an update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._job.process_sets import ProcessSet
from .._training.asynchronous import SharedWeights
from ._ndarrays import assign


def _values(array: Any) -> NDArray[Any]:
    """Copy the values, in float32 at least, so that differences and sums lose no more bits."""
    return np.asarray(array.asnumpy(), np.promote_types(array.dtype, np.float32))


class AsyncUpdates:
    """Shares one optimizer's updates with the other ranks, through weights that servers hold."""

    def __init__(self, ranks: ProcessSet) -> None:
        self._weights: dict[str, Sequence[Any]] = {}
        self._shared = SharedWeights(ranks, self._assign)

    def _assign(self, name: str, values: NDArray[Any]) -> None:
        assign(self._weights[name], values)

    @contextmanager
    def step(self, weights: Mapping[str, Sequence[Any]], are_all: bool) -> Iterator[None]:
        """Add the block's change of the weights to the servers' weights, and take over those.

        Args:
            weights: By name, each weight's copies, one for each device.
            are_all: Whether these are all the weights of the step.
        """
        self._shared.hold({name: copies[0] for name, copies in weights.items()})
        self._weights |= weights
        before = {name: _values(copies[0]) for name, copies in weights.items()}
        yield
        after = {name: _values(copies[0]) for name, copies in weights.items()}
        for name, values in self._shared.exchange(before, after, are_all).items():
            self._assign(name, values)


Sharing = AsyncUpdates  # The name under which version 0.1.0 pickled it.
