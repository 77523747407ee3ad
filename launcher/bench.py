"""`bps bench`: one role of a benchmark under DMLC_ROLE, or all of them on this machine."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from byteps_like import ConfigError, _network, _roles
from byteps_like._settings import read_settings
from byteps_like._spelling import warn_of_near_misses

from .arguments import byte_size, count
from .children import Task
from .processes import announce, supervise
from .ranks import job_environment

EPILOG = """\
Variables: NUM_KEY_PER_SERVER [40], LOG_DURATION [10 rounds], BENCHMARK_NTHREAD [1], and
TOTAL_DURATION [2000000000 rounds under DMLC_ROLE, else 100]. With DMLC_ROLE set this is one role
of a benchmark, so run it for each role. Without, it starts all roles on this machine.

example: bps bench --sweep --workers 4 --json sweep.json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("len", nargs="?", type=byte_size, default=1024000, help="bytes for each key [1024000]")
    add("repeat", nargs="?", type=count(1, 1 << 31), default=10, help="rounds of mode 0 [10]")
    add(
        "mode",
        nargs="?",
        type=count(0, 3),
        default=1,
        help="0 pushes, then pulls; 1 push and pull; 2 push; 3 pull [1]",
    )
    add = parser.add_argument_group("sweep").add_argument
    add("--sweep", action="store_true", help="time sums over a range of sizes instead")
    add("--min-size", type=byte_size, default=4, metavar="SIZE", help="[4]")
    add("--max-size", type=byte_size, default=64 << 20, metavar="SIZE", help="[64M]")
    add("--link-mbit", type=count(1, 1 << 31), metavar="N", help="the links' rate [measured]")
    add("--json", type=Path, metavar="FILE", help="also write the results there, from rank 0")
    add = parser.add_argument_group("without DMLC_ROLE").add_argument
    add("--workers", type=count(1, 1024), metavar="N", help="[1, or 2 for a sweep]")
    add("--servers", type=count(0, 1024), metavar="N", help="[1, or 0 for a sweep]")


def main(arguments: argparse.Namespace) -> int:
    warn_of_near_misses(os.environ)
    # The network is what is measured, also between roles on one machine.
    _set_default("BYTEPS_ENABLE_IPC", "0")
    if not os.environ.get("DMLC_ROLE", "").strip():
        return _run_all_roles(arguments)
    if read_settings(os.environ).servers:
        os.environ["BYTEPS_FORCE_DISTRIBUTED"] = "1"
    settings = read_settings(os.environ)
    _check(arguments, settings.servers)
    if arguments.workers not in (None, settings.workers) or arguments.servers not in (
        None,
        settings.servers,
    ):
        raise ConfigError(
            "With DMLC_ROLE set, DMLC_NUM_WORKER and DMLC_NUM_SERVER give the job's size, "
            "not --workers and --servers."
        )
    if settings.role != "worker":
        _roles.serve(settings)
    else:
        _run_worker(arguments, settings.servers)
    return 0


def _set_default(variable: str, value: str) -> None:
    if not os.environ.get(variable, "").strip():
        os.environ[variable] = value


def _check(arguments: argparse.Namespace, servers: int) -> None:
    if not arguments.sweep and servers == 0:
        raise ConfigError("Pushes and pulls need a server: set DMLC_NUM_SERVER or --servers.")
    if not arguments.sweep and (arguments.json or arguments.link_mbit):
        raise ConfigError("--json and --link-mbit belong to --sweep.")
    if arguments.min_size > arguments.max_size:
        raise ConfigError("--min-size is above --max-size.")


def _run_worker(arguments: argparse.Namespace, servers: int) -> None:
    # NumPy is imported only here, so that the other commands start quickly.
    from byteps_like._bench import keys, sweep

    if arguments.sweep:
        sweep.run(arguments.min_size, arguments.max_size, arguments.link_mbit, arguments.json)
    else:
        keys.run(arguments.len, arguments.repeat, arguments.mode, servers)


def _run_all_roles(arguments: argparse.Namespace) -> int:
    workers = arguments.workers or (2 if arguments.sweep else 1)
    servers = arguments.servers if arguments.servers is not None else int(not arguments.sweep)
    _check(arguments, servers)
    _set_default("TOTAL_DURATION", "100")
    _set_default("BYTEPS_RDMA_DEVICES", "*")  # The loopback address belongs to no RDMA port.
    environ = job_environment(os.environ) | {
        "DMLC_PORT": "",
        "DMLC_NUM_WORKER": str(workers),
        "DMLC_NUM_SERVER": str(servers),
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(_network.reserved_port("127.0.0.1")),
    }
    if problem := read_settings(environ).van_problem:
        raise ConfigError(problem)
    command = [sys.executable, *sys.argv]
    roles = ["scheduler"] + ["server"] * servers + ["worker"] * workers
    tasks = [Task(f"A {role}", command, environ | {"DMLC_ROLE": role}) for role in roles]
    return announce("bps", supervise(tasks))
