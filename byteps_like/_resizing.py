"""Changes a running job's ranks. Each set of them is a generation of the job."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from . import _basics
from ._errors import UsageError
from ._operations import whole_number
from ._settings import read_settings, setting

# For what a plugin has made in one generation, and must bring in line with a newcomer's.
after_resizing: list[Callable[[], None]] = []
_was_distributed: bool | None = None  # None unless this rank is suspended.


def suspend() -> None:
    """Leave the job until `resume()`. It returns when every rank has suspended or ended.

    The scheduler and the servers stay. A rank that is no longer wanted may simply exit.
    """
    global _was_distributed
    was_distributed = read_settings(os.environ).distributed
    _basics.step_aside()
    _was_distributed = was_distributed


def resume(
    num_workers: int, num_servers: int, global_rank: int | None = None, context: Any = None
) -> None:
    """After `suspend()`, join the job again when it has so many workers and servers.

    Without `global_rank`, ranks follow DMLC_WORKER_ID as at the start. `context` has no effect.
    """
    global _was_distributed
    if _was_distributed is None or _basics.is_initialized():
        raise UsageError("resume() must follow suspend().")
    changes = {
        "DMLC_NUM_WORKER": str(whole_number(num_workers, "num_workers", 32)),
        "DMLC_NUM_SERVER": str(whole_number(num_servers, "num_servers", 32)),
        "BYTEPS_FORCE_DISTRIBUTED": str(int(_was_distributed)),
        "BYTEPS_GLOBAL_RANK": "",
    }
    if global_rank is not None:
        changes["BYTEPS_GLOBAL_RANK"] = str(whole_number(global_rank, "global_rank", 32))
        changes["DMLC_WORKER_ID"] = ""
    read_settings(os.environ | changes)
    os.environ.update(changes)
    _was_distributed = None
    _basics.enter(resumes=True)
    _catch_up()


def regroup() -> None:
    """Join an elastic job's next generation, of whoever is alive and whoever has come."""
    former = _basics.node()
    _basics.step_aside()
    _basics.enter()
    _catch_up()
    if _basics.rank() == 0 and setting("log_level") != "SILENT":
        cause = former.cause_of_recess.decode(errors="replace") or "New workers have come."
        ranks = f"{_basics.size()} rank" + "s" * (_basics.size() > 1)
        print(f"byteps_like: {cause} The job goes on with {ranks}.", file=sys.stderr)


def _catch_up() -> None:
    gc.collect()  # What the script has dropped must be gone on every rank alike.
    for errand in after_resizing:
        errand()
