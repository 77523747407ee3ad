"""A rank's part in one generation of a job, and whether this process may have one."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass

from ._errors import ConfigError, Error
from ._roles import core
from ._settings import Settings


def abandon(node: core.Node, error: BaseException) -> None:
    """End the job for everybody, with this as the cause."""
    line = " ".join(filter(None, map(str.strip, str(error).splitlines())))  # Every role's last.
    text = f"stopped with {type(error).__name__}" + (f": {line}" if line else "")
    text += "" if text.endswith((".", "!", "?")) else "."
    node.abandon(text.encode(errors="replace").decode())


@dataclass
class Membership:
    node: core.Node
    scheduler: core.Scheduler | None
    settings: Settings
    is_latecomer: bool = False  # Known once the job has started.
    idle: bool = False  # The script exchanges through another library, and may never use this.

    def wait_started(self) -> None:
        self.node.wait_started()
        self.is_latecomer = self.node.member.is_latecomer

    def wait_ended(self) -> None:
        try:
            self.node.wait_ended()
        except Error:
            self._wait_for_scheduler()
            raise
        self._wait_for_scheduler()

    def _wait_for_scheduler(self) -> None:
        """The other ranks hear the job's outcome from this process, so it must not go first."""
        if self.scheduler is not None:
            with suppress(Error):
                self.scheduler.wait_ended()

    def abandon(self, error: BaseException) -> None:
        abandon(self.node, error)
        with suppress(Error):
            self.wait_ended()


def has_lasting_scheduler() -> bool:
    return bool(os.environ.get("DMLC_PS_ROOT_URI", "").strip())


def check_can_join(settings: Settings) -> None:
    if settings.role != "worker":
        raise ConfigError(
            f"DMLC_ROLE is {settings.role}, but init() is for workers. "
            "Start this role with `bpslaunch`."
        )
    given = {name for name, value in os.environ.items() if value.strip()}
    if (
        settings.local_size > 1
        and "BYTEPS_LOCAL_SIZE" in given
        and "BYTEPS_LOCAL_RANK" not in given
    ):
        raise ConfigError(
            f"BYTEPS_LOCAL_SIZE is {settings.local_size}, but BYTEPS_LOCAL_RANK is not set. "
            "Start the script with `bpslaunch`, which sets it for each rank."
        )
