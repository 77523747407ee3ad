"""The environment variables through which a rank tells other code its position.

They are for the script, for other libraries and for child processes, which can be reached in no
other way. This package's own settings are passed as `Settings` values instead.
"""

from __future__ import annotations

import os

from .._config.settings import RANK_OF_PARENT, Settings
from .generation import Position


def export_position(position: Position, settings: Settings) -> None:
    """Publish the position of a rank that has just entered a generation."""
    if position.size > 1:
        os.environ[RANK_OF_PARENT] = " ".join(map(str, position))
    if settings.launcher_pipe:  # A launcher can only guess these for a job of several hosts.
        os.environ.update(dict.fromkeys(("RANK", "HOROVOD_RANK"), str(position.rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "HOROVOD_SIZE"), str(position.size)))


def withdraw_position() -> None:
    """Let processes that start from now on be ranks of their own."""
    os.environ.pop(RANK_OF_PARENT, None)


def position_of_parent() -> Position | None:
    """The position of the rank that has started this process, if a rank has."""
    text = os.environ.get(RANK_OF_PARENT)
    return Position(*map(int, text.split())) if text else None
