"""Keeps the tables in line with the state of an elastic job.

At a commit, the holders begin an undo log, which has a number: the *mark*. When the job goes back
to rank 0's last commit, the tables go back to the mark that rank 0 has noted with it. Ranks may
differ by one commit, so an undo log stays until all have saved a later one. A rank that waits in
`join()` saves none. Meanwhile a log whose mark no rank has noted is merged into the one before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .._errors import UsageError
from .._job import basics
from .._job.components import Component, Layer
from .._job.state import job
from .._ops.objects import allgather_object, broadcast_object
from . import moving
from .registry import Agreement, Positions, drain, present, registry
from .stored import Request, StoredTable


class _Commit(NamedTuple):
    mark: int
    positions: Positions


class Commits(Component):
    """This rank's last commit.

    Attributes:
        replaced: Tables' earlier rows, which a load has replaced since a commit that needs them.
    """

    layer = Layer.TRAINING

    def __init__(self) -> None:
        self.replaced: list[StoredTable] = []
        self._last: _Commit | None = None
        self._mark = 0
        self._committers: list[int] = []  # The ranks of this generation that made the last commit.
        self._has_restored = False
        self._is_committing = self._is_restoring = False

    @property
    def are_kept(self) -> bool:
        """Whether the tables may have to go back, so that their old copies must stay."""
        return self._last is not None

    def close(self) -> None:
        if job.suspension is None:
            self.replaced, self._last, self._has_restored = [], None, False

    def rejoin(self, last_rank: int) -> None:
        if job.is_elastic and registry.tables:
            self._agree_on_latest_mark()

    def _agree_on_latest_mark(self) -> None:
        """A rank in `join()` misses the others' marks, and must not use their numbers again."""
        self._mark = max(allgather_object(self._mark, "the tables' last commit"))
        self._committers = []

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Make a commit of the tables, for the state that the block saves."""
        if not job.is_elastic or not registry.tables:
            yield
            return
        agreement = registry.ready()
        drain()
        marks = allgather_object(self._mark, "commit() of the tables")
        ranks = present(marks)
        # A rank that waits in join() keeps its older commit, whose copies and logs must stay.
        are_all, leads = len(ranks) == basics.size(), basics.rank() == ranks[0]
        previous, self._mark = self._mark, 1 + max(marks[rank] for rank in ranks)
        has_surplus = are_all and moving.is_filled(agreement)
        if has_surplus:
            moving.take_planned_places(agreement)
        if leads:
            _send_to_all(Request.MARK, self._mark)
        allgather_object(True, "commit() of the tables")
        self._is_committing = True
        try:
            yield
        finally:
            self._is_committing = False
        self._last, self._has_restored = _Commit(self._mark, registry.positions()), False
        allgather_object(True, "commit() of the tables")
        committers, self._committers = self._committers, ranks
        if not are_all:
            if leads and committers == ranks:
                _send_to_all(Request.MERGE, previous)
            return
        replaced, self.replaced = self.replaced, []
        if leads:
            _send_to_all(Request.RELEASE, self._mark)
            for table in replaced:
                table.drop()
            for table in registry.in_order() if has_surplus else ():
                table.clear_elsewhere()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Note that the block takes the state back to its last commit. `align` does the rest."""
        self._has_restored = self._is_restoring = True
        try:
            yield
        finally:
            self._is_restoring = False

    def refuse_save_by_script(self) -> None:
        """Raise UsageError if a state is about to be saved without the tables."""
        if job.is_in_elastic_function and self.are_kept and not self._is_committing:
            raise UsageError(
                "In a job with tables, save the state with commit(), which includes them."
            )

    def refuse_restore_by_script(self) -> None:
        """Raise UsageError if a state is about to go back without the tables."""
        if not self._is_restoring and (names := list(registry.positions())):
            raise UsageError(
                f'Only elastic.run can take table "{names[0]}" back to a commit. To go back '
                "yourself, use save_tables() and load_tables()."
            )

    def align(self) -> None:
        """Give every rank the tables of rank 0, and go back to its commit if it has gone back."""
        if job.node.generation == 0:
            return
        own = registry.positions(), self._last, self._has_restored
        positions, self._last, self._has_restored = broadcast_object(
            own, 0, "the tables of elastic.run"
        )
        if positions:
            self._agree_on_latest_mark()
        job.generation.component(Agreement).knows_positions = True
        if self._last is None or not self._has_restored:
            registry.adopt(positions)
            return
        if late := sorted(positions.keys() - self._last.positions.keys()):
            raise UsageError(
                f'Table "{late[0]}" was made after the last commit, so it cannot go back there. '
                "Make all tables before you call the function of elastic.run."
            )
        earlier = {name: self._last.positions[name] for name in positions}
        registry.adopt({name: one._replace(planned=one.copies) for name, one in earlier.items()})
        self.replaced = []
        if basics.rank() == 0:
            _send_to_all(Request.REWIND, self._last.mark)
            for name, position in positions.items():
                _drop_loaded_since(registry.tables[name], position.incarnation)
        allgather_object(True, "the tables of elastic.run")


def _send_to_all(request: Request, mark: int) -> None:
    tables = [table for table in registry.in_order() if table.is_placed]
    calls = [table.start(request, table.routes().every, detail=mark) for table in tables]
    for table, call in zip(tables, calls, strict=True):
        table.wait(call)


def _drop_loaded_since(table: StoredTable, latest: int) -> None:
    for incarnation in range(table.position.incarnation + 1, latest + 1):
        table.at(table.position._replace(incarnation=incarnation)).drop()


commits = job.component(Commits)
