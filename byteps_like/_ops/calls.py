"""Checks the arguments that all plugins share, and turns them into a `Call`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar, cast

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set, group_state
from .._job.state import job
from .codecs import Codec
from .operations import Call, Kind, Op, whole_number

T = TypeVar("T")

Average = "Average"
"""The `op` for the mean over the ranks. The mean of integers is rounded down."""
Sum = "Sum"
"""The `op` for the sum over the ranks."""
Min = "Min"
"""The `op` for the smallest of the ranks' values, element by element."""
Max = "Max"
"""The `op` for the largest of the ranks' values, element by element."""
Product = "Product"
"""The `op` for the product over the ranks."""
Adasum = "Adasum"
"""Horovod's adaptive sum. The name exists so that a call with it gets a clear `UsageError`."""

# The collectives whose result can have another number of rows than their input.
RESHAPING = (Kind.ALLGATHER, Kind.ALLTOALL, Kind.REDUCESCATTER)
_OPS = {Average: Op.AVERAGE, Sum: Op.SUM, Min: Op.MIN, Max: Op.MAX, Product: Op.PRODUCT}
_ALLREDUCE = Kind.ALLREDUCE  # Looked up once, because most calls need it.
_USUAL_CALLS = {op: Call(_ALLREDUCE, global_process_set, _OPS[op]) for op in (Average, Sum)}


class Compressor(Protocol[T]):
    """A compressor in Python, as Horovod has them. The core sums what `compress` returns."""

    def compress(self, tensor: T, /) -> tuple[T, Any]:
        """Return the tensor to send, and a context for `decompress`."""

    def decompress(self, tensor: T, ctx: Any, /) -> T:
        """Return the final result, given the exchanged tensor and the context."""


class Elementwise:
    """The base of compressors in Python that treat each value by itself."""


class _Unchanged(Elementwise):
    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        return tensor, None

    def decompress(self, tensor: Any, ctx: Any, /) -> Any:
        return tensor

    def __repr__(self) -> str:
        return "Compression.none"


UNCHANGED: Compressor[Any] = _Unchanged()
AnyCompressor = Compressor[Any] | Codec


def with_compression(call: Call, compression: AnyCompressor) -> tuple[Call, Compressor[Any]]:
    """Return the call to submit, and the compressor that Python must apply around it.

    A codec runs in the core for an allreduce. For another kind of call, one that also has methods
    in Python, such as `fp16`, runs there. A sum of rows ignores the other codecs, and the core
    refuses them for the remaining kinds.
    """
    check_compressor(compression)
    if not isinstance(compression, Codec):
        return call, compression
    if call.kind != _ALLREDUCE and hasattr(compression, "compress"):
        return call, cast(Compressor[Any], compression)
    return call if call.kind == Kind.ROWS else call._replace(codec=compression), UNCHANGED


def is_lossy(compression: AnyCompressor) -> bool:
    """Return whether this is a codec that does more than round to 16 bits."""
    return isinstance(compression, Codec) and compression._options is not None


def is_elementwise(compression: AnyCompressor) -> bool:
    """Return whether tensors may be joined before they are compressed, with the same result."""
    return isinstance(compression, Elementwise | Codec) and not is_lossy(compression)


def has_momentum(compression: AnyCompressor) -> bool:
    """Return whether this is a codec that applies momentum in the optimizer's place."""
    options = compression._options if isinstance(compression, Codec) else None
    return options is not None and options.momentum != 0


def check_compressor(compression: object) -> None:
    """Raise UsageError unless this is a codec, or has the methods of a `Compressor`."""
    has_methods = hasattr(compression, "compress") and hasattr(compression, "decompress")
    if not has_methods and not isinstance(compression, Codec):
        raise UsageError(
            f"compression must be a compressor, such as Compression.fp16, not {compression!r}."
        )


def check_passes(passes: object) -> None:
    """Raise UsageError unless this is a valid `backward_passes_per_step`."""
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step must be 1 or more, not {passes!r}.")


def op_named(op: str | None, average: bool | None = None) -> Op:
    """Return the core's op for the arguments `op` and `average`. With neither it is the average."""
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
    """Return the call for an `allreduce`."""
    root_rank = priority = 0  # Passing the later fields by keyword would slow every allreduce.
    return Call(_ALLREDUCE, ranks, op_named(op, average), root_rank, priority, prescale, postscale)


def push_pull_call(average: bool, priority: int) -> Call:
    """Return the call for a `push_pull`."""
    call = _USUAL_CALLS[Average if average else Sum]
    if type(priority) is int and priority == 0:
        return call
    return Call(_ALLREDUCE, global_process_set, call.op, call.root_rank, priority)


def scatter_call(op: str, ranks: ProcessSet, prescale: float, postscale: float) -> Call:
    """Return the call for a `reducescatter`."""
    return Call(Kind.REDUCESCATTER, ranks, op_named(op), prescale=prescale, postscale=postscale)


def alltoall_call(splits: Any, ranks: ProcessSet) -> Call:
    """Return the call for an `alltoall`. `splits` is a list, a tensor or None."""
    splits = splits.tolist() if hasattr(splits, "tolist") else splits
    if not isinstance(splits, Iterable | None):
        raise UsageError(f"splits must be a list of whole numbers, not {splits!r}.")
    rows = [whole_number(split, "Each of the splits", 64) for split in splits or ()]
    if splits is not None and not rows:
        raise UsageError("There are no splits in the list. Give one for each rank, or None.")
    return Call(Kind.ALLTOALL, ranks, splits=rows)


def gradient_call(op: str, predivide: float, ranks: ProcessSet) -> Call:
    """Check a distributed optimizer's arguments, and return its call for each gradient."""
    group_state(ranks)  # Checks the set.
    if op_named(op) not in (Op.AVERAGE, Op.SUM):
        raise UsageError(f"An optimizer's op must be Average or Sum, not {op}.")
    if not isinstance(predivide, numbers.Real) or not 0 < float(predivide) < math.inf:
        raise UsageError(f"gradient_predivide_factor must be a positive number, not {predivide!r}.")
    return sum_call(None, op, 1 / predivide, predivide, ranks)


def trains_alone(ranks: ProcessSet, compression: AnyCompressor = UNCHANGED) -> bool:
    """Return whether an optimizer can skip its exchanges, having no other rank to exchange with.

    A single rank does exchange in two cases. With a lossy codec, that lets users try its accuracy
    on one rank. In an elastic job others may come, and a traced graph would keep this answer.
    """
    is_alone = ranks.size() == 1 and not job.is_elastic
    return not ranks.included() or (is_alone and not is_lossy(compression))
