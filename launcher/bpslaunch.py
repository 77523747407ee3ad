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
from collections.abc import Sequence

from byteps_like import ConfigError, Error, __version__, _roles
from byteps_like._settings import Settings, read_settings
from byteps_like._spelling import warn_of_near_misses

from .children import Ending
from .processes import announce, supervise
from .ranks import rank_tasks, visible_gpus


def _run_worker(settings: Settings, command: Sequence[str]) -> int:
    if not command:
        raise ConfigError("A worker needs a command, as in: bpslaunch python train.py")
    given = os.environ.get("BYTEPS_LOCAL_SIZE", "").strip()
    count = settings.local_size if given else max(visible_gpus(os.environ), 1)

    def tell_job(ending: Ending) -> None:
        if settings.distributed:
            message = f"A worker on {socket.gethostname()} failed at its start: {ending.message}"
            _roles.report_early_failure(settings, message)

    try:
        tasks = rank_tasks(command, count, os.environ)
        ending = supervise(tasks, min(settings.min_ranks, 1), tell_job)
    except ConfigError as error:
        ending = Ending(1, str(error))
    status = announce("bpslaunch", ending)
    if status and not ending.known_to_job:
        tell_job(ending)
    return status


def main() -> int:
    command = sys.argv[1:]
    if command[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if command == ["--version"]:
        print(__version__)
        return 0
    warn_of_near_misses(os.environ)
    try:
        if not os.environ.get("DMLC_ROLE", "").strip():
            raise ConfigError(
                "DMLC_ROLE is not set. Set it to worker, server or scheduler, or use `bps run`, "
                "which starts every role."
            )
        settings = read_settings(os.environ)
        if settings.role == "worker":
            return _run_worker(settings, command)
        _roles.serve(settings)
    except Error as error:
        return announce("bpslaunch", Ending(1, str(error)))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
