"""A thread that tells listeners of their operations' progress. It starts with the first one."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

from . import _basics, _membership
from ._roles import core

ENDED = -1

_lock = threading.Lock()
_tickets = itertools.count(1)
_listeners: dict[int, Callable[[int], None]] = {}
_thread: threading.Thread | None = None


def follow(pending: core.Pending, listener: Callable[[int], None]) -> None:
    """The listener gets the number of each piece that is final, then ENDED. It must not wait."""
    global _thread
    with _lock:
        if pending.poll():  # The thread may have gone with the job.
            ticket = 0
        else:
            ticket = next(_tickets)
            _listeners[ticket] = listener
            pending.follow(ticket)
            if _thread is None:
                _thread = threading.Thread(
                    target=_run, args=[_basics.node()], name="bps-notices", daemon=True
                )
                _thread.start()
    if not ticket:
        listener(ENDED)


def _run(node: core.Node) -> None:
    while (notices := node.next_notices()) is not None:
        for ticket, piece in notices:
            _tell(node, ticket, piece)
    with _lock:
        latecomers = list(_listeners)
    for ticket in latecomers:
        _tell(node, ticket, ENDED)


def _tell(node: core.Node, ticket: int, piece: int) -> None:
    try:
        (_listeners.pop(ticket) if piece == ENDED else _listeners[ticket])(piece)
    except Exception as error:  # Somebody would wait for that listener for ever.
        _membership.abandon(node, error)


def _stop() -> None:
    global _thread
    thread, _thread = _thread, None
    if thread is not None:
        thread.join(10)


_basics.after_leaving.append(_stop)
