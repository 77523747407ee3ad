"""Run one role of a job, as the DMLC_* variables describe it.

usage: bpslaunch [COMMAND...]

DMLC_ROLE=worker starts COMMAND once for each rank of this host: BYTEPS_LOCAL_SIZE times if that
is set, else once for each visible GPU, else once. DMLC_ROLE=server and DMLC_ROLE=scheduler serve
until the job ends, and ignore COMMAND.

Every role needs DMLC_NUM_WORKER, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT, and DMLC_NUM_SERVER
if there are servers. Roles may start in any order.

example: DMLC_ROLE=worker DMLC_NUM_WORKER=2 DMLC_PS_ROOT_URI=10.0.0.1 DMLC_PS_ROOT_PORT=9000 \\
         bpslaunch python train.py
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence

from byteps_like import ConfigError, Error, __version__
from byteps_like._config.settings import Settings, read_settings
from byteps_like._config.token import job_token
from byteps_like._config.typos import warn_of_near_misses
from byteps_like._host import network
from byteps_like._host.gpus import visible_gpus
from byteps_like._roles import start

from .local import bypass
from .local.process import ExitResult
from .local.ranks import rank_tasks
from .local.supervisor import announce, supervise


def _run_worker(settings: Settings, command: Sequence[str], environ: Mapping[str, str]) -> int:
    """Run this host's ranks, and return the launcher's exit status."""
    if not command:
        raise ConfigError("A worker needs a command, as in: bpslaunch python train.py")
    if settings.distributed:
        job_token(settings)  # A missing token gives one error here, and not one from each rank.
    bypass.check_can_replace_backends(settings, environ)
    has_number = settings.workers == 1 or settings.worker_id is not None
    if settings.replaces_backends and not has_number:
        raise ConfigError(
            "BYTEPS_DDP needs DMLC_WORKER_ID, since trainers read their rank before they form a "
            "group. Number the workers from 0."
        )
    given = environ.get("BYTEPS_LOCAL_SIZE", "").strip()
    count = settings.local_size if given else max(visible_gpus(environ), 1)

    def tell_job(result: ExitResult) -> None:
        if settings.distributed:
            message = f"A worker on {socket.gethostname()} failed at its start: {result.message}"
            start.report_early_failure(settings, message)

    try:
        with network.explaining_descriptor_limit("The launcher"):
            tasks = rank_tasks(command, count, environ)
            result = supervise(tasks, min(settings.min_ranks, 1), tell_job)
    except Error as error:
        result = ExitResult(1, str(error))
    if settings.replaces_backends:
        result = bypass.judged(result, settings.workers * count, environ)
    status = announce("bpslaunch", result)
    if status and not result.known_to_job:
        tell_job(result)
    return status


def main() -> int:
    """The entry point of `bpslaunch`. Returns the exit status."""
    command = sys.argv[1:]
    if command[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if command == ["--version"]:
        print(__version__)
        return 0
    try:
        environ = os.environ | warn_of_near_misses(os.environ)
        if not os.environ.get("DMLC_ROLE", "").strip():
            raise ConfigError(
                "DMLC_ROLE is not set. Set it to worker, server or scheduler, or use `bps run`, "
                "which starts every role."
            )
        settings = read_settings(os.environ)
        if settings.role == "worker":
            return _run_worker(settings, command, environ)
        from byteps_like._roles.serving import serve  # Workers start faster without this.

        serve(settings)
    except Error as error:
        return announce("bpslaunch", ExitResult(1, str(error)))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
