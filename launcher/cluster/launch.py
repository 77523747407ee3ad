"""From the flags of `bps run` to a job on several hosts."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from byteps_like import ConfigError, PeerLostError
from byteps_like._settings import Settings

from .. import host_flags, hosts
from ..children import Ending
from ..hosts import Host
from .discovery import Discovery
from .job import Job
from .order import Order, portable
from .output import Output

_NO_LIMIT = 1 << 30


def _slots(listed: list[Host]) -> int:
    return sum(host.slots for host in listed)


def _discovered(discovery: Discovery, wanted: int, patience: float) -> list[Host]:
    deadline, told = time.monotonic() + patience, None
    while (slots := _slots(listed := discovery.listed)) < wanted:
        lack = f"The discovery script lists {slots} slots, and the job needs {wanted} to begin."
        if time.monotonic() > deadline:
            raise PeerLostError(f"{lack} It has waited {patience:g} s (--elastic-timeout).")
        if lack != told:
            print(f"bps: {lack} Waiting.", file=sys.stderr)
        told = lack
        time.sleep(0.1)
    return listed


def _fixed_workers(arguments: argparse.Namespace, min_ranks: int) -> list[Host]:
    if arguments.worker_hostfile is not None:
        if arguments.num_proc or min_ranks:
            raise ConfigError("With -WH the command starts the ranks. For -np, use --hostfile.")
        listed = hosts.read_file(arguments.worker_hostfile, "port")
        return [replace(host, slots=1) for host in listed for _ in range(host.slots)]
    listed = host_flags.workers(arguments) or [Host("localhost", arguments.num_proc)]
    if (wanted := arguments.num_proc or min_ranks) > _slots(listed):
        raise ConfigError(
            f"{wanted} ranks are wanted, but the hosts have only {_slots(listed)} slots. "
            f"Give each host its number, as in {listed[0].name}:4."
        )
    return hosts.fill(listed, arguments.max_np or arguments.num_proc or _NO_LIMIT)


def launch(
    arguments: argparse.Namespace,
    environ: Mapping[str, str],
    chosen: Mapping[str, str],
    settings: Settings,
) -> Ending:
    """The variables that the user has `chosen` with flags are passed on, whatever they are."""
    servers = host_flags.servers(arguments)
    if arguments.server_hostfile is not None:
        servers += hosts.read_file(arguments.server_hostfile, "port", may_be_empty=True)
    starts_ranks, max_ranks = arguments.worker_hostfile is None, arguments.max_np or _NO_LIMIT
    folder = arguments.output_filename or (None if starts_ranks else Path("sshlog"))
    # A pipe would otherwise hold back what a terminal shows at once.
    environment = {"PYTHONUNBUFFERED": "1", **portable(environ)}
    environment |= {name: environ[name] for name in chosen if name in environ}
    with ExitStack() as stack:
        discovery = None
        if script := arguments.host_discovery_script:
            cooldown = arguments.blacklist_cooldown_range
            discovery = stack.enter_context(Discovery(script, arguments.slots_per_host, cooldown))
            wanted = arguments.num_proc or settings.min_ranks
            workers = hosts.fill(_discovered(discovery, wanted, settings.start_timeout), max_ranks)
        else:
            workers = _fixed_workers(arguments, settings.min_ranks)
        order = Order(
            arguments.command,
            environment,
            workers,
            servers,
            host_flags.interfaces(arguments),
            arguments.scheduler_port or 0,
            settings.min_ranks,
            max_ranks,
            arguments.reset_limit,
            starts_ranks,
            settings.recordings and settings.recordings.absolute(),
        )
        output = Output(folder, bool(arguments.prefix_output_with_timestamp))
        known = None if discovery else [*workers, *servers]
        fleet = stack.enter_context(host_flags.open_fleet(arguments, known, settings.timeout))
        return Job(order, fleet, output, discovery).run()
