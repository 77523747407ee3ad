"""The tables of this process, and how the ranks come to agree on where those are.

Making a table needs no other rank. It gets its holders at its first use, from the list of processes
that the ranks have last agreed on. A rank that has missed steps, because it is new or has waited in
`join()`, gets each table's `Position` from the others.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import MismatchError, UsageError
from .._job.components import Component, Layer
from .._job.state import job
from .._log import logger
from .._native import core
from .._ops.objects import allgather_object, start_allgather_object
from .gradient import Gradient
from .holders import Holders, Process, holders
from .options import Options
from .stored import Position, StoredTable

Positions = dict[str, Position]


class TrainedTable(StoredTable):
    """A table that all ranks train together.

    Attributes:
        description: Its options, as text.
        gradient: What this rank has pushed since the last step.
        votes: For each of its last steps, the calls that end when all copies have it.
        is_left_out: Whether its model has been saved without it.
        needs_no_warning: Whether the script has saved tables, or has been told to.
        why_closed: Why it can no longer be used, if so.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        shown = (f"{name}={value}" for name, value in vars(options).items() if name != "name")
        self.description = ", ".join(shown)
        self.gradient = Gradient(self)
        self.votes: deque[list[core.TableCall]] = deque()
        self.is_left_out = self.needs_no_warning = False
        self.why_closed = ""

    def warn_if_left_out(self) -> None:
        """Call this once the script has had its chance to save the tables too."""
        if self.is_left_out and not self.needs_no_warning:
            self.needs_no_warning = True
            logger.warning(
                f'The model has been saved or copied without the rows of table "{self.name}". '
                "Call save_tables(folder) on every rank, and load_tables(folder) to get them back."
            )


class Agreement(Component):
    """What the ranks of one generation have agreed on.

    Attributes:
        news_count: The news of the holders that every rank had. None stands for the first list.
        needs_plan: Whether the tables' plans may not fit those holders.
        is_moving: Whether they have yet to take their planned places.
        knows_positions: Whether this rank's tables are where the others think they are.
        positions: Waits for the others' positions, if this rank has sent its own.
        reports: Wait for the reports of steps that did not wait for them. The oldest comes first.
        reports_sent: The number of such steps.
        cursors: How far this rank has filled each copy that it is to fill.
        last_step: When this rank has ended its last step.
    """

    layer = Layer.TRAINING

    def __init__(self) -> None:
        self.news_count: int | None = None
        self.needs_plan = job.node.generation > 0
        self.is_moving = False
        self.knows_positions = job.node.generation == 0
        self.positions: Callable[[], list[Any]] | None = None
        self.reports: deque[Callable[[], list[Any]]] = deque()
        self.reports_sent = 0
        self.cursors: dict[Any, int] = {}
        self.last_step = time.monotonic()

    def known_news(self) -> int:
        return holders().client.first_news_count if self.news_count is None else self.news_count

    def processes(self) -> list[Process]:
        return holders().processes(self.known_news())


class Registry(Component):
    """The tables that this process has made and not closed, by their names."""

    layer = Layer.TRAINING

    def __init__(self) -> None:
        self.tables: dict[str, TrainedTable] = {}
        self._lock = threading.RLock()

    def add(self, options: Options) -> TrainedTable:
        table = TrainedTable(options)
        if self.tables.setdefault(options.name, table) is not table:
            raise UsageError(
                f'There is a table "{options.name}" already. Give this one another name, or '
                "close() the other first."
            )
        return table

    def remove(self, table: TrainedTable, why: str) -> None:
        table.why_closed = why
        del self.tables[table.name]

    def in_order(self) -> list[TrainedTable]:
        return [self.tables[name] for name in sorted(self.tables)]

    def ready(self, table: TrainedTable | None = None) -> Agreement:
        """Give every table its holders. Raises UsageError if `table` cannot be used now."""
        if table is not None and table.why_closed:
            raise UsageError(f'Table "{table.name}" {table.why_closed}.')
        agreement = job.generation.component(Agreement)
        if agreement.knows_positions and table is not None and table.is_placed:
            return agreement
        if job.lacks_elastic_state:
            raise UsageError(
                "This rank has come to a running job, and cannot use its tables before elastic.run "
                "has called your function."
            )
        with self._lock:
            if not agreement.knows_positions:
                self.send_positions()
                self.await_positions()
            for other in self.tables.values():
                if not other.is_placed:
                    other.place(agreement.processes())
        return agreement

    def positions(self) -> Positions:
        return {name: table.position for name, table in self.tables.items() if table.is_placed}

    def adopt(self, positions: Positions) -> None:
        """Take another rank's positions."""
        for name, position in positions.items():
            if name not in self.tables:
                raise MismatchError(
                    f'The other ranks have a table "{name}", which this rank has not made. Every '
                    "rank must make the same tables before it uses any."
                )
            self.tables[name].move_to(position)

    def send_positions(self) -> None:
        """Offer the positions to the ranks that have come with `resume()`. This does not wait."""
        agreement = job.generation.component(Agreement)
        if agreement.positions is None:
            agreement.positions = start_allgather_object(self.positions(), "the tables' positions")

    def await_positions(self) -> None:
        agreement = job.generation.component(Agreement)
        if agreement.positions is not None:
            found: Positions = {}
            for positions in reversed(agreement.positions()):
                found |= positions or {}
            self.adopt({name: found[name] for name in found.keys() - self.positions().keys()})
            agreement.positions, agreement.knows_positions = None, True

    def after_resume(self) -> None:
        """A rank that has used tables before `resume()` goes on with them at once."""
        if self.positions() and job.node.generation > 0:
            job.generation.component(Agreement).knows_positions = True
            self.send_positions()

    def rejoin(self, last_rank: int) -> None:
        if not self.tables:
            return
        agreement = job.generation.component(Agreement)
        while agreement.reports:
            agreement.reports.popleft()()
        self.adopt(allgather_object(self.positions(), "the tables after join()")[last_rank])

    def finish(self) -> None:
        """The copies must have every step before a rank goes, since they may outlast it."""
        for table in self.tables.values():
            table.warn_if_left_out()
        drain()

    def close(self) -> None:
        for table in list(self.tables.values()):
            table.gradient.clear()
            table.votes.clear()
            if table.is_placed and job.suspension is None:
                self.remove(table, "has ended with its job. Save tables before shutdown()")
            else:
                table.move_to(table.position._replace(planned=table.position.copies))


def drain() -> None:
    """Wait until the holders have answered all that this rank has sent."""
    if job.generation.component(Holders).news_count >= 0:
        holders().client.wait_idle()


def present(everybody: Iterable[Any]) -> list[int]:
    """The ranks that have taken part in a gather, and so do not wait in `join()`."""
    return [rank for rank, item in enumerate(everybody) if item is not None]


registry = job.component(Registry)
