"""Moves shards when holders come, leave or are lost, while the job goes on.

A new copy starts empty, and gets every step from then on. Meanwhile the ranks fill it: in each
step, each carries some pieces from the primaries. A piece has its rows as of that step, and
replaces whatever the new copy had made of them. So after the last piece the copy is exact.

Every rank calls these functions together, from inside a step.
"""

from __future__ import annotations

import itertools
import time
from typing import NamedTuple

from .._job import basics
from .._log import logger
from .._native import core
from .._ops.objects import allgather_object
from . import pieces
from .holders import Holder, holders
from .registry import Agreement, drain, registry
from .stored import MORE_ROOM, Request, routes_to

_PIECES_AT_ONCE = 16
_GIVEN_UP = -1  # The cursor of a copy whose holder is lost, or has no room.


class Copy(NamedTuple):
    """One copy of one shard of a table."""

    table: str
    shard: int
    holder: Holder


def unfilled() -> list[Copy]:
    """The copies that are being filled."""
    return [Copy(table.name, *pair) for table in registry.in_order() for pair in table.unfilled()]


def make_plans(agreement: Agreement) -> None:
    """Plan where the shards should be, given the holders that the ranks have agreed on."""
    processes = agreement.processes()
    alive = {process.id for process in processes}
    _pause()
    for table in registry.in_order():
        table.routes()  # It stops the job if a shard is lost.
        copies = tuple(
            tuple(holder for holder in held if holder.process in alive)
            for held in table.position.copies
        )
        planned = table.plan(copies, processes)
        agreement.is_moving |= planned != table.position.copies
        table.move_to(table.position._replace(copies=copies, planned=planned))
    agreement.cursors = dict.fromkeys(unfilled()[basics.rank() :: basics.size()], 0)
    agreement.needs_plan = False
    _clear_elsewhere()


def fill(agreement: Agreement, seconds: float) -> None:
    """Carry pieces for about so long, and take note of the copies that any rank has ended."""
    deadline = time.monotonic() + seconds
    cursors, ended = agreement.cursors, {}
    while cursors and time.monotonic() < deadline:
        for copy, cursor in _carry(dict(itertools.islice(cursors.items(), _PIECES_AT_ONCE))):
            cursors[copy] = cursor
            if cursor in (pieces.END, _GIVEN_UP):
                ended[copy] = cursors.pop(copy) == pieces.END
    for outcomes in allgather_object(ended, "the tables' new copies"):
        for copy, is_whole in outcomes.items():
            _note(copy, is_whole)
    for copy in cursors.keys() - set(unfilled()):  # Another copy of its shard was given up.
        del cursors[copy]


def _carry(cursors: dict[Copy, int]) -> list[tuple[Copy, int]]:
    """Carry one piece to each of these copies. Return the cursors of those that have moved on."""
    scans = {
        copy: registry.tables[copy.table].start_scan(copy.shard, cursor)
        for copy, cursor in cursors.items()
    }
    known, moved = holders(), []
    loads = []
    for copy, scan in scans.items():
        table = registry.tables[copy.table]
        if copy.holder not in known.numbers:
            moved.append((copy, _GIVEN_UP))
        elif table.wait(scan):
            (piece,) = scan.answers
            route = routes_to([(known.numbers[copy.holder], copy.shard)])
            loads.append((copy, table.start(Request.LOAD, route, body=piece), piece))
    for copy, load, piece in loads:
        known.client.wait(load)
        has_failed = load.has_lost_a_holder or load.refusal != core.Refusal.NONE
        moved.append((copy, _GIVEN_UP if has_failed else pieces.next_cursor(piece)))
        if load.refusal == core.Refusal.NO_ROOM:
            holder = known.name_of(load.refuser)
            logger.warning(f'{holder} has no room for a copy of table "{copy.table}". {MORE_ROOM}')
    return moved


def _note(copy: Copy, is_whole: bool) -> None:
    """Count a copy as whole, or leave its shard where it is."""
    table = registry.tables[copy.table]
    copies, planned = list(table.position.copies), list(table.position.planned)
    if not is_whole:
        planned[copy.shard] = copies[copy.shard]
    elif copy.holder in planned[copy.shard]:
        copies[copy.shard] += (copy.holder,)
    table.note_copies(tuple(copies), tuple(planned))


def is_filled(agreement: Agreement) -> bool:
    """Whether the tables are moving, and can now take their planned places."""
    return agreement.is_moving and not unfilled()


def take_planned_places(agreement: Agreement) -> None:
    """Read from the planned primaries, and write to no surplus copy. No call may be under way."""
    tables = registry.in_order()
    for table in tables:
        table.move_to(table.position._replace(copies=table.position.planned))
    agreement.is_moving = False
    if basics.rank() == 0:
        copies = min(len(held) for table in tables for held in table.position.copies)
        text = "only one copy" if copies == 1 else f"{copies} copies"
        logger.warning(f"The tables are in place again, with {text} of each row.")


def finish(agreement: Agreement) -> None:
    """Take the planned places, and free the copies that are not among them."""
    _pause()
    take_planned_places(agreement)
    _clear_elsewhere()


def _pause() -> None:
    """Wait until no rank has a request under way."""
    drain()
    allgather_object(True, "the tables' pause")


def _clear_elsewhere() -> None:
    for table in registry.in_order()[basics.rank() :: basics.size()]:
        table.clear_elsewhere()
    _pause()
