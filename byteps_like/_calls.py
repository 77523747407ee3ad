"""Checks the arguments that all plugins share, and makes calls out of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar, cast

from . import _basics
from ._codecs import Codec
from ._errors import UsageError
from ._operations import Call, Kind, Op, whole_number
from ._process_sets import ProcessSet, circle_of, global_process_set

T = TypeVar("T")

Average, Sum, Min, Max, Product, Adasum = "Average", "Sum", "Min", "Max", "Product", "Adasum"
RESHAPING = (Kind.ALLGATHER, Kind.ALLTOALL, Kind.REDUCESCATTER)
_OPS = {Average: Op.AVERAGE, Sum: Op.SUM, Min: Op.MIN, Max: Op.MAX, Product: Op.PRODUCT}
_ALLREDUCE = Kind.ALLREDUCE


class Compressor(Protocol[T]):
    def compress(self, tensor: T, /) -> tuple[T, Any]:
        """Return the tensor to send, and whatever `decompress` needs."""

    def decompress(self, tensor: T, ctx: Any, /) -> T: ...


class _Unchanged:
    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        return tensor, None

    def decompress(self, tensor: Any, ctx: Any, /) -> Any:
        return tensor


UNCHANGED: Compressor[Any] = _Unchanged()
AnyCompressor = Compressor[Any] | Codec


def with_compression(call: Call, compression: AnyCompressor) -> tuple[Call, Compressor[Any]]:
    """Divides the work between the core and a compressor in Python. Rows are at most cast."""
    check_compressor(compression)
    if not isinstance(compression, Codec):
        return call, compression
    if call.kind != _ALLREDUCE and hasattr(compression, "compress"):
        return call, cast(Compressor[Any], compression)
    return call if call.kind == Kind.ROWS else call._replace(codec=compression), UNCHANGED


def is_lossy(compression: AnyCompressor) -> bool:
    """Whether it does more than round to 16 bits."""
    return isinstance(compression, Codec) and compression._options is not None


def check_compressor(compression: object) -> None:
    is_own = hasattr(compression, "compress") and hasattr(compression, "decompress")
    if not is_own and not isinstance(compression, Codec):
        raise UsageError(
            f"compression must be a compressor, such as Compression.fp16, not {compression!r}."
        )


def check_passes(passes: object) -> None:
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step must be 1 or more, not {passes!r}.")


def op_named(op: str | None, average: bool | None = None) -> Op:
    if op is None:
        return Op.SUM if average is not None and not average else Op.AVERAGE
    if average is not None:
        raise UsageError("Give op or average, not both.")
    if op == Adasum:
        raise UsageError("Adasum is not supported. Use Average, and scale the learning rate.")
    if not isinstance(op, str) or op not in _OPS:
        raise UsageError(f"op must be one of {', '.join(_OPS)}, not {op!r}.")
    return _OPS[op]


def sum_call(
    average: bool | None, op: str | None, prescale: float, postscale: float, ranks: ProcessSet
) -> Call:
    return Call(_ALLREDUCE, ranks, op_named(op, average), 0, 0, prescale, postscale)


def push_pull_call(average: bool, priority: int) -> Call:
    return Call(_ALLREDUCE, global_process_set, _OPS[Average if average else Sum], 0, priority)


def scatter_call(op: str, ranks: ProcessSet, prescale: float, postscale: float) -> Call:
    return Call(Kind.REDUCESCATTER, ranks, op_named(op), 0, 0, prescale, postscale)


def alltoall_call(splits: Any, ranks: ProcessSet) -> Call:
    splits = splits.tolist() if hasattr(splits, "tolist") else splits
    if not isinstance(splits, Iterable | None):
        raise UsageError(f"splits must be a list of whole numbers, not {splits!r}.")
    rows = [whole_number(split, "Each of the splits", 64) for split in splits or ()]
    if splits is not None and not rows:
        raise UsageError("There are no splits in the list. Give one for each rank, or None.")
    return Call(Kind.ALLTOALL, ranks, splits=rows)


def gradient_call(op: str, predivide: float, ranks: ProcessSet) -> Call:
    """What a distributed optimizer does with each gradient."""
    circle_of(ranks)
    if op_named(op) not in (Op.AVERAGE, Op.SUM):
        raise UsageError(f"An optimizer's op must be Average or Sum, not {op}.")
    if not isinstance(predivide, numbers.Real) or not 0 < float(predivide) < math.inf:
        raise UsageError(f"gradient_predivide_factor must be a positive number, not {predivide!r}.")
    return sum_call(None, op, 1 / predivide, predivide, ranks)


def trains_alone(ranks: ProcessSet, compression: AnyCompressor = UNCHANGED) -> bool:
    """One rank compresses too, so that what that costs in accuracy can be tried on one.

    An elastic job's only rank exchanges all the same, since a graph would keep the answer.
    """
    is_alone = ranks.size() == 1 and not _basics.is_elastic()
    return not ranks.included() or (is_alone and not is_lossy(compression))
