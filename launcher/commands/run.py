"""`bps run`: runs a whole job, on this machine or on several."""

from __future__ import annotations

import argparse
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import byteps_like
from byteps_like import ConfigError
from byteps_like._config.settings import read_settings
from byteps_like._config.typos import warn_of_near_misses
from byteps_like._roles import start
from byteps_like._roles.status_client import schedulers_under

from ..hostfile import MAX_SLOTS
from ..local import bypass
from ..local.process import ExitResult
from ..local.ranks import job_environment, rank_tasks
from ..local.supervisor import Supervisor, announce, only_wait, supervise
from . import horovod_flags, host_flags
from .arguments import count, listening_address, seconds

EPILOG = """\
examples:
  bps run -np 4 python train.py
  bps run --ddp -np 4 python train_with_ddp.py
  bps run -H a:4,b:4,c:4,d:4 --servers e,f python train.py --epochs 3
  bps run -np 4 --min-np 2 --max-np 16 --host-discovery-script ./hosts.sh python train.py"""

# The variables of a job on this machine. The port is a placeholder until the scheduler has one.
_ON_LOOPBACK = {
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "1",
    "DMLC_NODE_HOST": "127.0.0.1",
    "DMLC_ENABLE_RDMA": "0",
}
_WORKER_FLAGS = ("hosts", "hostfile", "worker_hostfile", "host_discovery_script")
# With any of these flags, agents start the ranks, even on this machine.
_AGENT_FLAGS = (
    *_WORKER_FLAGS,
    "servers",
    "server_hostfile",
    "output_filename",
    "prefix_output_with_timestamp",
    "reset_limit",
)


def _assignment(text: str) -> tuple[str, str]:
    """Read the value of -x: NAME=VALUE, NAME:VALUE, or the NAME of a variable that is set here."""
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
    add(
        "-np",
        "--num-proc",
        type=ranks,
        metavar="N",
        help="the number of ranks [one for each slot of the hosts]",
    )
    add(
        "--ddp",
        action="store_true",
        help="run a script for torch.distributed on byteps_like, whichever backend it names",
    )
    add(
        "--metrics",
        type=listening_address,
        metavar="[HOST:]PORT",
        help="serve the job's metrics to Prometheus, on the loopback unless HOST is given",
    )
    add(
        "-x",
        "--env",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a variable for every role, in addition to this shell's variables",
    )
    add(
        "--output-filename",
        "--log-dir",
        type=Path,
        metavar="DIR",
        help="also write each rank's output to files in DIR",
    )
    add(
        "--prefix-output-with-timestamp",
        "-prefix-timestamp",
        action="store_true",
        default=None,
        help="put the time before each line",
    )
    add(
        "--scheduler-port",
        type=count(1, 65535),
        metavar="N",
        help="the scheduler's port on this host [any]",
    )
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")
    add_workers = host_flags.add_arguments(parser).add_argument
    add_workers(
        "--host-discovery-script",
        metavar="FILE",
        help="a script that prints the hosts that an elastic job may use now",
    )
    add_workers(
        "-WH",
        "--worker-hostfile",
        type=Path,
        metavar="FILE",
        help="dist_launcher's file of host[:ssh_port] lines. COMMAND runs once on each host",
    )
    add = parser.add_argument_group("flags of BytePS's dist_launcher").add_argument
    add(
        "-SH",
        "--server-hostfile",
        type=Path,
        metavar="FILE",
        help="a file of the servers' hosts, as for -WH",
    )
    add("--scheduler-ip", metavar="IP", help="no effect: the scheduler runs inside bps run")
    add("--scheduler-ssh-port", metavar="N", help="no effect")
    add = parser.add_argument_group("elastic jobs").add_argument
    add(
        "--min-np",
        "--min-num-proc",
        type=ranks,
        metavar="N",
        help="go on while at least N ranks are left",
    )
    add(
        "--max-np",
        "--max-num-proc",
        type=ranks,
        metavar="N",
        help="grow to at most N ranks [no limit]",
    )
    add(
        "--slots-per-host",
        "--slots",
        type=count(1, MAX_SLOTS),
        default=1,
        metavar="N",
        help="a host's slots if the discovery script gives none [1]",
    )
    add(
        "--reset-limit",
        type=count(0, 1 << 30),
        metavar="N",
        help="end the job if it regroups more than N times [no limit]",
    )
    add(
        "--blacklist-cooldown-range",
        type=seconds(1),
        nargs=2,
        metavar=("MIN", "MAX"),
        help="try a failed host again after MIN seconds, doubling up to MAX [never]",
    )
    horovod_flags.add_arguments(parser)


def _run_here(arguments: argparse.Namespace, environ: dict[str, str], min_ranks: int) -> ExitResult:
    """Run the ranks as this process's children, which write straight to its terminal."""
    if arguments.num_proc > MAX_SLOTS:
        raise ConfigError(f"-np is {arguments.num_proc}, but a host takes {MAX_SLOTS} at most.")
    if not min_ranks:
        return supervise(rank_tasks(arguments.command, arguments.num_proc, environ))
    environ |= _ON_LOOPBACK  # Any rank may die, so the launcher hosts the scheduler.
    scheduler, settings = start.host_scheduler(
        read_settings(environ), arguments.scheduler_port or 0, everywhere=False
    )
    environ["DMLC_PS_ROOT_PORT"] = str(settings.scheduler_port)

    def wait(supervisor: Supervisor, descriptors: Sequence[int], seconds: float) -> None:
        if not supervisor.progress().has_begun:
            start.check_resources(scheduler)
        only_wait(supervisor, descriptors, seconds)

    tasks = rank_tasks(arguments.command, arguments.num_proc, environ)
    return supervise(tasks, min_ranks, wait=wait)


def _min_ranks(arguments: argparse.Namespace, environ: dict[str, str]) -> int:
    """Return the fewest ranks with which an elastic job goes on, or 0 for any other job."""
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
    if arguments.ddp:
        chosen["BYTEPS_DDP"] = "1"
    environ = job_environment(os.environ | chosen)
    environ |= warn_of_near_misses(environ)
    environ |= {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "1"}
    if min_ranks := _min_ranks(arguments, environ):
        environ["BYTEPS_MIN_RANKS"] = str(min_ranks)
    # A bad setting gives one error here, and not one from each rank.
    settings = read_settings(_ON_LOOPBACK | environ)
    if settings.van_problem:
        raise ConfigError(settings.van_problem)
    bypass.check_can_replace_backends(settings, environ)
    if not arguments.num_proc and all(getattr(arguments, n) is None for n in _WORKER_FLAGS):
        raise ConfigError("Say how many ranks to start with -np, or where with -H.")
    if arguments.metrics:
        from ..diagnostics import metrics

        metrics.serve(arguments.metrics, functools.partial(schedulers_under, os.getpid()))
    if all(getattr(arguments, name) is None for name in _AGENT_FLAGS):
        result = _run_here(arguments, environ, min_ranks)
        return announce("bps", bypass.judged(result, arguments.num_proc, environ))
    from .run_on_hosts import launch

    return announce("bps", launch(arguments, environ, chosen, settings))
