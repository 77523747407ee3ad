"""The logger "byteps_like.launcher", for the launcher's own lines on standard error.

Each line starts with "bps: ". A record may name another program, as in
`logger.error(text, extra={"program": "bpslaunch"})`.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def _write_to_stderr(line: bytes) -> None:
    # This bypasses sys.stderr. If the reader is gone, a line left in that buffer would make Python
    # exit with 120 in place of the job's status.
    with suppress(OSError):
        os.write(2, line)


class _LineHandler(logging.Handler):
    """Writes each line in one call, so that it does not mix with the output of the ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.write: Callable[[bytes], None] = _write_to_stderr

    def emit(self, record: logging.LogRecord) -> None:
        self.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))


_handler = _LineHandler()
_handler.setFormatter(logging.Formatter("%(program)s: %(message)s", defaults={"program": "bps"}))

logger = logging.getLogger("byteps_like.launcher")
logger.addHandler(_handler)
logger.propagate = False  # The parent's handler would repeat each line under its own prefix.
logger.setLevel(logging.INFO)  # BYTEPS_LOG_LEVEL is for the job, and must not hide why it failed.


@contextmanager
def redirected(write: Callable[[bytes], None]) -> Iterator[None]:
    """Pass each line to `write` for the length of a block, in place of standard error."""
    previous, _handler.write = _handler.write, write
    try:
        yield
    finally:
        _handler.write = previous
