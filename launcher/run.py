"""`bps run`: a whole job on this machine."""

from __future__ import annotations

import argparse
import os
import secrets
from dataclasses import replace

from byteps_like import ConfigError, _roles
from byteps_like._settings import RANK_OF_PARENT, read_settings, setting

from .arguments import count
from .processes import announce, supervise
from .ranks import rank_tasks

EPILOG = "example: bps run -np 4 python train.py"

# Left over from another job, these would describe that one.
JOB_VARIABLES = (
    "DMLC_ROLE",
    "DMLC_NUM_WORKER",
    "DMLC_NUM_SERVER",
    "DMLC_WORKER_ID",
    "DMLC_PS_ROOT_URI",
    "DMLC_PS_ROOT_PORT",
    "DMLC_PORT",
    "BYTEPS_FORCE_DISTRIBUTED",
    "BYTEPS_GLOBAL_RANK",
    "BYTEPS_LOCAL_RANK",
    "BYTEPS_LOCAL_SIZE",
)
_ON_LOOPBACK = {
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_NODE_HOST": "127.0.0.1",
    "DMLC_USE_KUBERNETES": "0",
    "DMLC_ENABLE_RDMA": "0",
}


def job_environment() -> dict[str, str]:
    """For a new job, with a token of its own unless the user has given one."""
    unwanted = {*JOB_VARIABLES, RANK_OF_PARENT}
    environ = {name: value for name, value in os.environ.items() if name not in unwanted}
    if not environ.get("BYTEPS_JOB_TOKEN", "").strip():
        environ["BYTEPS_JOB_TOKEN"] = secrets.token_hex(32)
    return environ


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-np", "--num-proc", type=count(1, 4096), required=True, metavar="N", help="how many ranks"
    )
    parser.add_argument(
        "--min-np",
        type=count(1, 4096),
        metavar="N",
        help="make the job elastic: it goes on while this many ranks are left",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("A command is needed, as in: bps run -np 2 python train.py")
    environ = job_environment() | {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
    min_ranks = arguments.min_np or setting("min_ranks")
    if min_ranks > arguments.num_proc:
        raise ConfigError(f"--min-np is {min_ranks}, but -np is only {arguments.num_proc}.")
    if not min_ranks:
        read_settings(environ)  # One message here, rather than one from each rank.
        return announce("bps", supervise(rank_tasks(command, arguments.num_proc, environ)))
    # Any rank may die, so the scheduler runs here.
    environ |= _ON_LOOPBACK | {"BYTEPS_MIN_RANKS": str(min_ranks)}
    settings = read_settings(environ | {"DMLC_PS_ROOT_PORT": "1"})
    scheduler = _roles.start_scheduler(replace(settings, scheduler_port=0))
    environ["DMLC_PS_ROOT_PORT"] = scheduler.address.rpartition(":")[2]
    return announce("bps", supervise(rank_tasks(command, arguments.num_proc, environ), min_ranks))
