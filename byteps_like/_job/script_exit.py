"""Learns when the script ends, and whether an exception has ended it."""

from __future__ import annotations

import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from .._native import core


class ScriptExit:
    """Watches this process's script.

    Attributes:
        uncaught: The exception that has ended the script, or None. Exit handlers read it.
    """

    def __init__(self) -> None:
        self.uncaught: BaseException | None = None
        # sys.last_value cannot tell this, since pytest and others leave handled exceptions there.
        core.on_uncaught_exception(self._record)

    def _record(self, error: BaseException) -> None:
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if threading.current_thread() is threading.main_thread() and not is_interactive:
            self.uncaught = error


def at_multiprocessing_exit(handler: Callable[[BaseException | None], None]) -> None:
    """If `multiprocessing` has started this process, call `handler` at its end with its failure.

    A child that `multiprocessing` has forked exits without running the handlers of `atexit`.
    """
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, lambda: handler(_failure_of_child()), exitpriority=0)


def _failure_of_child() -> BaseException | None:
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        # torch.multiprocessing turns an exception into sys.exit(1), with that as the context.
        return (error.__context__ or error) if error.code else None
    return error


def flush_output() -> None:
    """Write what the script has printed, before a wait for other ranks that may be long."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
