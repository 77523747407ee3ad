"""`bps run`: a whole job, on this machine or on several."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

import byteps_like
from byteps_like import ConfigError, _roles
from byteps_like._settings import read_settings
from byteps_like._spelling import warn_of_near_misses

from . import horovod_flags, host_flags
from .arguments import count, seconds
from .children import Ending
from .hosts import MOST_SLOTS
from .processes import announce, supervise
from .ranks import job_environment, rank_tasks

EPILOG = """\
examples:
  bps run -np 4 python train.py
  bps run -H a:4,b:4,c:4,d:4 --servers e,f python train.py --epochs 3
  bps run -np 4 --min-np 2 --max-np 16 --host-discovery-script ./hosts.sh python train.py"""

_ON_LOOPBACK = {
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "1",
    "DMLC_NODE_HOST": "127.0.0.1",
    "DMLC_ENABLE_RDMA": "0",
}
# With any of these, agents start the ranks, also on this machine.
_FOR_AGENTS = (
    "hosts",
    "hostfile",
    "worker_hostfile",
    "host_discovery_script",
    "servers",
    "server_hostfile",
    "output_filename",
    "prefix_output_with_timestamp",
    "reset_limit",
)


def _assignment(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([A-Za-z_]\w*)(?:[=:](.*))?", text, re.ASCII | re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if match[2] is None and text not in os.environ:
        raise argparse.ArgumentTypeError(f"{text} is not set here. Give it as {text}=VALUE")
    return match[1], os.environ[text] if match[2] is None else match[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "bps run [-np N] [-H a:4,b:4 | --hostfile FILE] [OPTION ...] COMMAND ..."
    ranks = count(1, 1 << 20)
    add = parser.add_argument
    add("-v", "--version", action="version", version=byteps_like.__version__)
    add("-np", "--num-proc", type=ranks, metavar="N", help="how many ranks [all slots]")
    add(
        "-x",
        "--env",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for every role, beside this shell's",
    )
    add("--output-filename", "--log-dir", type=Path, metavar="DIR", help="keep each rank's logs")
    add(
        "--prefix-output-with-timestamp",
        "-prefix-timestamp",
        action="store_true",
        default=None,
        help="put the time before each line",
    )
    add("--scheduler-port", type=count(1, 65535), metavar="N", help="on this host [any]")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")
    add_workers = host_flags.add_arguments(parser).add_argument
    add_workers(
        "--host-discovery-script", metavar="FILE", help="prints the hosts of an elastic job"
    )
    add_workers(
        "-WH",
        "--worker-hostfile",
        type=Path,
        metavar="FILE",
        help="dist_launcher's lines of host[:ssh_port]. COMMAND runs once on each",
    )
    add = parser.add_argument_group("dist_launcher's").add_argument
    add("-SH", "--server-hostfile", type=Path, metavar="FILE", help="the servers, as for -WH")
    add("--scheduler-ip", metavar="IP", help="no effect: the scheduler runs inside bps run")
    add("--scheduler-ssh-port", metavar="N", help="no effect")
    add = parser.add_argument_group("elastic jobs").add_argument
    add("--min-np", "--min-num-proc", type=ranks, metavar="N", help="go on while so many are left")
    add("--max-np", "--max-num-proc", type=ranks, metavar="N", help="grow to so many [no limit]")
    add(
        "--slots-per-host",
        "--slots",
        type=count(1, MOST_SLOTS),
        default=1,
        metavar="N",
        help="where the script gives none [1]",
    )
    add("--reset-limit", type=count(0, 1 << 30), metavar="N", help="regroup at most so often")
    add(
        "--blacklist-cooldown-range",
        type=seconds(1),
        nargs=2,
        metavar=("MIN", "MAX"),
        help="try a failed host again after MIN seconds, doubling up to MAX [never]",
    )
    horovod_flags.add_arguments(parser)


def _run_here(arguments: argparse.Namespace, environ: dict[str, str], min_ranks: int) -> Ending:
    """The ranks are this process's children, and write straight to its terminal."""
    if arguments.num_proc > MOST_SLOTS:
        raise ConfigError(f"-np is {arguments.num_proc}, but a host takes {MOST_SLOTS} at most.")
    if not min_ranks:
        return supervise(rank_tasks(arguments.command, arguments.num_proc, environ))
    environ |= _ON_LOOPBACK  # Any rank may die, so the scheduler runs here.
    _scheduler, settings = _roles.host_scheduler(
        read_settings(environ), arguments.scheduler_port or 0, everywhere=False
    )
    environ["DMLC_PS_ROOT_PORT"] = str(settings.scheduler_port)
    return supervise(rank_tasks(arguments.command, arguments.num_proc, environ), min_ranks)


def _least_ranks(arguments: argparse.Namespace, environ: dict[str, str]) -> int:
    """Zero unless the job is elastic."""
    min_ranks = arguments.min_np or read_settings(environ | _ON_LOOPBACK).min_ranks
    if arguments.host_discovery_script:
        min_ranks = min_ranks or arguments.num_proc
        if not min_ranks:
            raise ConfigError("A discovery script needs -np or --min-np, to know when to begin.")
    elif arguments.max_np and not min_ranks:
        raise ConfigError("--max-np is for elastic jobs. Give --min-np too.")
    if min_ranks > (arguments.num_proc or min_ranks):
        raise ConfigError(f"--min-np is {min_ranks}, but -np is only {arguments.num_proc}.")
    if arguments.max_np and arguments.max_np < (arguments.num_proc or min_ranks):
        raise ConfigError(f"--max-np is {arguments.max_np}, which is below -np or --min-np.")
    return int(min_ranks)


def main(arguments: argparse.Namespace) -> int:
    if not arguments.command:
        raise ConfigError("A command is needed, as in: bps run -np 2 python train.py")
    chosen = dict(arguments.env) | horovod_flags.variables(arguments)
    environ = job_environment(os.environ | chosen)
    warn_of_near_misses(environ)
    environ |= {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
    if min_ranks := _least_ranks(arguments, environ):
        environ["BYTEPS_MIN_RANKS"] = str(min_ranks)
    # One message here, rather than one from each rank.
    settings = read_settings(_ON_LOOPBACK | environ)
    if settings.van_problem:
        raise ConfigError(settings.van_problem)
    if not arguments.num_proc and all(getattr(arguments, n) is None for n in _FOR_AGENTS[:4]):
        raise ConfigError("Say how many ranks to start with -np, or where with -H.")
    if all(getattr(arguments, name) is None for name in _FOR_AGENTS):
        return announce("bps", _run_here(arguments, environ, min_ranks))
    from .cluster.launch import launch

    return announce("bps", launch(arguments, environ, chosen, settings))
