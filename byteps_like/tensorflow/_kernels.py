"""The two ops that a collective is in a graph. Neither holds a thread while it waits.

Start submits a tensor. In a tf.function the Starts run in the program's order, which gives calls
without a name their numbers. Finish takes the result whenever that comes.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._arrays import arrays
from .._calls import RESHAPING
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
_tickets = itertools.count()


def describe(call: Call, name: str | None, hint: str) -> bytes:
    """All but the splits. A graph holds this as a constant, and so refers to no Python object."""
    ranks = None if call.process_set is global_process_set else call.process_set.ranks
    numbers = int(call.root_rank), int(call.priority), float(call.prescale), float(call.postscale)
    return json.dumps([name, hint, call.kind.name, ranks, call.op.name, *numbers]).encode()


@functools.lru_cache(maxsize=1 << 14)
def _parse(description: bytes) -> tuple[Call, str | None, str]:
    name, hint, kind, ranks, op, *numbers = json.loads(description)
    process_set = global_process_set if ranks is None else in_this_order(ranks)
    return Call(getattr(Kind, kind), process_set, getattr(Op, op), *numbers), name, hint


def with_hint(error: MismatchError, hint: str) -> MismatchError:
    return MismatchError(f"{error} {hint}") if hint else error


def _start(run: Run) -> None:
    call, name, hint = _parse(run.read(0).tobytes())
    if call.kind in RESHAPING:
        call, room = call._replace(splits=run.read(2).tolist()), None
        run.write(1, [])
    else:
        room = run.room_like(1, 1)
    source, ticket = run.input(1), next(_tickets)
    run.write(0, ticket)
    deferred = Deferred(call, name)
    _started[ticket] = _Started(deferred.outcome, source, room, hint)
    deferred.release(_preparer(source, room))
    run.end()


def _preparer(source: Tensor, room: Tensor | None) -> Callable[[str], Exchange]:
    def prepare(name: str) -> Exchange:
        values = source.view()
        _speed.count(values.nbytes)
        if room is None:
            return arrays.reshaped(values, name)
        return arrays.into(values, room.view(), name)

    return prepare


def _finish(run: Run) -> None:
    # The outcome keeps its callback, which must not keep the tensors in turn.
    ticket = int(run.read(0))

    def deliver() -> None:
        started = _started.pop(ticket)
        try:
            result, received = started.outcome.result()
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
    ["description: uint8", "tensor: T", "splits: int64"],
    ["ticket: int64", "room: T"],
    _start,
)
_c_api.register(FINISH, ["ticket: int64"], ["result: T", "received: int64"], _finish)
