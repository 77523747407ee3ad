"""Runs a process as a job's scheduler or as one of its servers.

A job of one worker needs neither, unless that worker sets BYTEPS_FORCE_DISTRIBUTED. BytePS's
scripts set the variable on the worker alone, so the scheduler and the servers cannot tell whether
they are needed. They stand by for BYTEPS_TIMEOUT, and exit without an error if no worker comes.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from .._config.settings import Settings
from .._errors import ConfigError, Error
from .._host import network
from .._log import logger
from .._native import core
from . import core_log, start, status_client
from .grace import GracePeriod

_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 5.0


def serve(settings: Settings) -> None:
    """Be the scheduler or a server until the job ends, or a grace period does."""
    if settings.role == "worker":
        raise ConfigError("DMLC_ROLE must be server or scheduler to serve.")
    core_log.apply_level(settings)
    with GracePeriod(settings) as grace:
        if settings.role == "server":
            if settings.distributed or _stand_by_as_server(settings):
                _run_server(_forced(settings), grace)
        elif settings.distributed:
            _run_scheduler(start.start_scheduler(settings), grace)
        elif scheduler := _stand_by_as_scheduler(settings):
            _run_scheduler(scheduler, grace)


def _run_scheduler(scheduler: core.Scheduler, grace: GracePeriod) -> None:
    grace.job_has_begun = _own_job_has_begun
    scheduler.wait_ended()


def _run_server(settings: Settings, grace: GracePeriod) -> None:
    node = start.start_node(settings)
    grace.on_request = lambda: node.leave_tables()  # Whichever node is the latest by then.
    node.wait_started()
    grace.job_has_begun = lambda: True
    node.wait_for_regrouping()
    while node.is_regrouping:
        # The old node's link to the scheduler must stay open until the new one has registered.
        former, node = node, start.start_node(settings, former=node, holders=node.holders)
        node.wait_for_regrouping()
        del former
    node.wait_ended()


def _own_job() -> status_client.Snapshot | None:
    """Ask the scheduler in this process for the job's state. None if it has ended."""
    for scheduler in status_client.local_schedulers():
        if scheduler.pid == os.getpid():
            return status_client.ask(scheduler, _ANSWER_SECONDS)
    return None


def _own_job_has_begun() -> bool:
    with suppress(Error, OSError):
        return (job := _own_job()) is None or job.stage is not status_client.Stage.GATHERING
    return True  # In doubt, give the ranks their grace period.


def _forced(settings: Settings) -> Settings:
    return replace(settings, force_distributed=True)


def _has_worker(job: status_client.Snapshot) -> bool:
    return job.stage is not status_client.Stage.GATHERING or any(
        not role.is_server for role in job.roles
    )


def _stand_by_as_scheduler(settings: Settings) -> core.Scheduler | None:
    scheduler = None

    def has_worker() -> bool:
        nonlocal scheduler
        if scheduler is None:
            network.resolve("DMLC_PS_ROOT_URI", settings.scheduler_host)  # This fails fast.
            timeout = settings.timeout + settings.start_timeout
            scheduler = start.start_scheduler(replace(_forced(settings), start_timeout=timeout))
        return (job := _own_job()) is None or _has_worker(job)

    return scheduler if _stand_by(settings, has_worker) else None


def _stand_by_as_server(settings: Settings) -> bool:
    def has_worker() -> bool:
        ip = network.resolve("DMLC_PS_ROOT_URI", settings.scheduler_host)
        scheduler = status_client.Scheduler(start.over_tcp(settings, ip), "The scheduler")
        return _has_worker(status_client.ask(scheduler, _ANSWER_SECONDS))

    return _stand_by(settings, has_worker)


def _stand_by(settings: Settings, has_worker: Callable[[], bool]) -> bool:
    """Return whether a worker comes within BYTEPS_TIMEOUT.

    An error only means "not yet", since the variables of such a job often hold made-up addresses.
    """
    text = f"DMLC_NUM_WORKER is 1, so the job needs no {settings.role}"
    is_counted = settings.role == "scheduler" or settings.servers > 0
    if not (is_counted and settings.scheduler_host and settings.scheduler_port):
        logger.warning(f"{text}.")
        return False
    logger.warning(
        f"{text}, unless its worker has BYTEPS_FORCE_DISTRIBUTED=1. Waiting for such a worker."
    )
    deadline, problem = time.monotonic() + settings.timeout, ""
    while time.monotonic() < deadline:
        try:
            if has_worker():
                return True
            problem = ""
        except Error as error:
            problem = f" {error}"
        time.sleep(_POLL_SECONDS)
    logger.warning(
        f"None has come within BYTEPS_TIMEOUT.{problem} With BYTEPS_FORCE_DISTRIBUTED=1 on every "
        f"role, the {settings.role} waits for BYTEPS_START_TIMEOUT."
    )
    return False
