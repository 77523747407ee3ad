"""The calls on tensors, written once. A plugin says how its tensors reach the core."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from ._calls import (
    RESHAPING,
    AnyCompressor,
    Average,
    alltoall_call,
    push_pull_call,
    scatter_call,
    sum_call,
    with_compression,
)
from ._errors import UsageAssertionError, UsageError
from ._names import by_name
from ._operations import (
    Call,
    Exchange,
    Kind,
    Operation,
    declare,
    handle_for,
    start,
    start_named,
)
from ._process_sets import ProcessSet
from ._process_sets import global_process_set as everybody

T = TypeVar("T")

_only = operator.itemgetter(0)


class Several(list[T]):
    """The tensors of a grouped call, whose names get their numbers."""

    def __init__(self, tensors: Iterable[T]) -> None:
        if hasattr(tensors, "shape") or not isinstance(tensors, Iterable):
            raise UsageError(f"tensors must be a list, not {type(tensors).__name__}.")
        super().__init__(tensors)


class Collectives(abc.ABC, Generic[T]):
    """Leave a tensor alone until its operation has ended. A trailing _ means in place."""

    @abc.abstractmethod
    def in_place(self, tensor: T, name: str) -> Exchange: ...

    @abc.abstractmethod
    def out_of_place(self, tensor: T, name: str) -> Exchange: ...

    @abc.abstractmethod
    def reshaped(self, tensor: T, name: str) -> Exchange:
        """For a result with another number of rows."""

    @abc.abstractmethod
    def accept(self, tensor: Any, name: str) -> T:
        """The tensor as a compressor takes it."""

    @abc.abstractmethod
    def lengths(self, rows: list[int]) -> T: ...

    def begin(
        self, call: Call, name: str | None, tensors: Sequence[T], in_place: bool = False
    ) -> tuple[Operation, str]:
        if in_place:
            stage = self.in_place
        else:
            stage = self.reshaped if call.kind in RESHAPING else self.out_of_place
        if name is not None and type(tensors) is not Several:
            declare(name)
            return start(call, {name: stage(tensors[0], name)}), name

        def prepare(name: str) -> dict[str, Exchange]:
            if not isinstance(tensors, Several):
                return {name: stage(tensors[0], name)}
            return {f"{name}.{i}": stage(one, f"{name}.{i}") for i, one in enumerate(tensors)}

        return start_named(call, name, prepare)

    def run(self, call: Call, name: str | None, tensors: Sequence[T]) -> tuple[list[T], Operation]:
        """A plugin overrides this to make the waiting calls differentiable."""
        operation, _ = self.begin(call, name, tensors)
        return operation.wait(), operation

    def _handle(self, call: Call, name: str | None, tensors: Sequence[T], in_place: bool) -> int:
        shape: Callable[[list[Any]], Any] = list if isinstance(tensors, Several) else _only
        return handle_for(self.begin(call, name, tensors, in_place)[0], shape)

    def _overwrite(self, call: Call, name: str | None, tensors: Sequence[T]) -> list[T]:
        return self.begin(call, name, tensors, True)[0].wait()

    def _compressed(
        self, call: Call, name: str | None, tensors: list[T], compression: AnyCompressor | None
    ) -> list[T]:
        if compression is None:
            return self.run(call, name, tensors)[0]
        call, outer = with_compression(call, compression)
        packed = [outer.compress(self.accept(one, name or "tensor")) for one in tensors]
        results, _ = self.run(call, name, type(tensors)(map(_only, packed)))
        pairs = zip(results, packed, strict=True)
        return [outer.decompress(result, context) for result, (_, context) in pairs]

    def push_pull(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
        compression: AnyCompressor | None = None,
    ) -> T:
        """Return the average or the sum over all ranks of their `tensor` of this name."""
        if name is None:
            raise UsageAssertionError("push_pull needs name=..., by which the ranks match tensors.")
        return self._compressed(push_pull_call(average, priority), name, [tensor], compression)[0]

    def push_pull_async(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
    ) -> int:
        """Start to average or sum. `synchronize(handle)` returns a new tensor."""
        return self._handle(push_pull_call(average, priority), name, [tensor], False)

    def push_pull_inplace(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
    ) -> T:
        """Average or sum `tensor` in place, and return it."""
        return self._overwrite(push_pull_call(average, priority), name, [tensor])[0]

    def push_pull_async_inplace(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
    ) -> int:
        """Start to average or sum in place, and return a handle. A higher `priority` goes first."""
        return self._handle(push_pull_call(average, priority), name, [tensor], True)

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: AnyCompressor | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> T:
        """Return the ranks' tensors combined by `op`, by default their average."""
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._compressed(call, name, [tensor], compression)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> T:
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._overwrite(call, name, [tensor])[0]

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> int:
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, [tensor], False)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> int:
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, [tensor], True)

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = everybody
    ) -> T:
        """Return the ranks' tensors, joined along dimension 0. Its length may differ."""
        return self.run(Call(Kind.ALLGATHER, process_set), name, [tensor])[0][0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = everybody
    ) -> int:
        return self._handle(Call(Kind.ALLGATHER, process_set), name, [tensor], False)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: AnyCompressor | None = None,
        op: str = Average,
        process_set: ProcessSet = everybody,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Return this rank's rows of what `allreduce` would. Low ranks get the spare rows."""
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._compressed(call, name, [tensor], compression)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: str = Average,
        process_set: ProcessSet = everybody,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._handle(call, name, [tensor], False)

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        compression: AnyCompressor | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> list[T]:
        """As `allreduce`, for a list of tensors that leave together."""
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._compressed(call, name, Several(tensors), compression)

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> list[T]:
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._overwrite(call, name, Several(tensors))

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> int:
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, Several(tensors), False)

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = everybody,
    ) -> int:
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, Several(tensors), True)

    def grouped_allgather(
        self, tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = everybody
    ) -> list[T]:
        return self.run(Call(Kind.ALLGATHER, process_set), name, Several(tensors))[0]

    def grouped_allgather_async(
        self, tensors: Iterable[T], name: str | None = None, process_set: ProcessSet = everybody
    ) -> int:
        return self._handle(Call(Kind.ALLGATHER, process_set), name, Several(tensors), False)

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: AnyCompressor | None = None,
        op: str = Average,
        process_set: ProcessSet = everybody,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._compressed(call, name, Several(tensors), compression)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: str = Average,
        process_set: ProcessSet = everybody,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._handle(call, name, Several(tensors), False)

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = everybody,
    ) -> T:
        """Return the root's tensor. `root_rank` is its rank in the whole job."""
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self.run(call, name, [tensor])[0][0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = everybody,
    ) -> T:
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self._overwrite(call, name, [tensor])[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = everybody,
    ) -> int:
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self._handle(call, name, [tensor], False)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = everybody,
    ) -> int:
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self._handle(call, name, [tensor], True)

    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = everybody,
    ) -> Any:
        """Send `splits[i]` rows to rank i, or equal shares. Return the rows that come.

        With `splits`, also return how many came from each rank.
        """
        (result,), operation = self.run(alltoall_call(splits, process_set), name, [tensor])
        return result if splits is None else (result, self.lengths(operation.pendings[0].received))

    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = everybody,
    ) -> int:
        """`synchronize(handle)` returns the rows, and how many came from each rank."""
        operation, _ = self.begin(alltoall_call(splits, process_set), name, [tensor])
        (pending,) = operation.pendings
        return handle_for(operation, lambda results: (results[0], self.lengths(pending.received)))

    def broadcast_parameters(
        self,
        params: Mapping[Any, Any] | Iterable[Any],
        root_rank: int,
        prefix: str = "Parameter.",
        process_set: ProcessSet = everybody,
    ) -> None:
        """Overwrite tensors with the root's: a dict, or a list of tensors or of (name, tensor)."""
        named = by_name(params, prefix)
        exchanges = {name: self.in_place(tensor, name) for name, tensor in named.items()}
        start(Call(Kind.BROADCAST, process_set, root_rank=root_rank), exchanges).wait()
