"""Jobs that another program has started: torchrun, srun or mpirun.

With DMLC_* variables too, that engine only stands in for bpslaunch on the workers. Without them
the ranks meet, and rank 0 runs the scheduler on a thread.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .._errors import ConfigError
from .._roles import core
from .._settings import Settings, read_settings
from . import tasks, torchrun
from .meeting import as_worker, meet
from .threads import share_threads
from .torchrun import Store

__all__ = ["Store", "organise"]

_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE")


def organise(
    environ: Mapping[str, str], store: Store | None, generation: int
) -> tuple[Settings, core.Scheduler | None]:
    """This rank's settings, and the scheduler if it has had to start one for several hosts."""
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    if given.keys() & {"BYTEPS_LOCAL_SIZE", "BYTEPS_LOCAL_RANK"}:
        return read_settings(given), None
    if settings := torchrun.worker_settings(given, store):
        return settings, None
    settings, task = read_settings(given), tasks.claim(given, store.size if store else None)
    scheduler = None
    if "DMLC_NUM_WORKER" in given:
        if (
            task is None
            or task.size == 1
            or (settings.worker_id is not None and settings.workers > 1)
        ):
            return settings, None  # This process is a whole worker.
        task.check_workers(settings.workers)
        settings = as_worker(given, task.place, task.job)
    elif settings.servers and (store or task or "WORLD_SIZE" in given):
        raise ConfigError(
            "DMLC_NUM_SERVER is set, but servers need a scheduler of their own. Start one, and "
            "give every role DMLC_NUM_WORKER, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT."
        )
    elif store := store or torchrun.open_store(given, settings):
        settings, scheduler = meet(torchrun.StoreMeeting(store, given, generation), settings)
    elif task is None:
        _refuse_to_train_alone(given)
    elif task.place.local_size == task.size:
        settings = as_worker(given, task.place, task.job)
    else:
        from .venue import gather  # Only this case needs ZeroMQ, which is slow to import.

        with gather(task, given, settings, generation) as gathering:
            settings, scheduler = meet(gathering, replace(settings, token=gathering.token))
    if task is not None:
        share_threads(settings.local_size)
    return settings, scheduler


def _refuse_to_train_alone(given: Mapping[str, str]) -> None:
    for name in _SIZES + ("SLURM_STEP_NUM_TASKS",) * tasks.is_slurm_task(given):
        if given.get(name, "1") not in ("0", "1") and tasks.OWNER not in given:
            raise ConfigError(
                f"{name} is {given[name]}, but this process cannot find the others, so each would "
                "train alone. Call init() in the processes that `bps run`, `bpslaunch`, "
                "`torchrun`, `srun` or `mpirun` starts, or set BYTEPS_LOCAL_SIZE=1 if that is "
                "meant."
            )
