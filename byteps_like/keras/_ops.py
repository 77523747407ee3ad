"""The collectives with the arguments that Keras scripts give them. A value may be a number."""

from __future__ import annotations

from typing import Any

from .._calls import Average
from ..tensorflow import ops
from ..tensorflow.compression import Compression, Compressor


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    return ops.allreduce(value, average, name=name)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: str | None = None,
    compression: Compressor = Compression.none,
) -> Any:
    factors = prescale_factor, postscale_factor
    return ops.allreduce(value, average, "", "", compression, op, *factors, name)


def allgather(value: Any, name: str | None = None) -> Any:
    return ops.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return ops.broadcast(value, root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: str = Average) -> Any:
    return ops.reducescatter(value, op=op, name=name)
