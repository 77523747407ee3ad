"""Changes a running job's ranks. Each set of them is a generation of the job."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from . import _basics
from ._errors import UsageError
from ._membership import has_lasting_scheduler
from ._operations import whole_number
from ._settings import Settings, read_settings, setting

# For what a plugin has made in one generation, and must bring in line with a newcomer's.
after_resizing: list[Callable[[], None]] = []
_suspended: tuple[Settings, int, int] | None = None  # With the rank and the size.


def suspend() -> None:
    """Leave the job until `resume()`. It returns when every rank has suspended or ended.

    The scheduler and the servers stay. A rank that is no longer wanted may simply exit.
    """
    global _suspended
    former = _basics.job_settings(), _basics.rank(), _basics.size()
    _basics.step_aside()
    _suspended = former


def resume(
    num_workers: int, num_servers: int, global_rank: int | None = None, context: Any = None
) -> None:
    """After `suspend()`, join the job again when it has so many workers and servers.

    Without `global_rank`, ranks follow DMLC_WORKER_ID as at the start. `context` has no effect.
    """
    global _suspended
    if _suspended is None or _basics.is_initialized():
        raise UsageError("resume() must follow suspend().")
    settings, rank, size = _suspended
    changes = {
        "DMLC_NUM_WORKER": str(whole_number(num_workers, "num_workers", 32)),
        "DMLC_NUM_SERVER": str(whole_number(num_servers, "num_servers", 32)),
        "BYTEPS_FORCE_DISTRIBUTED": str(int(settings.distributed)),
        "BYTEPS_GLOBAL_RANK": "",
    }
    if global_rank is not None:
        changes["BYTEPS_GLOBAL_RANK"] = str(whole_number(global_rank, "global_rank", 32))
        changes["DMLC_WORKER_ID"] = ""
    can_change = has_lasting_scheduler()
    if can_change:
        read_settings(os.environ | changes)
        os.environ.update(changes)
    elif num_workers != settings.workers or global_rank not in (None, rank):
        raise UsageError(
            f"This job has no scheduler process, so it can resume only with num_workers="
            f"{settings.workers} and the same ranks. To change them, start it with `bpslaunch`."
        )
    _suspended = None
    _basics.enter()
    if not can_change and _basics.size() != size:
        raise UsageError("A job that met through init_method cannot resume. Use `torchrun`.")
    _catch_up()


def regroup() -> None:
    """Join an elastic job's next generation, of whoever is alive and whoever has come."""
    former = _basics.node()
    _basics.step_aside()
    _basics.enter(regroups=True)
    _catch_up()
    if _basics.rank() == 0 and setting("log_level") != "SILENT":
        cause = former.cause_of_recess.decode(errors="replace") or "New workers have come."
        ranks = f"{_basics.size()} rank" + "s" * (_basics.size() > 1)
        print(f"byteps_like: {cause} The job goes on with {ranks}.", file=sys.stderr)


def _catch_up() -> None:
    gc.collect()  # What the script has dropped must be gone on every rank alike.
    for errand in after_resizing:
        errand()
