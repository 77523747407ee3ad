"""KVStore: MXNet's distributed store, on this package's job."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import mxnet as mx

from .._errors import UsageError
from .._job import basics
from .._job.components import Component
from .._job.state import job
from .._log import logger
from .._tables.registry import drain
from .._training import asynchronous
from . import ops
from ._kvstore_values import AsyncValue, SyncValue, TableValue, Value
from ._optimizer import DistributedMixin

Method = TypeVar("Method", bound=Callable[..., None])

TYPES = (
    *("dist", "dist_sync", "dist_async"),
    *("dist_device_sync", "dist_sync_device", "dist_async_device"),
)


class _Stores(Component):
    """Numbers the stores, so that the same key of two stores has two names."""

    def __init__(self) -> None:
        self.numbers = itertools.count()


def _unrecorded(method: Method) -> Method:
    """Gluon may call the store in a forward pass, whose graph must not get the store's copies."""

    @functools.wraps(method)
    def paused(*arguments: Any, **options: Any) -> None:
        with mx.autograd.pause():
            method(*arguments, **options)

    return cast(Method, paused)


def _by_key(key: Any, values: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each key with its arrays, from any of the forms that MXNet's store takes."""
    if not isinstance(key, list | tuple):
        yield key, list(values) if isinstance(values, list | tuple) else [values]
        return
    if not isinstance(values, list | tuple) or len(key) != len(values):
        raise UsageError(f"There must be one value for each of the {len(key)} keys.")
    merged: dict[Any, list[Any]] = {}
    for one, value in zip(key, values, strict=True):
        for inner, arrays in _by_key(one, value):
            merged.setdefault(inner, []).extend(arrays)
    yield from merged.items()


class KVStore(mx.kv.KVStore):
    """A store with the methods of MXNet's `dist_sync` and `dist_async`. It calls `init()`.

        trainer = gluon.Trainer(net.collect_params(), "adagrad", kvstore=bps.KVStore())

    `mx.kv.create("dist_sync")` returns one too, once this plugin is imported. As in MXNet, the
    ranks' pushes are summed and not averaged. In `dist_sync`, a key whose value is `row_sparse`
    becomes a table on the servers, which `save_tables` saves.

    Args:
        type: "dist_sync", "dist_async", or another of MXNet's names for them.

    Raises:
        UsageError: There is no such type, the job is elastic, or `BYTEPS_ENABLE_ASYNC` is set for
            a synchronous store.
    """

    def __init__(self, type: str = "dist_sync") -> None:
        if type not in TYPES:
            raise UsageError(f"type must be one of {', '.join(TYPES)}, not {type!r}.")
        if "async" not in type and asynchronous.is_enabled():
            raise UsageError(
                f'A KVStore of type "{type}" does not work with BYTEPS_ENABLE_ASYNC=1. Unset that, '
                'and for asynchronous training use the type "dist_async".'
            )
        basics.init()
        if job.is_elastic:
            raise UsageError(
                "A KVStore does not work in an elastic job, since its values cannot go back to a "
                "commit or reach a new rank. Start the job without --min-np and BYTEPS_MIN_RANKS."
            )
        self._type, self._number = type, next(job.component(_Stores).numbers)
        self._values: dict[Any, Value] = {}
        self._updater: Any = None

    def __del__(self) -> None:
        """Unlike MXNet's own store, this one has no handle to free."""

    @property
    def type(self) -> str:
        """The name that the store was made with."""
        return self._type

    @property
    def rank(self) -> int:
        """This rank's number."""
        return basics.rank()

    @property
    def num_workers(self) -> int:
        """The number of ranks."""
        return basics.size()

    def is_capable(self, capability: str) -> bool:
        """Return whether the store can do this. It can update by an "optimizer"."""
        return bool(capability.lower() == mx.kv.KVStoreBase.OPTIMIZER)

    @_unrecorded
    def init(self, key: Any, value: Any) -> None:
        """Give new keys the values of rank 0. Every rank must call it."""
        for one, (first, *_) in _by_key(key, value):
            if one in self._values:
                raise UsageError(f"The key {one!r} has been initialised already.")
            kind: type[Value] = TableValue if first.stype == "row_sparse" else SyncValue
            kind = AsyncValue if "async" in self._type else kind
            self._values[one] = kind(f"kvstore{self._number}/{one}", one, first)

    @_unrecorded
    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Update keys with the sum of the arrays, and in `dist_sync` of all ranks' arrays."""
        for one, arrays in _by_key(key, value):
            self._value_of(one).push(arrays, self._updater, priority)

    @_unrecorded
    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        """Copy the keys' values into `out`, but by default not into sparse arrays."""
        for one, arrays in _by_key(key, out):
            value = self._value_of(one)
            if wanted := [
                array for array in arrays if array.stype == "default" or not ignore_sparse
            ]:
                whole = value.whole()
                for array in wanted:
                    whole.copyto(array.as_nd_ndarray())

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """Do `push`, and then `pull` into `out` or else into `value`."""
        self.push(key, value, priority)
        self.pull(key, value if out is None else out, priority)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """Do `init`, and then `pull` into `out`."""
        self.init(key, value)
        self.pull(key, out, priority)

    @_unrecorded
    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> None:
        """Fill the `row_sparse` arrays `out` with the rows `row_ids`: one array, or one each."""
        pairs = [(one, array) for one, arrays in _by_key(key, out) for array in arrays]
        lists = row_ids if isinstance(row_ids, list | tuple) else [row_ids] * len(pairs)
        if row_ids is None or len(lists) not in (1, len(pairs)):
            raise UsageError("row_ids must be one array, or one for each array of out.")
        for (one, array), ids in zip(pairs, itertools.cycle(lists)):
            self._value_of(one).some_rows(ids).copyto(array)

    def set_optimizer(self, optimizer: Any) -> None:
        """Have each push update its key by this optimizer, with its rate as it is at the time."""
        if isinstance(optimizer, DistributedMixin):
            raise UsageError(
                "A KVStore combines the ranks' gradients itself, so it takes no "
                "DistributedOptimizer. Give it the plain optimizer."
            )
        self._updater = mx.optimizer.get_updater(optimizer)

    def set_gradient_compression(self, compression_params: Any) -> None:
        """Warn that gradients are sent without loss, since this store has no 2-bit compression."""
        logger.warning(f"KVStore ignores the compression {compression_params}, and loses no bit.")

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """Save the optimizer's state of the dense keys. `save_tables` saves that of the tables."""
        for value in self._values.values():
            if isinstance(value, TableValue):
                value.table.note_model_saved()
        Path(fname).write_bytes(self._updater.get_states(dump_optimizer))

    def _set_updater(self, updater: Any) -> None:
        self._updater = updater

    def _barrier(self) -> None:
        drain()
        ops.barrier()
        for value in self._values.values():
            value.forget_last_result()

    def _value_of(self, key: Any) -> Value:
        if key not in self._values:
            raise UsageError(f"The key {key!r} has not been initialised.")
        return self._values[key]


def register() -> None:
    """Have `mx.kv.create` make our stores. MXNet's own would wait for ever for its scheduler."""
    mx.kv.KVStoreBase.kv_registry.update({name: functools.partial(KVStore, name) for name in TYPES})
