"""The logger "byteps_like", through which every line for the user goes, the core's included.

By default it writes warnings and errors to standard error, each behind "byteps_like: ". A script
may change its level and its handlers as it would for any other logger. For example, this hands the
lines to the root logger:

    logger = logging.getLogger("byteps_like")
    logger.handlers.clear()
    logger.propagate = True
"""

from __future__ import annotations

import logging
import os
import select
import sys
from contextlib import suppress
from typing import TextIO


class _StderrHandler(logging.Handler):
    """Writes each line to the current `sys.stderr` in one call, and holds no lock meanwhile.

    If nobody reads standard error, a background thread may block here for good. Python's exit would
    then hang on the handler's lock, or abort on the lock of the stream's buffer.
    """

    @property
    def stream(self) -> TextIO:
        return sys.stderr

    def handle(self, record: logging.LogRecord) -> bool:
        is_wanted = bool(self.filter(record))
        if is_wanted:
            self.emit(record)
        return is_wanted

    def emit(self, record: logging.LogRecord) -> None:
        line, stream = f"{self.format(record)}\n", self.stream
        with suppress(AttributeError, OSError, ValueError):  # It is None, broken or closed.
            if stream is sys.__stderr__:
                _write_all(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
            else:
                stream.write(line)
                stream.flush()


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another process has made the descriptor non-blocking.
            select.select([], [descriptor], [])


logger = logging.getLogger("byteps_like")

# A script that has set the logger up before this import keeps its choices.
if not logger.handlers:
    _handler = _StderrHandler()
    _handler.setFormatter(logging.Formatter("byteps_like: %(message)s"))
    logger.addHandler(_handler)
    # Frameworks configure the root logger on their own, which would show each line twice.
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)


def keep_enabled() -> None:
    """Undo a side effect of `logging.config`, which by default disables every existing logger.

    A job could then fail without a word. A script that wants fewer lines sets the logger's level.
    """
    logger.disabled = False
