"""The gradients of the collectives, for tensors of any framework.

A gradient is that of the sum of all ranks' losses. Averaged over the ranks, as a distributed
optimizer does, it becomes the gradient that one process would get from the whole batch.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ._collectives import Several
from ._operations import Call, Kind, Op

T = TypeVar("T")


def _equal(left: Any, right: Any) -> Any:
    """In TensorFlow 1, == asks whether two tensors are the same object."""
    return (left >= right) & (left <= right)


class Adjoint(abc.ABC, Generic[T]):
    """Carries the gradients of one call's results back to its inputs."""

    def __init__(self, call: Call, name: str | None, received: Sequence[Any]) -> None:
        """`received` has, for each tensor of the call, the rows that came from each rank."""
        self.name = name and f"{name}.grad"
        self.is_linear = call.op in (Op.SUM, Op.AVERAGE)
        self._call = call._replace(codec=None)  # Gradients pass straight through a compressor.
        self._received = received

    @abc.abstractmethod
    def exchange(self, call: Call, parts: Sequence[T]) -> list[T]:
        """Under `name`, and differentiable in turn."""

    @abc.abstractmethod
    def cast(self, tensor: T, like: T | None) -> T:
        """To the other tensor's type, or to int32."""

    @abc.abstractmethod
    def fill(self, tensor: T, where: T, value: int) -> T: ...

    @abc.abstractmethod
    def sum_rows(self, tensor: T) -> T: ...

    def carry(self, gradients: Sequence[T], inputs: Sequence[T]) -> list[T]:
        """The inputs are only needed if the call is not linear. A scalar may come back as a row."""
        call = self._call
        if call.kind == Kind.ALLREDUCE:
            linear = call if self.is_linear else call._replace(op=Op.SUM)
            carried = self.exchange(linear, Several(gradients))
        else:
            carried = [self._of_one(*pair) for pair in zip(gradients, self._received, strict=True)]
        if self.is_linear:
            return carried
        return [one * self._slope(own) for one, own in zip(carried, inputs, strict=True)]

    def _run(self, kind: Kind, tensor: Any, **details: Any) -> Any:
        call = Call(kind, self._call.process_set, priority=self._call.priority, **details)
        return self.exchange(call, [tensor])[0]

    def _of_one(self, gradient: Any, received: Any) -> Any:
        call, ranks = self._call, self._call.process_set
        if call.kind == Kind.ALLTOALL:
            return self._run(Kind.ALLTOALL, gradient, splits=received)
        if call.kind == Kind.ALLGATHER:
            return self._run(Kind.REDUCESCATTER, gradient, splits=received)
        if call.kind == Kind.REDUCESCATTER:
            share = 1 / ranks.size() if call.op == Op.AVERAGE else 1
            return self._run(Kind.ALLGATHER, gradient * (call.prescale * call.postscale * share))
        to_root = [int(member == call.root_rank) for member in ranks.ranks]
        return self.sum_rows(self._run(Kind.REDUCESCATTER, gradient[None], splits=to_root))

    def _slope(self, tensor: Any) -> Any:
        """How the minimum, maximum or product changes with this rank's element."""
        own = tensor * self._call.prescale
        if self._call.op != Op.PRODUCT:
            holds = _equal(own, self._run(Kind.ALLREDUCE, own, op=self._call.op))
            holders: Any = self.cast(self._run(Kind.ALLREDUCE, self.cast(holds, None)), own)
            return self.fill(1 / holders, ~holds, 0)
        is_zero = _equal(own, 0)
        safe, zeros = self.fill(own, is_zero, 1), self.cast(is_zero, None)
        zeros_elsewhere = self._run(Kind.ALLREDUCE, zeros) > zeros
        return self.fill(self._run(Kind.ALLREDUCE, safe, op=Op.PRODUCT) / safe, zeros_elsewhere, 0)
