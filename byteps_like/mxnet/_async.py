"""What BYTEPS_ENABLE_ASYNC=1 adds to an update."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._async import SharedWeights
from .._process_sets import ProcessSet


def _values(array: Any) -> NDArray[Any]:
    """In float32 at least, so that the difference and the servers' sum are not rounded again."""
    return np.asarray(array.asnumpy(), np.promote_types(array.dtype, np.float32))


class Sharing:
    def __init__(self, ranks: ProcessSet) -> None:
        self._weights: dict[str, Sequence[Any]] = {}
        self._shared = SharedWeights(ranks, self._assign)

    def _assign(self, name: str, values: NDArray[Any]) -> None:
        with mx.autograd.pause():
            for array in self._weights[name]:
                array[() if isinstance(array, mx.np.ndarray) else slice(None)] = values

    @contextmanager
    def step(self, weights: Mapping[str, Sequence[Any]], are_all: bool) -> Iterator[None]:
        """What the block does to the weights is added to the servers'. Each has a copy or more."""
        self._shared.hold({name: copies[0] for name, copies in weights.items()})
        self._weights |= weights
        before = {name: _values(copies[0]) for name, copies in weights.items()}
        yield
        after = {name: _values(copies[0]) for name, copies in weights.items()}
        for name, values in self._shared.exchange(before, after, are_all).items():
            self._assign(name, values)
