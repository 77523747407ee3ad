"""The three ways in which a KVStore keeps the value of a key."""

from __future__ import annotations

import abc
import math
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._errors import UsageError
from .._job import basics
from .._job.state import job
from .._native import core
from .._ops.arrays import arrays
from .._ops.calls import UNCHANGED
from .._ops.objects import allgather_object
from .._ops.operations import Call, Kind
from .._tables import rules, stepping
from .._tables.arrays import SharedArrays, SharedRows
from .._tables.holders import holders
from .._tables.layers import LayerTable
from .._tables.rules import Rule, RuleKind, Update
from . import _internals, ops


def _on_cpu(array: Any) -> Any:
    """A copy on the CPU, as a classic NDArray."""
    return array.as_nd_ndarray().copyto(mx.cpu())


def _summed(pushed: list[Any]) -> Any:
    copies = [_on_cpu(array) for array in pushed]
    return copies[0] if len(copies) == 1 else mx.nd.add_n(*copies)


def _rows_in(array: Any) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The ids of the rows that an array has, and those rows as a matrix."""
    is_sparse = array.stype == "row_sparse"
    ids = array.indices.asnumpy() if is_sparse else np.arange(array.shape[0])
    values = (
        (array.data if is_sparse else array).asnumpy() if len(ids) else np.zeros(0, array.dtype)
    )
    return ids, values.reshape(len(ids), math.prod(array.shape[1:]))


class Value(abc.ABC):
    """One key's value. It starts as the `first` of rank 0, and every rank must make it."""

    def __init__(self, name: str, key: Any, first: Any) -> None:
        self._name, self._key, self._shape, self._dtype = name, key, first.shape, first.dtype

    @abc.abstractmethod
    def push(self, pushed: list[Any], updater: Any, priority: int) -> None: ...

    @abc.abstractmethod
    def whole(self) -> Any:
        """The value, as a dense array on the CPU."""

    @abc.abstractmethod
    def _rows(self, ids: NDArray[np.int64]) -> NDArray[Any]: ...

    def forget_last_result(self) -> None:  # noqa: B027
        """Have the next pull see what other ranks have pushed meanwhile."""

    def some_rows(self, row_ids: Any) -> Any:
        """A row_sparse array with only these rows."""
        ids = np.unique(row_ids.asnumpy().astype(np.int64))
        if len(ids) and (ids[0] < 0 or ids[-1] >= self._shape[0]):
            raise UsageError(f"The key {self._key!r} has only the rows 0 to {self._shape[0] - 1}.")
        return self._sparse(ids, self._rows(ids) if len(ids) else np.zeros(0))

    def _sparse(self, ids: NDArray[np.int64], rows: NDArray[Any]) -> Any:
        if not len(ids):
            return mx.nd.sparse.zeros("row_sparse", self._shape, mx.cpu(), self._dtype)
        parts = rows.reshape(len(ids), *self._shape[1:]), ids
        return mx.nd.sparse.row_sparse_array(parts, self._shape, mx.cpu(), self._dtype)


class SyncValue(Value):
    """A dense value. Every rank keeps it, and updates it alike with the sum of all pushes."""

    def __init__(self, name: str, key: Any, first: Any) -> None:
        super().__init__(name, key, first)
        self._stored = _on_cpu(first).tostype("default")
        ops.broadcast_(self._stored, 0, name)

    def push(self, pushed: list[Any], updater: Any, priority: int) -> None:
        total = _summed(pushed)
        if total.stype == "row_sparse":
            call = Call(Kind.ALLREDUCE, table_rows=self._shape[0])
            total = self._sparse(
                *arrays.merge_rows(call, f"{self._name} rows", *_rows_in(total), UNCHANGED)
            )
        else:
            ops.allreduce_(total, False, self._name, priority)
        if updater is None:
            total.copyto(self._stored)
        else:
            updater(self._key, total, self._stored)

    def whole(self) -> Any:
        return self._stored

    def _rows(self, ids: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(self._stored.take(mx.nd.array(ids, dtype=np.int64)).asnumpy())


class AsyncValue(SyncValue):
    """A value on the servers. A push updates this rank's copy, and adds the change to theirs."""

    def __init__(self, name: str, key: Any, first: Any) -> None:
        super().__init__(name, key, first)
        known, self._node = holders(), job.node
        processes = known.processes(min(allgather_object(known.news_count, f"{name} init")))
        self._is_fresh = False  # Whether the copy is the answer to a push that no pull has read.
        self._by_row: SharedRows | None = None
        self._arrays = SharedArrays(name, 0, processes)
        if first.stype == "row_sparse":
            width = math.prod(self._shape[1:])
            self._by_row = SharedRows(name, 0, processes, width, np.dtype(self._dtype))
        if basics.rank() == 0:
            self._exchange("seed", None, self._stored.asnumpy())
        allgather_object(True, f"{name} init")

    def _exchange(self, how: str, ids: NDArray[np.int64] | None, values: NDArray[Any]) -> None:
        """Seed, add to or read these rows, or all. `values` gets what the servers then have."""
        if job.node is not self._node:
            raise UsageError("A dist_async store ends with suspend(). Make a new one.")
        if self._by_row is None:
            getattr(self._arrays, how)({"value": values})
            return
        batch = core.IdBatch(np.arange(self._shape[0]) if ids is None else ids)
        matrix = values.reshape(len(batch), -1)
        rows = np.empty_like(matrix)
        rows[batch.positions] = matrix
        getattr(self._by_row, how)(batch, rows)
        matrix[...] = rows[batch.positions]

    def push(self, pushed: list[Any], updater: Any, priority: int) -> None:
        if updater is None:
            raise UsageError("A dist_async store needs set_optimizer() before a push.")
        total = _summed(pushed)
        ids = _rows_in(total)[0] if self._by_row is not None else None
        if ids is not None and not len(ids):
            return
        where = slice(None) if ids is None else mx.nd.array(ids, dtype=np.int64)
        if ids is not None:
            self._stored[where] = self._rows(ids)
        before = self._stored[where].asnumpy()
        updater(self._key, total, self._stored)
        change = self._stored[where].asnumpy() - before
        self._exchange("add", ids, change)
        self._stored[where] = change
        self._is_fresh = ids is None

    def forget_last_result(self) -> None:
        self._is_fresh = False

    def whole(self) -> Any:
        if not self._is_fresh:
            values = np.empty(self._shape, self._dtype)
            self._exchange("read", None, values)
            self._stored[:] = values
        self._is_fresh = False
        return self._stored

    def _rows(self, ids: NDArray[np.int64]) -> NDArray[Any]:
        if self._by_row is None:
            self.whole()
            return super()._rows(ids)
        rows = np.empty((len(ids), *self._shape[1:]), self._dtype)
        self._exchange("read", ids, rows)
        return rows


class TableValue(Value):
    """A row_sparse value, as a table. Each push is one of its steps."""

    def __init__(self, name: str, key: Any, first: Any) -> None:
        super().__init__(name, key, first)
        width = math.prod(self._shape[1:])
        self.table = LayerTable(width, self._shape[0], None, 0.0, np.dtype(self._dtype), name)
        ids, rows = _rows_in(first)
        self.table.fill(rows, ids)

    def push(self, pushed: list[Any], updater: Any, priority: int) -> None:
        optimizer = getattr(updater, "optimizer", None)
        update = _update_of(optimizer, self._key)
        for array in pushed:
            self.table.push(*_rows_in(array))
        self.table._stored.gradient.scale = optimizer.rescale_grad  # type: ignore[union-attr]
        stepping.step({self.table._stored: update._replace(averages=False)})

    def whole(self) -> Any:
        return mx.nd.array(self.table.as_matrix().reshape(self._shape), mx.cpu())

    def _rows(self, ids: NDArray[np.int64]) -> NDArray[Any]:
        return self.table.pull(ids)


def _update_of(optimizer: Any, key: Any) -> Update:
    """Count a step of the key, and return its rule. Raises UsageError if the servers have none."""
    kind, known = type(optimizer), mx.optimizer
    if kind not in (known.SGD, known.AdaGrad, known.contrib.GroupAdaGrad, known.Adam, known.Ftrl):
        raise UsageError(
            f"The row_sparse key {key!r} needs set_optimizer() with SGD, AdaGrad, GroupAdaGrad, "
            "Adam or Ftrl."
        )
    if optimizer.clip_gradient or not getattr(optimizer, "lazy_update", True):
        option = "clip_gradient" if optimizer.clip_gradient else "lazy_update=False"
        raise UsageError(f"The row_sparse key {key!r} cannot be trained with {option}.")
    lr, decay = _internals.count_update(optimizer, key)
    if kind is known.Ftrl:
        return rules.ftrl(Rule(RuleKind.FTRL, lr), optimizer.lamda1, decay / 2, 0.0, optimizer.beta)
    rule = Rule(RuleKind.SGD, lr, decay)
    if kind is known.Adam:
        rule = rule._replace(kind=RuleKind.ADAM, eps=optimizer.epsilon)
        return rules.adam(rule, optimizer.beta1, optimizer.beta2)
    if kind is not known.SGD:
        adagrad = RuleKind.ADAGRAD if kind is known.AdaGrad else RuleKind.ROWWISE_ADAGRAD
        rule = rule._replace(kind=adagrad, offset=optimizer.float_stable_eps)
    elif optimizer.momentum:  # MXNet keeps the rate inside the velocity.
        rule = rule._replace(kind=RuleKind.MOMENTUM, lr=1.0, gain=lr, momentum=optimizer.momentum)
    return rules.constant(rule)
