"""Turns the flags of `bps run` into a job that agents run."""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from byteps_like import ConfigError, PeerLostError
from byteps_like._config.settings import Settings

from .. import hostfile
from ..cluster.discovery import Discovery
from ..cluster.job import ClusterJob
from ..cluster.job_spec import JobSpec, portable
from ..cluster.output import Output
from ..hostfile import Host
from ..local.process import ExitResult
from ..log import logger
from . import host_flags

_NO_LIMIT = 1 << 30


def _slots(listed: list[Host]) -> int:
    return sum(host.slots for host in listed)


def _discovered(discovery: Discovery, wanted: int, timeout: float) -> list[Host]:
    """Wait until the discovery script lists at least `wanted` slots, and return its hosts."""
    deadline, told = time.monotonic() + timeout, None
    while (slots := _slots(listed := discovery.listed)) < wanted:
        lack = f"The discovery script lists {slots} slots, and the job needs {wanted} to begin."
        if time.monotonic() > deadline:
            raise PeerLostError(f"{lack} It has waited {timeout:g} s (--elastic-timeout).")
        if lack != told:
            logger.info("%s Waiting.", lack)
        told = lack
        time.sleep(0.1)
    return listed


def _fixed_workers(arguments: argparse.Namespace, min_ranks: int) -> list[Host]:
    """Return the workers of a job without a discovery script, each with the slots to use."""
    if arguments.worker_hostfile is not None:
        if arguments.num_proc or min_ranks:
            raise ConfigError("With -WH the command starts the ranks. For -np, use --hostfile.")
        listed = hostfile.read_file(arguments.worker_hostfile, "port")
        return [replace(host, slots=1) for host in listed for _ in range(host.slots)]
    listed = host_flags.workers(arguments) or [Host("localhost", arguments.num_proc)]
    if (wanted := arguments.num_proc or min_ranks) > _slots(listed):
        raise ConfigError(
            f"{wanted} ranks are wanted, but the hosts have only {_slots(listed)} slots. "
            f"Give each host its number, as in {listed[0].name}:4."
        )
    return hostfile.fill(listed, arguments.max_np or arguments.num_proc or _NO_LIMIT)


def launch(
    arguments: argparse.Namespace,
    environ: Mapping[str, str],
    chosen: Mapping[str, str],
    settings: Settings,
) -> ExitResult:
    """Run the job.

    Of `environ`, only the variables that make sense on other hosts are passed on. Those that the
    user has `chosen` with flags are passed on in any case.
    """
    servers = host_flags.servers(arguments)
    if arguments.server_hostfile is not None:
        servers += hostfile.read_file(arguments.server_hostfile, "port", may_be_empty=True)
    starts_ranks, max_ranks = arguments.worker_hostfile is None, arguments.max_np or _NO_LIMIT
    folder = arguments.output_filename or (None if starts_ranks else Path("sshlog"))
    # The ranks write to pipes, for which Python would buffer what a terminal shows at once.
    environment = {"PYTHONUNBUFFERED": "1", **portable(environ)}
    environment |= {name: environ[name] for name in chosen if name in environ}
    with ExitStack() as stack:
        discovery = None
        if script := arguments.host_discovery_script:
            cooldown = arguments.blacklist_cooldown_range
            discovery = stack.enter_context(Discovery(script, arguments.slots_per_host, cooldown))
            wanted = arguments.num_proc or settings.min_ranks
            workers = hostfile.fill(
                _discovered(discovery, wanted, settings.start_timeout), max_ranks
            )
        else:
            workers = _fixed_workers(arguments, settings.min_ranks)
        spec = JobSpec(
            command=arguments.command,
            environment=environment,
            workers=workers,
            servers=servers,
            interfaces=host_flags.interfaces(arguments),
            scheduler_port=arguments.scheduler_port or 0,
            min_ranks=settings.min_ranks,
            max_ranks=max_ranks,
            max_resets=arguments.reset_limit,
            starts_ranks=starts_ranks,
            recordings=settings.recordings and settings.recordings.absolute(),
        )
        output = Output(folder, bool(arguments.prefix_output_with_timestamp))
        known = None if discovery else [*workers, *servers]
        pool = stack.enter_context(host_flags.open_agent_pool(arguments, known, settings.timeout))
        return ClusterJob(spec, pool, output, discovery).run()
