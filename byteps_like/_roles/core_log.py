"""Sends the core's lines to the logger, and applies BYTEPS_LOG_LEVEL.

The core queues its lines, and a thread of its own, "bps-log", passes each to `_log_line`. From the
interpreter's exit on, that thread writes to standard error itself. See transports/log.h.
"""

from __future__ import annotations

import atexit
import logging
import os
import select
import threading
from contextlib import suppress

from .._config.settings import Settings, read_some
from .._errors import ConfigError
from .._log import keep_enabled, logger
from .._native import core
from .stacks import describe_stacks

_LEVELS = {"INFO": logging.INFO, "WARNING": logging.WARNING, "SILENT": logging.ERROR}


def apply_level(settings: Settings) -> None:
    """Set the logger's level if a variable or a flag gives one. Otherwise the script's stands."""
    if settings.log_level is not None:
        logger.setLevel(_LEVELS[settings.log_level])
    _share_level()


def _share_level() -> None:
    """Tell the core the logger's level, for the lines that it has to write without Python."""
    keep_enabled()
    core.set_log_level(next(filter(logger.isEnabledFor, _LEVELS.values()), logging.CRITICAL))


def _log_line(level: int, message: str) -> None:
    _share_level()
    if not logger.isEnabledFor(level):
        return
    if level == core.WARNING_WITH_STACK:
        level, message = logging.WARNING, f"{message}\n{describe_stacks()}"
    _wait_until_streams_have_room()
    # On a foreign thread, `logging` would leave an entry in threading.enumerate() for good, which
    # raises when a script joins all of its threads. Thread.join() would leave one too.
    is_logged = threading.Event()

    def log() -> None:
        try:
            logger.log(level, message)
        finally:
            is_logged.set()

    try:
        threading.Thread(target=log, name="bps-log", daemon=True).start()
    except RuntimeError:  # The process has run out of threads, or is exiting.
        log()
    is_logged.wait()


def _wait_until_streams_have_room() -> None:
    """Wait for a stalled reader here, since a handler would wait with locks that exit needs."""
    for handler in [*logger.handlers, *(logging.root.handlers if logger.propagate else [])]:
        if (stream := getattr(handler, "stream", None)) is not None:
            with suppress(Exception):  # Streams without a descriptor raise all kinds of errors.
                select.select([], [stream], [])


def _disconnect() -> None:
    _share_level()
    core.close_log_sink()


core.set_log_sink(_log_line)
# Exit handlers run in reverse order. So this one runs after the job's, which needs this module,
# and before `logging` closes its handlers.
atexit.register(_disconnect)
with suppress(ConfigError):  # Reading the settings for a role reports a wrong value.
    apply_level(read_some(os.environ, "log_level"))
