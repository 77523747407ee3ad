"""What a plugin must say about its tensors, so that the shared code can submit them."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from .._errors import UsageError
from .calls import RESHAPING
from .operations import Call, Exchange, Kind, Operation, declare, start, start_named

T = TypeVar("T")

_ALLREDUCE = Kind.ALLREDUCE


class TensorGroup(list[T]):
    """The tensors of a grouped call. Each is sent under the call's name and its own index."""

    def __init__(self, tensors: Iterable[T]) -> None:
        if hasattr(tensors, "shape") or not isinstance(tensors, Iterable):
            raise UsageError(f"tensors must be a list, not {type(tensors).__name__}.")
        super().__init__(tensors)


class Adapter(abc.ABC, Generic[T]):
    """Lends one framework's tensors, which are of type T, to the core, and submits their calls."""

    @abc.abstractmethod
    def in_place(self, tensor: T, name: str) -> Exchange:
        """Wrap a tensor that its result overwrites. `name` is for error messages."""

    @abc.abstractmethod
    def out_of_place(self, tensor: T, name: str) -> Exchange:
        """Wrap a tensor whose result is a new tensor of the same shape."""

    @abc.abstractmethod
    def reshaped(self, tensor: T, name: str) -> Exchange:
        """Wrap a tensor whose result is a new tensor with another number of rows."""

    @abc.abstractmethod
    def accept(self, tensor: Any, name: str) -> T:
        """Check or convert a script's argument, so that a compressor in Python can take it."""

    @abc.abstractmethod
    def concatenate(self, vectors: Sequence[T]) -> T:
        """Return one vector with the values of all."""

    @abc.abstractmethod
    def lengths(self, rows: list[int]) -> T:
        """Return a vector of the counts of rows that `alltoall` has received."""

    def begin(
        self,
        call: Call,
        name: str | None,
        tensors: Sequence[T],
        in_place: bool = False,
        blocks: bool = False,
    ) -> tuple[Operation, str]:
        """Submit a call of one tensor or of a group. Return its operation and its name.

        `blocks` promises that the caller waits for the operation at once.
        """
        if in_place:
            wrap = self.in_place
        elif call.kind is _ALLREDUCE:  # A short cut, because comparing the core's enums is slow.
            wrap = self.out_of_place
        else:
            wrap = self.reshaped if call.kind in RESHAPING else self.out_of_place
        if name is not None and type(tensors) is not TensorGroup:
            declare(name)
            return start(call, {name: wrap(tensors[0], name)}, blocks), name

        def prepare(name: str) -> dict[str, Exchange]:
            if not isinstance(tensors, TensorGroup):
                return {name: wrap(tensors[0], name)}
            return {f"{name}.{i}": wrap(one, f"{name}.{i}") for i, one in enumerate(tensors)}

        return start_named(call, name, prepare, blocks)

    def run(self, call: Call, name: str | None, tensors: Sequence[T]) -> tuple[list[T], Operation]:
        """Submit a call and wait for its new tensors. A plugin overrides this for autograd."""
        operation, _ = self.begin(call, name, tensors, blocks=True)
        return operation.wait_or_cancel(), operation
