"""The public calls on tensors, written once for the NumPy and PyTorch plugins.

A plugin subclasses `Collectives` with the methods that `Adapter` asks for, and exports the bound
methods of one instance as its functions. So these docstrings are what users see in `help()`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .._errors import UsageAssertionError
from .._job.process_sets import ProcessSet, global_process_set
from .adapter import Adapter, TensorGroup
from .calls import (
    AnyCompressor,
    Average,
    alltoall_call,
    push_pull_call,
    scatter_call,
    sum_call,
    with_compression,
)
from .handles import handle_for
from .names import by_name
from .operations import Call, Kind, start

T = TypeVar("T")

_only = operator.itemgetter(0)


class Collectives(Adapter[T]):
    """The collective operations on one framework's tensors, which are of type T."""

    def _handle(self, call: Call, name: str | None, tensors: Sequence[T], in_place: bool) -> int:
        combine: Callable[[list[Any]], Any] = list if isinstance(tensors, TensorGroup) else _only
        return handle_for(self.begin(call, name, tensors, in_place)[0], combine)

    def _overwrite(self, call: Call, name: str | None, tensors: Sequence[T]) -> list[T]:
        return self.begin(call, name, tensors, in_place=True, blocks=True)[0].wait_or_cancel()

    def _compressed(
        self, call: Call, name: str | None, tensors: list[T], compression: AnyCompressor | None
    ) -> list[T]:
        if compression is None:
            return self.run(call, name, tensors)[0]
        call, compressor = with_compression(call, compression)
        packed = [compressor.compress(self.accept(one, name or "tensor")) for one in tensors]
        results, _ = self.run(call, name, type(tensors)(map(_only, packed)))
        pairs = zip(results, packed, strict=True)
        return [compressor.decompress(result, context) for result, (_, context) in pairs]

    def push_pull(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
        compression: AnyCompressor | None = None,
    ) -> T:
        """Return the average or the sum of a tensor over all ranks.

        This is BytePS's name for an `allreduce`. Every rank gives a tensor of the same shape and
        type. In PyTorch this call is differentiable, if every rank runs the backward pass.

        Example:
            ```python
            mean_loss = bps.push_pull(loss, name="loss")
            ```

        Args:
            tensor: This rank's tensor.
            average: True for the average, and False for the sum.
            name: The name by which the ranks match this call. It is required.
            version: Accepted for BytePS's scripts. It has no effect.
            priority: A tensor with a higher priority is sent first. If ranks differ, the highest
                counts.
            compression: A compressor from `Compression`. By default nothing is compressed.

        Returns:
            A new tensor, with the same bits on every rank.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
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
        """Start to average or sum a tensor over all ranks, into a new tensor.

        Do not change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            average: True for the average, and False for the sum.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            version: Accepted for BytePS's scripts. It has no effect.
            priority: A tensor with a higher priority is sent first. If ranks differ, the highest
                counts.

        Returns:
            A handle for `poll` and `synchronize`, which returns the new tensor.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        return self._handle(push_pull_call(average, priority), name, [tensor], False)

    def push_pull_inplace(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
    ) -> T:
        """Overwrite a tensor with its average or its sum over all ranks.

        Every rank gives a tensor of the same shape and type.

        Args:
            tensor: This rank's tensor.
            average: True for the average, and False for the sum.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            version: Accepted for BytePS's scripts. It has no effect.
            priority: A tensor with a higher priority is sent first. If ranks differ, the highest
                counts.

        Returns:
            `tensor` itself.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        return self._overwrite(push_pull_call(average, priority), name, [tensor])[0]

    def push_pull_async_inplace(
        self,
        tensor: T,
        average: bool = True,
        name: str | None = None,
        version: int = 0,
        priority: int = 0,
    ) -> int:
        """Start to overwrite a tensor with its average or its sum over all ranks.

        `byteps_push_pull` is the same call. Do not read or change `tensor` until the operation has
        ended.

        Example:
            ```python
            handle = bps.byteps_push_pull(gradient, name="layer1.weight")
            bps.synchronize(handle)
            ```

        Args:
            tensor: This rank's tensor.
            average: True for the average, and False for the sum.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            version: Accepted for BytePS's scripts. It has no effect.
            priority: A tensor with a higher priority is sent first. If ranks differ, the highest
                counts.

        Returns:
            A handle for `poll` and `synchronize`, which returns `tensor` itself.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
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
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Combine a tensor over all ranks, element by element. By default, return the average.

        Every rank gives a tensor of the same shape and type. In PyTorch this call is
        differentiable, if every rank runs the backward pass.

        Example:
            ```python
            mean_loss = bps.allreduce(loss, name="loss")
            total = bps.allreduce(count, name="count", op=bps.Sum)
            ```

        Args:
            tensor: This rank's tensor.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            compression: A compressor from `Compression`. By default nothing is compressed.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A new tensor, with the same bits on every rank.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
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
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Overwrite a tensor with the result of `allreduce`, by default the ranks' average.

        Every rank gives a tensor of the same shape and type.

        Args:
            tensor: This rank's tensor.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            `tensor` itself.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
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
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start an `allreduce`, whose result is a new tensor.

        Do not change `tensor` until the operation has ended.

        Example:
            ```python
            handle = bps.allreduce_async(loss, name="loss")
            mean_loss = bps.synchronize(handle)
            ```

        Args:
            tensor: This rank's tensor.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns the new tensor.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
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
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start an `allreduce` whose result overwrites the tensor.

        Do not read or change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns `tensor` itself.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, [tensor], True)

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenate all ranks' tensors along dimension 0, in the order of the ranks.

        The ranks' tensors may differ in their number of rows, but not in their other dimensions or
        their type. A scalar counts as one row. In PyTorch this call is differentiable, if every
        rank runs the backward pass.

        Example:
            ```python
            all_predictions = bps.allgather(own_predictions, name="predictions")
            ```

        Args:
            tensor: This rank's tensor.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A new tensor, which is the same on every rank.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        return self.run(Call(Kind.ALLGATHER, process_set), name, [tensor])[0][0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start an `allgather`, which concatenates all ranks' tensors along dimension 0.

        Do not change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns the new tensor.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        return self._handle(Call(Kind.ALLGATHER, process_set), name, [tensor], False)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: AnyCompressor | None = None,
        op: str = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Combine a tensor over all ranks as `allreduce` does, and return this rank's rows.

        The rows are divided equally, in the order of the ranks. If some remain, the lowest ranks
        get one more each. Every rank gives a tensor of the same shape and type. In PyTorch this
        call is differentiable, if every rank runs the backward pass.

        Args:
            tensor: This rank's tensor.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            compression: `Compression.fp16`, or an object with `compress` and `decompress`. By
                default nothing is compressed.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. By default they are all of the job's.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.

        Returns:
            A new tensor with this rank's rows of the result.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._compressed(call, name, [tensor], compression)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: str = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start a `reducescatter`, which gives each rank its rows of the combined tensor.

        Do not change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. By default they are all of the job's.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.

        Returns:
            A handle for `poll` and `synchronize`, which returns a new tensor with this rank's rows.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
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
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """Do an `allreduce` of each tensor in a list.

        The tensors are submitted together. If one of them is refused, none is sent. In PyTorch this
        call is differentiable, if every rank runs the backward pass.

        Example:
            ```python
            mean_loss, mean_accuracy = bps.grouped_allreduce([loss, accuracy], name="metrics")
            ```

        Args:
            tensors: A list of this rank's tensors.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            compression: A compressor from `Compression`. By default nothing is compressed.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A list of new tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._compressed(call, name, TensorGroup(tensors), compression)

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """Overwrite each tensor in a list with the result of its `allreduce`.

        The tensors are submitted together. If one of them is refused, none is sent. They must not
        share memory.

        Args:
            tensors: A list of this rank's tensors.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A list of the same tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._overwrite(call, name, TensorGroup(tensors))

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start an `allreduce` of each tensor in a list, into new tensors.

        The tensors are submitted together. If one of them is refused, none is sent. Do not change
        the tensors until the operation has ended.

        Args:
            tensors: A list of this rank's tensors.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns a list of new tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, TensorGroup(tensors), False)

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: str | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start to overwrite each tensor in a list with the result of its `allreduce`.

        The tensors are submitted together. If one of them is refused, none is sent. They must not
        share memory. Do not read or change the tensors until the operation has ended.

        Args:
            tensors: A list of this rank's tensors.
            average: True for `op=Average` and False for `op=Sum`. Give this or `op`, not both.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns a list of the same tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        call = sum_call(average, op, prescale_factor, postscale_factor, process_set)
        return self._handle(call, name, TensorGroup(tensors), True)

    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """Do an `allgather` of each tensor in a list.

        The tensors are submitted together. If one of them is refused, none is sent. In PyTorch this
        call is differentiable, if every rank runs the backward pass.

        Args:
            tensors: A list of this rank's tensors.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A list of new tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        return self.run(Call(Kind.ALLGATHER, process_set), name, TensorGroup(tensors))[0]

    def grouped_allgather_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start an `allgather` of each tensor in a list.

        The tensors are submitted together. If one of them is refused, none is sent. Do not change
        the tensors until the operation has ended.

        Args:
            tensors: A list of this rank's tensors.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns a list of new tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        return self._handle(Call(Kind.ALLGATHER, process_set), name, TensorGroup(tensors), False)

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: AnyCompressor | None = None,
        op: str = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """Do a `reducescatter` of each tensor in a list.

        The tensors are submitted together. If one of them is refused, none is sent. In PyTorch this
        call is differentiable, if every rank runs the backward pass.

        Args:
            tensors: A list of this rank's tensors.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            compression: `Compression.fp16`, or an object with `compress` and `decompress`. By
                default nothing is compressed.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. By default they are all of the job's.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.

        Returns:
            A list of new tensors, each with this rank's rows.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._compressed(call, name, TensorGroup(tensors), compression)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: str = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start a `reducescatter` of each tensor in a list.

        The tensors are submitted together. If one of them is refused, none is sent. Do not change
        the tensors until the operation has ended.

        Args:
            tensors: A list of this rank's tensors.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            op: `Average`, which is the default, `Sum`, `Min`, `Max` or `Product`.
            process_set: The ranks that take part. By default they are all of the job's.
            prescale_factor: A factor for each rank's values before they are combined.
            postscale_factor: A factor for the result.

        Returns:
            A handle for `poll` and `synchronize`, which returns a list of new tensors.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        call = scatter_call(op, process_set, prescale_factor, postscale_factor)
        return self._handle(call, name, TensorGroup(tensors), False)

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return a copy of the root rank's tensor on every rank.

        Every rank gives a tensor of the same shape and type. Only the root's values matter. In
        PyTorch this call is differentiable, if every rank runs the backward pass.

        Example:
            ```python
            weights = bps.broadcast(weights, root_rank=0, name="weights")
            ```

        Args:
            tensor: This rank's tensor.
            root_rank: The rank whose values are sent, as a rank of the whole job.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A new tensor with the root's values.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self.run(call, name, [tensor])[0][0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Overwrite a tensor with the root rank's values.

        Every rank gives a tensor of the same shape and type.

        Args:
            tensor: This rank's tensor.
            root_rank: The rank whose values are sent, as a rank of the whole job.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            `tensor` itself.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self._overwrite(call, name, [tensor])[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start a `broadcast` of the root rank's values, into a new tensor.

        Do not change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            root_rank: The rank whose values are sent, as a rank of the whole job.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns the new tensor.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self._handle(call, name, [tensor], False)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start to overwrite a tensor with the root rank's values.

        Do not read or change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            root_rank: The rank whose values are sent, as a rank of the whole job.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns `tensor` itself.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
        return self._handle(call, name, [tensor], True)

    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Send each rank its share of a tensor's rows, and return the rows that come from them.

        Rank 0 gets the first `splits[0]` rows, rank 1 the next `splits[1]`, and so on. The ranks'
        tensors may differ in their number of rows, but not in their other dimensions or their type.
        In PyTorch this call is differentiable, if every rank runs the backward pass.

        Example:
            ```python
            # With two ranks: one row goes to rank 0, and three go to rank 1.
            rows, counts = bps.alltoall(four_rows, splits=[1, 3])
            ```

        Args:
            tensor: This rank's tensor.
            splits: How many rows go to each rank, as a list or a vector. By default all get equally
                many.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A new tensor with the received rows, in the order of their senders. If `splits` is
            given, a pair of that tensor and a vector of how many rows came from each rank.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        (result,), operation = self.run(alltoall_call(splits, process_set), name, [tensor])
        return result if splits is None else (result, self.lengths(operation.pendings[0].received))

    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start an `alltoall`, which sends each rank its share of a tensor's rows.

        Do not change `tensor` until the operation has ended.

        Args:
            tensor: This rank's tensor.
            splits: How many rows go to each rank, as a list or a vector. By default all get equally
                many.
            name: The name by which the ranks match this call. Calls without one are matched by
                their order.
            process_set: The ranks that take part. By default they are all of the job's.

        Returns:
            A handle for `poll` and `synchronize`, which returns a pair, with or without `splits`:
            the received rows, and a vector of how many came from each rank.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory. `synchronize` raises any later error.
        """
        operation, _ = self.begin(alltoall_call(splits, process_set), name, [tensor])
        (pending,) = operation.pendings
        return handle_for(operation, lambda results: (results[0], self.lengths(pending.received)))

    def broadcast_parameters(
        self,
        params: Mapping[Any, Any] | Iterable[Any],
        root_rank: int,
        prefix: str = "Parameter.",
        process_set: ProcessSet = global_process_set,
    ) -> None:
        """Overwrite a model's parameters with those of the root rank.

        Call it before training, so that all ranks start from the same weights. Every rank gives the
        same names, shapes and types.

        Example:
            ```python
            bps.broadcast_parameters({"weight": weight, "bias": bias}, root_rank=0)
            ```

        Args:
            params: A dict of tensors, a list of (name, tensor) pairs, or a list of tensors.
            root_rank: The rank whose values are sent, as a rank of the whole job.
            prefix: Goes before each name, to keep it apart from the names of other calls.
            process_set: The ranks that take part. By default they are all of the job's.

        Raises:
            UsageError: An argument is invalid, or an operation in flight has the same name or would
                conflict with this one over memory.
            MismatchError: The ranks disagree on a shape, a type or the operation.
            Error: The job has failed. The subclass and the message name the cause.
        """
        named = by_name(params, prefix)
        exchanges = {name: self.in_place(tensor, name) for name, tensor in named.items()}
        start(Call(Kind.BROADCAST, process_set, root_rank=root_rank), exchanges).wait_or_cancel()
