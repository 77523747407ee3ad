"""Under BYTEPS_DDP, stops ranks that would each train a model of their own."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import sys
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._config.settings import RANK_OF_PARENT, setting
from ..._errors import NO_GROUP_ADVICE, ConfigError
from ..._job.components import Component
from ..._job.state import job
from ..._log import logger
from ..._native import core
from ..._ops import operations

# A rank sets this to its number and its job's port. A process that inherits the same value is a
# child of that rank, and is not expected to form a group.
_RANK_OF_PROCESS = "_BYTEPS_DDP_RANK"


def _world_size() -> str | None:
    """The launcher's number of ranks, if this process is one of several."""
    size = os.environ.get("WORLD_SIZE", "1")
    is_child = multiprocessing.parent_process() is not None or RANK_OF_PARENT in os.environ
    return None if size == "1" or (is_child and not job.can_exchange) else size


class Guard(Component):
    """Once armed, fails a rank that steps without any exchange, or ends without a group.

    Attributes:
        idle_calls: How many of this process's calls have only formed a group, or were barriers.
    """

    def __init__(self) -> None:
        self.idle_calls = 0
        self._has_entered = self._has_stepped = False

    def open(self) -> None:
        self._has_entered = True

    def arm(self) -> None:
        register_optimizer_step_pre_hook(self._check_first_step)
        identity = " ".join(os.environ.get(name, "") for name in ("RANK", "MASTER_PORT"))
        is_first = os.environ.get(_RANK_OF_PROCESS) != identity
        os.environ[_RANK_OF_PROCESS] = identity
        if is_first and not setting("launcher_pipe"):  # Our own launchers see to it themselves.
            atexit.register(self._check_exit)

    def _check_first_step(self, *_: Any) -> None:
        if self._has_stepped or (size := _world_size()) is None:
            return
        if operations.started() <= self.idle_calls:
            raise ConfigError(
                f"An optimizer is about to step, but this rank has exchanged no tensor yet, so the "
                f"{size} ranks would train separate models. {NO_GROUP_ADVICE}"
            )
        self._has_stepped = True

    def _check_exit(self) -> None:
        is_launcher = "torch.distributed.launcher" in sys.modules  # Such as a torchrun under srun.
        size = _world_size()
        if size and not (self._has_entered or is_launcher or job.script.uncaught):
            logger.error(
                f"This rank has ended without forming a process group, so each of the {size} ranks "
                f"has run alone. {NO_GROUP_ADVICE}"
            )
            core.turn_success_into_failure()
