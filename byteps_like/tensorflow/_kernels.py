"""The two ops that a collective is in a graph. Neither holds a thread while it waits.

Start submits a tensor. In a tf.function the Starts run in the program's order, which gives calls
without a name their numbers. Finish takes the result whenever that comes.
"""

from __future__ import annotations

import functools
import itertools
import json
from concurrent.futures import Future
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._arrays import arrays
from .._calls import RESHAPING
from .._codecs import Codec
from .._deferred import Deferred
from .._errors import MismatchError
from .._operations import Call, Exchange, Kind, Op
from .._process_sets import global_process_set, in_this_order
from . import _c_api, _speed
from ._c_api import Run, Tensor

START, FINISH = "BytepsLikeStart", "BytepsLikeFinish"


class _Started(NamedTuple):
    outcome: Future[tuple[Any, list[int]]]
    source: Tensor
    room: Tensor | None  # For the result, if its shape is known.
    hint: str


_started: dict[int, _Started] = {}
_codecs: dict[int, Codec] = {}  # Those that graphs refer to.
_tickets = itertools.count()


def describe(call: Call, name: str | None, hint: str) -> bytes:
    """What is no input of its own. A graph holds this as a constant."""
    ranks = None if call.process_set is global_process_set else call.process_set.ranks
    numbers = int(call.root_rank), int(call.priority), float(call.prescale), float(call.postscale)
    codec = call.codec and id(_codecs.setdefault(id(call.codec), call.codec))
    return json.dumps([name, hint, codec, call.kind.name, ranks, call.op.name, *numbers]).encode()


@functools.lru_cache(maxsize=1 << 14)
def _parse(description: bytes) -> tuple[Call, str | None, str]:
    name, hint, codec, kind, ranks, op, *numbers = json.loads(description)
    process_set = global_process_set if ranks is None else in_this_order(ranks)
    call = Call(getattr(Kind, kind), process_set, getattr(Op, op), *numbers)
    return call._replace(codec=codec and _codecs[codec]), name, hint


def with_hint(error: MismatchError, hint: str) -> MismatchError:
    return MismatchError(f"{error} {hint}") if hint else error


def _start(run: Run) -> None:
    call, name, hint = _parse(run.read(0).tobytes())
    room = None
    if call.kind == Kind.ROWS:
        call = call._replace(row_ids=run.read(2), table_rows=int(run.read(3)))
    elif call.kind in RESHAPING:
        call = call._replace(splits=run.read(2).tolist())
    else:
        room = run.room_like(1, 1)
    if room is None:
        run.write(1, [])
    if call.codec is not None:
        call = call._replace(factors=run.read(4).tolist())
    source, ticket = run.input(1), next(_tickets)
    run.write(0, ticket)
    deferred = Deferred(call, name)
    _started[ticket] = _Started(deferred.outcome, source, room, hint)
    output = None if room is None else room.view()
    deferred.release(lambda name: stage(call, source.view(), name, output))
    run.end()


def stage(call: Call, values: NDArray[Any], name: str, room: NDArray[Any] | None) -> Exchange:
    _speed.count(values.nbytes)
    if call.kind == Kind.ROWS:
        return arrays.rows(call.row_ids, values, name)
    if call.kind in RESHAPING:
        return arrays.reshaped(values, name)
    return arrays.out_of_place(values, name) if room is None else arrays.into(values, room, name)


def unpack(result: Any, received: list[int]) -> tuple[NDArray[Any], Any]:
    """Merged rows come with their ids, and other results with how many rows each rank gave."""
    return (result[1], result[0]) if isinstance(result, tuple) else (result, received)


def _finish(run: Run) -> None:
    # The outcome keeps its callback, which must not keep the tensors in turn.
    ticket = int(run.read(0))

    def deliver() -> None:
        started = _started.pop(ticket)
        try:
            result, received = unpack(*started.outcome.result())
        except MismatchError as error:
            raise with_hint(error, started.hint) from None
        if started.room is None:
            run.write(0, result)
        else:
            run.put(0, started.room)
        run.write(1, received)

    _started[ticket].outcome.add_done_callback(lambda _: run.end(deliver))


_c_api.register(
    START,
    ["description: uint8", "tensor: T", "rows: int64", "table_rows: int64", "factors: float64"],
    ["ticket: int64", "room: T"],
    _start,
)
_c_api.register(FINISH, ["ticket: int64"], ["result: T", "received: int64"], _finish)
