"""Works out from the environment who has started this process, and so what its settings are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .._config.settings import VARIABLES, Settings, check_features_fit, read_settings, read_some
from .._errors import ConfigError
from .._host.threads import share_threads
from .._native import core
from . import tasks, torchrun
from .rendezvous import as_worker, hold_rendezvous
from .rendezvous_address import open_rendezvous
from .torchrun import Store

_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE")


def find_job(
    environ: Mapping[str, str], store: Store | None, attempt: int
) -> tuple[Settings, core.Scheduler | None]:
    """Return this rank's settings, and the job's scheduler if this rank has had to start it.

    Args:
        environ: The environment's variables.
        store: The store of torch.distributed, if `init_process_group` is the caller.
        attempt: How often this process has called this before. It keeps each rendezvous apart.
    """
    variables = {name: value.strip() for name, value in environ.items() if value.strip()}
    variables = tasks.without_filled_in(variables)
    if variables.keys() & {"BYTEPS_LOCAL_SIZE", "BYTEPS_LOCAL_RANK"}:
        return read_settings(variables), None
    if "BYTEPS_MIN_RANKS" in variables and "DMLC_PS_ROOT_URI" not in variables:
        return _find_elastic_job(variables, store, attempt)
    if settings := torchrun.worker_settings(variables, store):
        return settings, None
    settings, task = read_settings(variables), tasks.claim(variables, store.size if store else None)
    scheduler = None
    if "DMLC_NUM_WORKER" in variables:
        if store and task is None and settings.worker_id is None and settings.global_rank is None:
            # As under Ray Train, only the store knows the ranks.
            return hold_rendezvous(torchrun.StoreRendezvous(store, variables), settings)
        if (
            task is None
            or task.size == 1
            or (settings.worker_id is not None and settings.workers > 1)
        ):
            return settings, None  # This process is a whole worker.
        task.check_workers(settings.workers)
        settings = as_worker(variables, task.assignment, task.job)
    elif settings.servers and (store or task or "WORLD_SIZE" in variables):
        raise ConfigError(
            "DMLC_NUM_SERVER is set, but servers need a scheduler of their own. Start one, and "
            "give every role DMLC_NUM_WORKER, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT."
        )
    elif store := store or torchrun.open_store(variables, settings):
        settings, scheduler = hold_rendezvous(torchrun.StoreRendezvous(store, variables), settings)
    elif task is None:
        _refuse_to_train_alone(variables)
    elif task.assignment.local_size == task.size:
        settings = as_worker(variables, task.assignment, task.job)
    else:
        settings, scheduler = _meet_at_rank_0(task, variables, settings, attempt)
    if task is not None:
        share_threads(settings.local_size)
    return settings, scheduler


def _meet_at_rank_0(
    task: tasks.Task, variables: Mapping[str, str], settings: Settings, attempt: int
) -> tuple[Settings, core.Scheduler | None]:
    with open_rendezvous(task, variables, settings, attempt) as rendezvous:
        return hold_rendezvous(rendezvous, replace(settings, token=rendezvous.token))


def _find_elastic_job(
    variables: Mapping[str, str], store: Store | None, attempt: int
) -> tuple[Settings, core.Scheduler | None]:
    """Find an elastic job that names no scheduler. Rank 0 starts one, even on a single host."""
    task = tasks.claim(variables, store.size if store else None)
    if task is None or variables.keys() & {"DMLC_NUM_WORKER", "DMLC_NUM_SERVER"}:
        return read_settings(variables), None  # This raises, and names what is missing.
    check_features_fit(variables)
    others = {name: value for name, value in variables.items() if name != "BYTEPS_MIN_RANKS"}
    settings = replace(read_settings(others), min_ranks=read_some(variables, "min_ranks").min_ranks)
    settings, scheduler = _meet_at_rank_0(task, variables, settings, attempt)
    share_threads(settings.local_size)
    return settings, scheduler


def as_variables(settings: Settings) -> dict[str, str]:
    """Return the variables with which a rank finds its job again, without another rendezvous."""
    found = ("scheduler_host", "scheduler_port", "workers", "local_rank", "local_size", "launch")
    return {VARIABLES[name]: str(getattr(settings, name)) for name in (*found, "token")}


def _refuse_to_train_alone(variables: Mapping[str, str]) -> None:
    """Raise if some launcher has started several ranks, and this one cannot find the others."""
    for name in _SIZES + ("SLURM_STEP_NUM_TASKS",) * tasks.is_slurm_task(variables):
        if variables.get(name, "1") not in ("0", "1") and tasks.OWNER not in variables:
            raise ConfigError(
                f"{name} is {variables[name]}, but this process cannot find the others, so each "
                "would train alone. Call init() in the processes that `bps run`, `bpslaunch`, "
                "`torchrun`, `srun` or `mpirun` starts, or set BYTEPS_LOCAL_SIZE=1 if that is "
                "meant."
            )
