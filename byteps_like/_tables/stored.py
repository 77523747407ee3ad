"""One table on its holders, and the requests that a rank can make without the other ranks.

A write goes to every copy. A read goes to the primaries, and is repeated if one is lost meanwhile.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._errors import Error, MismatchError, PeerLostError, UsageError
from .._job.generation import abandon
from .._job.state import job
from .._native import core
from .._text import counted, listed
from . import pieces, placement
from .holders import Holder, Holders, Process, holders
from .options import Options
from .placement import NOWHERE, Placement
from .rules import RuleKind

Request = core.TableRequest

MORE_ROOM = "Add servers, or raise BYTEPS_TABLE_MEMORY_MB if their hosts have more memory."
_SCANS_IN_FLIGHT = 16


class Position(NamedTuple):
    """Where a table is, and how far it has come. All ranks change it together.

    Attributes:
        incarnation: How often the table has been loaded. Each time it gets new rows.
        steps: The steps that it has taken.
        rule: The kind of its last rule.
        rule_steps: The steps that it has taken with that kind.
        copies: The holders that have all of each shard.
        planned: The holders that should have it. One that is not among `copies` is being filled.
    """

    incarnation: int = 0
    steps: int = 0
    rule: RuleKind = RuleKind.SGD
    rule_steps: int = 0
    copies: Placement = NOWHERE
    planned: Placement = NOWHERE


class Routes(NamedTuple):
    """Which shards a request is about on each holder. `late` is None if there are no copies."""

    primaries: core.Routes
    late: core.Routes | None
    every: core.Routes
    by_shard: list[list[int]]  # The holders' numbers, with the primary first.


def routes_to(pairs: Iterable[tuple[int, int]]) -> core.Routes:
    """Make routes from pairs of a holder's number and a shard."""
    shards = defaultdict(list)
    for holder, shard in pairs:
        shards[holder].append(shard)
    return core.Routes(shards)


def stop_job(message: str) -> PeerLostError:
    """End the job for every role, and return the error for this rank to raise."""
    error = PeerLostError(message)
    abandon(job.node, error)
    return error


class StoredTable:
    """A rank's view of one table.

    Attributes:
        options: What the table is.
        position: Only its counts of steps may be changed directly.
        layout: Changes whenever requests that are under way may no longer reach every copy.
    """

    def __init__(self, options: Options, ends_with_generation: bool = False) -> None:
        self.options, self.name = options, options.name
        self.position, self.layout = Position(), 0
        self._ends_with_generation = ends_with_generation
        self._spec = options.spec(0, ends_with_generation)
        self._routes: tuple[Holders, int, Routes] | None = None

    @property
    def is_placed(self) -> bool:
        return self.position.copies != NOWHERE

    def move_to(self, position: Position) -> None:
        self.position, self._routes = position, None
        self._spec = self.options.spec(position.incarnation, self._ends_with_generation)
        self.layout += 1

    def at(self, position: Position) -> StoredTable:
        """Another view, such as of the rows that this table had before a load."""
        other = StoredTable(self.options)
        other.move_to(position)
        return other

    def note_copies(self, copies: Placement, planned: Placement) -> None:
        """Record copies that are whole now, or given up. The offers under way stay valid."""
        self.position, self._routes = self.position._replace(copies=copies, planned=planned), None

    def plan(self, present: Placement, processes: list[Process]) -> Placement:
        """Where the shards should be, given all processes that can hold rows."""
        chosen = placement.candidates(processes)
        copies = self.options.copies or placement.default_copies(chosen, job.is_elastic)
        return placement.plan(present, chosen, copies)

    def place(self, processes: list[Process], position: Position | None = None) -> None:
        """Give the table, which has no rows yet, its holders."""
        if not processes:
            raise stop_job(
                f'Table "{self.name}" has nowhere to go, since every server is lost: '
                f"{listed(holders().lost_names())}."
            )
        planned = self.plan(NOWHERE, processes)
        if len(planned[0]) < (self.options.copies or 0):
            raise UsageError(
                f'Table "{self.name}" is to have {self.options.copies} copies, but the job has '
                f"only {counted(len(planned[0]), 'place')} for them. Start more servers."
            )
        self.move_to((position or Position())._replace(copies=planned, planned=planned))

    def routes(self) -> Routes:
        """The routes to the holders that are not lost. Stops the job if a shard has none."""
        known = holders()
        cached, news_count = self._routes, known.news_count
        if cached is not None and cached[0] is known and cached[1] == news_count:
            return cached[2]
        numbers, copies = known.numbers, self.position.copies
        if lost := sum(not any(holder in numbers for holder in held) for held in copies):
            raise stop_job(
                f'Table "{self.name}" has lost every copy of {lost} of its {core.SHARDS} shards, '
                f"with {listed(known.lost_names()) or 'the processes that have left the job'}. "
                "Start again from a checkpoint."
            )
        by_shard = [
            [numbers[holder] for holder in dict.fromkeys(held + planned) if holder in numbers]
            for held, planned in zip(copies, self.position.planned, strict=True)
        ]
        first = [(held[0], shard) for shard, held in enumerate(by_shard)]
        late = [(holder, shard) for shard, held in enumerate(by_shard) for holder in held[1:]]
        routes = Routes(
            routes_to(first), routes_to(late) if late else None, routes_to(first + late), by_shard
        )
        self._routes = known, news_count, routes
        return routes

    def start(
        self,
        request: Request,
        routes: core.Routes,
        *,
        step: int | None = None,
        detail: int = 0,
        batch: core.IdBatch | None = None,
        rows: NDArray[Any] | None = None,
        output: NDArray[Any] | None = None,
        body: bytes = b"",
        is_late: bool = False,
    ) -> core.TableCall:
        """Send a request, by default for the table as it is after its last step."""
        step = self.position.steps if step is None else step
        client = job.generation.component(Holders).client
        return client.start(
            self._spec, request, routes, step, detail, batch, rows, output, body, is_late
        )

    def start_on_all(
        self, request: Request, **arguments: Any
    ) -> tuple[core.TableCall, core.TableCall]:
        """Send a write to the primaries, and late to the copies. Return the first and last call."""
        routes = self.routes()
        first = last = self.start(request, routes.primaries, **arguments)
        if routes.late is not None:
            if arguments.pop("output", None) is not None:
                arguments["detail"] = 0
            last = self.start(request, routes.late, is_late=True, **arguments)
        return first, last

    def wait(self, call: core.TableCall) -> bool:
        """Wait for a call, and return False if one of its holders was lost. Raises a refusal."""
        known = job.generation.component(Holders)
        known.client.wait(call)
        if call.refusal == core.Refusal.NONE:
            return not call.has_lost_a_holder
        holder = known.name_of(call.refuser)
        if call.refusal == core.Refusal.OTHER_SPEC:
            raise MismatchError(
                f'Another rank has given table "{self.name}" another width, type, seed, init, '
                "admit_after or expire_after."
            )
        if call.refusal == core.Refusal.NO_ROOM:
            raise Error(f'Table "{self.name}" has no room for more rows on {holder}. {MORE_ROOM}')
        raise stop_job(f'Table "{self.name}" cannot go back to the last commit on {holder}.')

    def read(self, request: Request, **arguments: Any) -> core.TableCall:
        """Ask the primaries, until none of them is lost during the call."""
        while True:
            call = self.start(request, self.routes().primaries, **arguments)
            if self.wait(call):
                return call

    def write(self, request: Request, **arguments: Any) -> None:
        """Send a request to every copy, and wait until those that are left have carried it out."""
        routes = self.routes()
        holders().client.hurry()
        call = self.start(request, routes.every, **arguments)
        holders().client.wait(call)
        if call.refusal == core.Refusal.NO_ROOM and request == Request.ASSIGN:
            raise stop_job(  # Only writes of several ranks at once get past their own checks.
                f"{holders().name_of(call.refuser)} has run out of room during a write to table "
                f'"{self.name}", whose copies may now differ. {MORE_ROOM}'
            )
        if not self.wait(call):
            self.routes()

    def count(self) -> int:
        """The number of rows that are stored."""
        answers = self.read(Request.COUNT).answers
        return sum(int.from_bytes(answer, "little") for answer in answers)

    def start_scan(self, shard: int, cursor: int, since: int | None = None) -> core.TableCall:
        """Ask for a piece with everything, or with the values that have changed `since` a step."""
        primary = routes_to([(self.routes().by_shard[shard][0], shard)])
        body = core.scan_body(cursor, since or 0, since is not None)
        return self.start(Request.SCAN, primary, body=body)

    def scan(self, shards: Iterable[int], since: int | None = None) -> Iterator[tuple[int, bytes]]:
        """Yield all pieces of these shards, each with its shard. `since` is as for `start_scan`."""
        left = deque((shard, 0) for shard in shards)
        asked: deque[tuple[int, int, core.TableCall]] = deque()
        while left or asked:
            while left and len(asked) < _SCANS_IN_FLIGHT:
                shard, cursor = left.popleft()
                asked.append((shard, cursor, self.start_scan(shard, cursor, since)))
            shard, cursor, call = asked.popleft()
            if self.wait(call):
                (piece,) = call.answers
                cursor = pieces.next_cursor(piece)
                yield shard, piece
            if cursor != pieces.END:
                left.appendleft((shard, cursor))

    def clear_elsewhere(self) -> None:
        """Empty each shard on the holders that lack a whole copy, and set it to the last step."""
        known = holders()
        unused = routes_to(
            (number, shard)
            for shard, held in enumerate(self.position.copies)
            for holder, number in known.numbers.items()
            if holder not in held
        )
        self.wait(self.start(Request.RESET, unused))

    def drop(self) -> None:
        """Delete the rows from all holders."""
        everywhere = routes_to((number, 0) for number in holders().numbers.values())
        self.wait(self.start(Request.DROP, everywhere))

    def unfilled(self) -> list[tuple[int, Holder]]:
        """The copies that are being filled, as pairs of a shard and a holder."""
        position = self.position
        if position.copies is position.planned:
            return []
        return [
            (shard, holder)
            for shard, planned in enumerate(position.planned)
            for holder in planned
            if holder not in position.copies[shard]
        ]
