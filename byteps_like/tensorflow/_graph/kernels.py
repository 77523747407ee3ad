"""The ops that make up a collective in a graph.

Start submits a tensor. In a function the Starts run in the program's order (`ordering`), which
numbers the calls. Start returns two *ids*: one for Finish, and the call's number.
Finish returns the result.

From TensorFlow 2.22 on, Finish holds no thread while it waits. Before 2.22 a waiting kernel blocks
a thread of the inter-op pool. There a third op, Wait, waits for all tensors of one call, such as
all gradients of a step. So the call blocks only one thread, and its Finishes never wait.

A collective may be behind a *gate*, which another op has closed. Its Start still returns at once,
so that it holds up no later Start, but the tensor is submitted only when the gate has opened.
"""

from __future__ import annotations

import functools
import itertools
import json
from concurrent import futures
from typing import Any, NamedTuple

from ..._errors import MismatchError, StallError
from ..._job.components import Component
from ..._job.process_sets import ProcessSet, global_process_set, in_this_order
from ..._job.state import job
from ..._ops.calls import RESHAPING
from ..._ops.codecs import Codec
from ..._ops.operations import Call, Exchange, Kind, Op
from ..._ops.ordered_calls import OrderedCall
from .._requests import Request, name_with, number_of, unpack, with_hint, wrap
from . import c_api
from .c_api import KernelRun, Tensor

START, WAIT, FINISH = "BytepsLikeStart", "BytepsLikeWait", "BytepsLikeFinish"

# The indices of Start's inputs and outputs, and of Finish's outputs. See the end of this file.
_DESCRIPTION, _TENSOR, _ROWS, _TABLE_ROWS, _FACTORS, _NUMBER = range(6)
_IDS, _BUFFER = range(2)
_RESULT, _RECEIVED = range(2)

_THREADS_MAY_BE_BLOCKED = (
    "Before TensorFlow 2.22, a collective blocks a thread of the inter-op pool while it waits. If "
    "the ranks reach a graph's collectives in different orders, all threads can be blocked. Make "
    "the calls in one order or as one grouped call, set inter_op_parallelism_threads to at least "
    "the number of independent calls, or upgrade TensorFlow."
)


class _Described(NamedTuple):
    """What `describe` has encoded. See `Request`, but `gate` is only the gate's key."""

    call: Call
    name: str | None
    has_number: bool
    is_counted: bool
    hint: str
    gate: str | None


class _Started(NamedTuple):
    """A collective between its Start and its Finish."""

    outcome: futures.Future[tuple[Any, list[int]]]
    source: Tensor  # Keeps the input's memory alive.
    buffer: Tensor | None  # For the result, if its shape is known in advance.
    hint: str


class _GraphCollectives(Component):
    """What the ops of all graphs refer to by number or key. A graph may outlive a generation."""

    def __init__(self) -> None:
        self.started: dict[int, _Started] = {}
        self.ids = itertools.count()
        self.codecs: dict[int, Codec] = {}
        self.gates: dict[str, futures.Future[None]] = {}  # The latest under each key.


def close_gate(key: str) -> futures.Future[None]:
    """Hold back the next collectives behind this key, until the future has a result or an error."""
    gates = job.component(_GraphCollectives).gates
    gates[key] = gate = futures.Future[None]()
    return gate


def encode_ranks(ranks: ProcessSet) -> list[int] | None:
    """A process set as a graph's constant holds it. The global set's ranks may change later."""
    return None if ranks is global_process_set else ranks.ranks


def decode_ranks(ranks: list[int] | None) -> ProcessSet:
    return global_process_set if ranks is None else in_this_order(ranks)


def describe(request: Request) -> bytes:
    """Encode the arguments that are the same in every run. A graph holds them as a constant."""
    call = request.call
    if call.codec is not None:
        job.component(_GraphCollectives).codecs[id(call.codec)] = call.codec
    fields = {
        "name": request.name,
        "has_number": request.number is not None,
        "has_numbered_name": call.has_numbered_name,
        "is_counted": request.is_counted,
        "hint": request.hint,
        "gate": request.gate and request.gate.key,
        "kind": call.kind.name,
        "ranks": encode_ranks(call.process_set),
        "op": call.op.name,
        "root_rank": int(call.root_rank),
        "priority": int(call.priority),
        "prescale": float(call.prescale),
        "postscale": float(call.postscale),
        "codec": call.codec and id(call.codec),
    }
    return json.dumps(fields).encode()


@functools.lru_cache(maxsize=1 << 14)
def _decode(description: bytes) -> _Described:
    fields = json.loads(description)
    call = Call(
        getattr(Kind, fields["kind"]),
        decode_ranks(fields["ranks"]),
        op=getattr(Op, fields["op"]),
        root_rank=fields["root_rank"],
        priority=fields["priority"],
        prescale=fields["prescale"],
        postscale=fields["postscale"],
        codec=fields["codec"] and job.component(_GraphCollectives).codecs[fields["codec"]],
        has_numbered_name=fields["has_numbered_name"],
    )
    return _Described(call, *(fields[key] for key in _Described._fields[1:]))


def _start(run: KernelRun) -> None:
    call, name, has_number, is_counted, hint, gate = _decode(run.read(_DESCRIPTION).tobytes())
    buffer = None
    if call.kind == Kind.ROWS:
        call = call._replace(row_ids=run.read(_ROWS), table_rows=int(run.read(_TABLE_ROWS)))
    elif call.kind in RESHAPING:
        call = call._replace(splits=run.read(_ROWS).tolist())
    else:
        buffer = run.output_like(_TENSOR, _BUFFER)
    if buffer is None:
        run.write(_BUFFER, [])
    if call.codec is not None:
        call = call._replace(lr_and_loss_scale=run.read(_FACTORS).tolist())
    collectives = job.component(_GraphCollectives)
    source, collective_id = run.input(_TENSOR), next(collectives.ids)
    ordered = OrderedCall(call, name_with(name, run.read(_NUMBER)) if has_number else name)
    run.write(_IDS, [collective_id, number_of(call, name, is_counted, ordered.number)])
    collectives.started[collective_id] = _Started(ordered.outcome, source, buffer, hint)
    output = None if buffer is None else buffer.view()

    def prepare(name: str) -> Exchange:
        return wrap(call, source.view(), name, output)

    if gate is None:
        ordered.release(prepare)
    else:
        ordered.release_after(collectives.gates[gate], prepare)
    run.end()


def _wait(run: KernelRun) -> None:
    """Block until all have ended, well or not. The core ends each by BYTEPS_STALL_TIMEOUT."""
    started = job.component(_GraphCollectives).started
    futures.wait([started[one].outcome for one, _ in run.read(0).tolist()])
    run.end()


def _finish(run: KernelRun) -> None:
    started, collective_id = job.component(_GraphCollectives).started, int(run.read(0)[0])

    # The outcome keeps this callback, so the callback must not keep the tensors: it looks them up.
    def deliver() -> None:
        collective = started.pop(collective_id)
        try:
            result, received = unpack(*collective.outcome.result())
        except MismatchError as error:
            raise with_hint(error, collective.hint) from None
        except StallError as error:
            if c_api.HAS_ASYNC_KERNELS:
                raise
            raise StallError(f"{error} {_THREADS_MAY_BE_BLOCKED}") from None
        if collective.buffer is None:
            run.write(_RESULT, result)
        else:
            run.set_output(_RESULT, collective.buffer)
        run.write(_RECEIVED, received)

    started[collective_id].outcome.add_done_callback(lambda _: run.end(deliver))


c_api.register(
    START,
    [
        "description: uint8",
        "tensor: T",
        "rows: int64",
        "table_rows: int64",
        "factors: float64",
        "number: int64",
    ],
    ["ids: int64", "buffer: T"],
    _start,
)
c_api.register(WAIT, ["ids: T"], [], _wait)
c_api.register(FINISH, ["ids: int64"], ["result: T", "received: int64"], _finish)
