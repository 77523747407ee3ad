"""`Table`, the NumPy face of a table. The plugins' layers each have one."""

from __future__ import annotations

import numbers
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, UsageError
from .._job.state import job
from .._native import core
from .._ops.objects import allgather_object
from . import pieces, room, rules, stepping
from .gradient import Rows, merged
from .options import Init, Options, read_options
from .registry import TrainedTable, drain, registry
from .stored import Request

_MOST_PREFETCHES = 8


class _Prefetch(NamedTuple):
    ids: NDArray[np.int64]
    rows: Rows
    call: core.TableCall
    steps: int  # The rows are at least as new as this.
    layout: int


class Table:
    """Rows of floats that are keyed by any int64, and that the job's servers hold and update.

    In a job without servers, the ranks share the rows out among themselves. Every rank must make
    the same tables. A row is stored from its first update on. Until then it reads its first value.

    Example:
        ```python
        table = bps.Table("items", 64, optimizer="adagrad", lr=0.05)
        rows = table.pull(ids)
        table.push(ids, gradients)
        table.step()  # On every rank.
        ```

    Args:
        name: Names the table in checkpoints and messages. It is part of the seed.
        width: The number of values in a row, up to 32,768.
        optimizer: "sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl" or "sum". The last adds what
            the ranks have pushed. The others step on the average of the ranks' gradients.
        size: If given, only the ids from 0 to `size` - 1 are allowed.
        seed: With the name, the id and the column, it decides a first value.
        init: The first values: a number, ("normal", mean, std) or ("uniform", low, high). The
            default is ("normal", 0, 0.01), or 0 for "sum".
        copies: In how many places each row is kept. The default is 2, where there are two.
        staleness: How many steps a lookup may lag. Above 0, a rank need not wait for the others.
        admit_after: An id gets a row in the n-th step that has a gradient for it.
        expire_after: A row is removed after so many steps without a gradient.
        dtype: The type in which rows are stored: "float32" or "bfloat16".
        **options: The optimizer's, such as `lr`. The guide to tables lists them.

    Raises:
        UsageError: An argument is invalid, or another table has this name.
    """

    def __init__(
        self,
        name: str,
        width: int,
        optimizer: str = "sgd",
        *,
        size: int | None = None,
        seed: int = 0,
        init: Init | None = None,
        copies: int | None = None,
        staleness: int = 0,
        admit_after: int = 1,
        expire_after: int | None = None,
        dtype: Any = "float32",
        **options: Any,
    ) -> None:
        if init is None:
            init = 0.0 if optimizer == "sum" else ("normal", 0.0, 0.01)
        checked = read_options(
            name,
            width,
            init,
            size=size,
            seed=seed,
            copies=copies,
            staleness=staleness,
            admit_after=admit_after,
            expire_after=expire_after,
            dtype=dtype,
        )
        rules.named(name, optimizer, options)
        self._optimizer, self._optimizer_options = optimizer, options
        self._register(checked)

    def _register(self, options: Options) -> None:
        self._options = options
        self._prefetches: deque[_Prefetch] = deque(maxlen=_MOST_PREFETCHES)
        self._stored = registry.add(options)

    @property
    def name(self) -> str:
        """The table's name."""
        return self._options.name

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return self._options.width

    @property
    def steps(self) -> int:
        """The number of steps that the table has taken, including those before a checkpoint."""
        return self._stored.position.steps

    def __len__(self) -> int:
        """Return the number of rows that are stored."""
        return self._ready().count()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Table({self.name!r}, {self.width})"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f'Table "{self.name}" cannot be copied or pickled, since its rows are not in this '
            "process. Use save_tables() and load_tables()."
        )

    def pull(self, ids: Any) -> NDArray[np.float32]:
        """Return the rows of these ids, as they are after the last step. This stores nothing.

        Args:
            ids: Integers, in an array of any shape. They may repeat.

        Returns:
            An array of float32, with the shape of `ids` and one more axis.

        Raises:
            UsageError: An id is no integer, or is outside the table's size.
        """
        ids = self._options.checked_ids(ids)
        batch, rows = self._look_up(ids)
        return rows.take(batch.positions, axis=0).reshape(*ids.shape, self.width)

    def prefetch(self, ids: Any) -> None:
        """Start to fetch the rows that a later lookup of exactly these ids will need.

        This changes no result: a row that changes meanwhile is fetched again. The last 8 calls are
        remembered.
        """
        ids, table = self._options.checked_ids(ids).flatten(), self._ready()
        rows, steps = self._empty_rows(core.IdBatch(ids)), self._oldest_step()
        routes = table.routes().primaries
        call = table.start(Request.PULL, routes, step=steps, batch=rows.batch, output=rows.values)
        self._prefetches.append(_Prefetch(ids, rows, call, steps, table.layout))

    def push(self, ids: Any, gradients: Any) -> None:
        """Add to this rank's gradient. Nothing changes in the table before `step()`.

        Args:
            ids: Integers, in an array of any shape. The gradients of a repeated id are added up.
            gradients: One row for each id.

        Raises:
            UsageError: An id is invalid, or the gradients have another shape.
        """
        ids = self._options.checked_ids(ids)
        self._add_gradient(merged(ids, self._options.checked_rows(ids, gradients)))

    def step(self, **options: Any) -> None:
        """Apply what all ranks have pushed. Every rank must call it, even one that has no ids.

        Args:
            **options: Replace the optimizer's options, such as `lr`, for this step.

        Raises:
            MismatchError: The ranks disagree on a table or an option.
            Error: A server has no room for the new rows. Every rank then raises it, the table is
                unchanged, and the gradients are dropped.
        """
        update = rules.named(self.name, self._optimizer, self._optimizer_options | options)
        stepping.step({self._stored: update})

    def assign(self, ids: Any, rows: Any) -> None:
        """Overwrite rows, and keep their optimizer's state. One rank can do this alone.

        Other ranks see the rows once this has returned. Two ranks must not write different values
        to one id at the same time.

        Args:
            ids: Integers, in an array of any shape. Of a repeated id, the last row counts.
            rows: One row for each id.

        Raises:
            UsageError: An id is invalid, or the rows have another shape.
            Error: A server has no room for the rows.
        """
        ids = self._options.checked_ids(ids)
        rows, batch = self._options.checked_rows(ids, rows), core.IdBatch(ids)
        table = self._ready()
        table.count()  # The answers say how much room there is.
        each = table.position.rule.bytes_for_a_row(self._options)
        if lack := room.lack_of_room({table: np.diff(batch.starts) * float(each)}, "the rows"):
            raise Error(lack)
        last = np.zeros(len(batch), np.int64)
        np.maximum.at(last, batch.positions, np.arange(len(rows)))
        table.write(Request.ASSIGN, batch=batch, rows=rows.take(last, axis=0))

    def remove(self, ids: Any) -> None:
        """Delete rows with their state, so that they read their first values again.

        One rank can do this alone. Ids without a row are ignored.
        """
        batch = core.IdBatch(self._options.checked_ids(ids))
        self._ready().write(Request.REMOVE, batch=batch)

    def export(self, since: int = 0) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """Yield the stored rows in parts, as pairs of ids and rows. One rank can do this alone.

        Example:
            ```python
            for ids, rows in table.export(since=exported):
                serving_cache.update(zip(ids.tolist(), rows))
            exported = table.steps
            ```

        Args:
            since: An earlier value of `steps`, to get only the rows that have changed since. Rows
                that were removed or have expired since are not reported.

        Raises:
            UsageError: `since` is no step of this table, or the table takes a step meanwhile.
        """
        table = self._ready()
        began = table.position.incarnation, self.steps
        if not isinstance(since, numbers.Integral) or not 0 <= since <= self.steps:
            raise UsageError(
                f'Table "{self.name}" has taken {self.steps} steps, so since cannot be {since!r}.'
            )
        for _, data in table.scan(range(core.SHARDS), int(since)):
            piece, _ = pieces.unpack(data, self._options)
            if len(piece.ids):
                yield piece.ids.copy(), pieces.as_float32(piece.values)
            if began != (table.position.incarnation, self.steps):
                raise UsageError(f'Table "{self.name}" has taken a step during export().')

    def close(self) -> None:
        """Delete the table, and free its name. Every rank must call it."""
        if self._stored.why_closed:
            return
        table = self._stored
        if job.can_exchange:
            drain()
            allgather_object(True, f'close() of table "{self.name}"')
            table.drop()
            allgather_object(True, f'close() of table "{self.name}"')
        registry.remove(self._stored, "is closed")

    # The plugins use the methods from here on.

    def _ready(self) -> TrainedTable:
        registry.ready(self._stored)
        return self._stored

    def _oldest_step(self) -> int:
        return max(self.steps - self._options.staleness, 0)

    def _empty_rows(self, batch: core.IdBatch) -> Rows:
        return Rows(batch, np.empty((len(batch), self.width), np.float32))

    def _look_up(self, ids: NDArray[np.int64]) -> Rows:
        """Return the rows of the distinct ids. The batch says where each given id's row is."""
        table, ids = self._ready(), ids.reshape(-1)
        rows, known_steps = None, 0
        for index, early in enumerate(self._prefetches):
            if early.layout == table.layout and np.array_equal(early.ids, ids):
                del self._prefetches[index]
                rows, known_steps = early.rows, early.steps + 1 if table.wait(early.call) else 0
                break
        if rows is None:
            rows = self._empty_rows(core.IdBatch(ids))
        table.read(
            Request.PULL,
            step=self._oldest_step(),
            detail=known_steps,
            batch=rows.batch,
            output=rows.values,
        )
        return rows

    def _add_gradient(self, rows: Rows) -> None:
        self._ready().gradient.add(rows)
