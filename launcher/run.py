"""`bps run`: a whole job on this machine."""

from __future__ import annotations

import argparse
import os

from byteps_like import ConfigError
from byteps_like._settings import RANK_OF_PARENT, read_settings

from .arguments import count
from .processes import announce, supervise
from .ranks import rank_tasks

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


def clean_environment() -> dict[str, str]:
    unwanted = {*JOB_VARIABLES, RANK_OF_PARENT}
    return {name: value for name, value in os.environ.items() if name not in unwanted}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-np", "--num-proc", type=count(1, 4096), required=True, metavar="N", help="how many ranks"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("A command is needed, as in: bps run -np 2 python train.py")
    environ = clean_environment() | {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
    read_settings(environ)  # One message here, rather than one from each rank.
    return announce("bps", supervise(rank_tasks(command, arguments.num_proc, environ)))
