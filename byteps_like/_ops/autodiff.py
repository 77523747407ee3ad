"""The gradients of the collectives, for tensors of any framework.

Each rank gets the gradient of the sum of all ranks' losses. A distributed optimizer then averages
over the ranks, which gives the gradient that one process would get from the whole batch.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from .adapter import TensorGroup
from .operations import Call, Kind, Op

T = TypeVar("T")


def _equal(left: Any, right: Any) -> Any:
    """Compare element by element. In TensorFlow 1, == would compare the tensors' identities."""
    return (left >= right) & (left <= right)


class Adjoint(abc.ABC, Generic[T]):
    """The backward pass of one call. A plugin subclasses this with its tensor arithmetic.

    Args:
        call: The call of the forward pass.
        name: That call's name, from which the backward pass derives its own.
        received: For each tensor of the call, the number of rows that came from each rank.

    Attributes:
        is_linear: False for a minimum, a maximum or a product, whose gradient needs the inputs.
    """

    def __init__(self, call: Call, name: str, received: Sequence[Any]) -> None:
        self.name = f"{name}.grad"
        self.is_linear = call.op in (Op.SUM, Op.AVERAGE)
        self._call = call._replace(codec=None)  # Gradients pass straight through a compressor.
        self._received = received

    @abc.abstractmethod
    def exchange(self, call: Call, parts: Sequence[T]) -> list[T]:
        """Run a collective under `self.name`, in a way that can be differentiated again."""

    @abc.abstractmethod
    def cast(self, tensor: T, like: T | None) -> T:
        """Convert `tensor` to the type of `like`, or to int32 if that is None."""

    @abc.abstractmethod
    def fill(self, tensor: T, where: T, value: int) -> T:
        """Return a copy of `tensor` that has `value` wherever `where` is true."""

    @abc.abstractmethod
    def sum_rows(self, tensor: T) -> T:
        """Sum over dimension 0."""

    def carry(self, gradients: Sequence[T], inputs: Sequence[T]) -> list[T]:
        """Return the gradients of the call's inputs, given those of its results.

        `inputs` is used only if the call is not linear. The gradient of a scalar may come back with
        the shape (1,).
        """
        call = self._call
        if call.kind == Kind.ALLREDUCE:
            linear = call if self.is_linear else call._replace(op=Op.SUM)
            carried = self.exchange(linear, TensorGroup(gradients))
        else:
            carried = [
                self._carry_one(*pair) for pair in zip(gradients, self._received, strict=True)
            ]
        if self.is_linear:
            return carried
        return [one * self._slope(own) for one, own in zip(carried, inputs, strict=True)]

    def _run(self, kind: Kind, tensor: Any, **details: Any) -> Any:
        forward = self._call
        call = Call(
            kind,
            forward.process_set,
            priority=forward.priority,
            has_numbered_name=forward.has_numbered_name,
            **details,
        )
        return self.exchange(call, [tensor])[0]

    def _carry_one(self, gradient: Any, received: Any) -> Any:
        """Send one gradient back the way that its rows came. Not for an allreduce."""
        call, ranks = self._call, self._call.process_set
        if call.kind == Kind.ALLTOALL:
            return self._run(Kind.ALLTOALL, gradient, splits=received)
        if call.kind == Kind.ALLGATHER:
            return self._run(Kind.REDUCESCATTER, gradient, splits=received)
        if call.kind == Kind.REDUCESCATTER:
            share = 1 / ranks.size() if call.op == Op.AVERAGE else 1
            return self._run(Kind.ALLGATHER, gradient * (call.prescale * call.postscale * share))
        # A broadcast: the root gets the sum of all ranks' gradients, and the others get zeros.
        to_root = [int(member == call.root_rank) for member in ranks.ranks]
        return self.sum_rows(self._run(Kind.REDUCESCATTER, gradient[None], splits=to_root))

    def _slope(self, tensor: Any) -> Any:
        """Return the derivative of a minimum, a maximum or a product by this rank's element.

        If n ranks hold the minimum or the maximum, each of them gets 1/n and the others 0. For a
        product it is the product of the other ranks' elements, found without dividing by zero.
        """
        own = tensor * self._call.prescale
        if self._call.op != Op.PRODUCT:
            holds = _equal(own, self._run(Kind.ALLREDUCE, own, op=self._call.op))
            holders: Any = self.cast(self._run(Kind.ALLREDUCE, self.cast(holds, None)), own)
            return self.fill(1 / holders, ~holds, 0)
        is_zero = _equal(own, 0)
        safe, zeros = self.fill(own, is_zero, 1), self.cast(is_zero, None)
        zeros_elsewhere = self._run(Kind.ALLREDUCE, zeros) > zeros
        return self.fill(self._run(Kind.ALLREDUCE, safe, op=Op.PRODUCT) / safe, zeros_elsewhere, 0)
