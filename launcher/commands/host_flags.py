"""The flags that name hosts and say how to reach them, for `bps run` and `bps doctor`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import hostfile
from ..hostfile import Host
from .arguments import count, seconds

if TYPE_CHECKING:
    from ..cluster.agent_pool import AgentPool


def add_arguments(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    """Add the flags. Returns the group of flags that name the workers, of which one is allowed."""
    group = parser.add_argument_group("hosts")
    workers = group.add_mutually_exclusive_group()
    workers.add_argument(
        "-H",
        "--hosts",
        metavar="a:4,b:4",
        help="the worker hosts, each with the number of ranks that it can run",
    )
    workers.add_argument(
        "--hostfile",
        "-hostfile",
        type=Path,
        metavar="FILE",
        help="a file that lists the worker hosts, one on each line",
    )
    add = group.add_argument
    add("--servers", metavar="e,f", help="hosts for spare servers, which help to sum")
    add(
        "--network-interface",
        "--network-interfaces",
        "--interface",
        action="append",
        metavar="NAME",
        help="the interface to use, or a comma-separated list to choose from "
        "[DMLC_INTERFACE, else the fastest that all hosts reach]",
    )
    add = parser.add_argument_group("ssh").add_argument
    add("-p", "--ssh-port", type=count(1, 65535), metavar="N", help="the port of sshd on the hosts")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key to log in with")
    add("--ssh-config", metavar="FILE", help="a file to use in place of ~/.ssh/config")
    add("--username", type=hostfile.user_name, metavar="USER", help="the user to log in as")
    add(
        "--python",
        default=sys.executable,
        metavar="PATH",
        help="the Python on the other hosts [the same path as here]",
    )
    add(
        "--start-timeout",
        type=seconds(1),
        default=60,
        metavar="S",
        help="seconds to wait for each host to start [60]",
    )
    add(
        "--agent-port",
        type=count(1, 65535),
        metavar="N",
        help="the port here to which the hosts connect back [any]",
    )
    return workers


def workers(arguments: argparse.Namespace) -> list[Host]:
    if arguments.hostfile is not None:
        return hostfile.read_file(arguments.hostfile)
    return [] if arguments.hosts is None else hostfile.parse_list("-H", arguments.hosts)


def servers(arguments: argparse.Namespace) -> list[Host]:
    return [] if arguments.servers is None else hostfile.parse_list("--servers", arguments.servers)


def interfaces(arguments: argparse.Namespace) -> list[str]:
    """Return the interface names from the flags, or else from DMLC_INTERFACE."""
    given = ",".join(arguments.network_interface or [os.environ.get("DMLC_INTERFACE", "")])
    return [name.strip() for name in given.split(",") if name.strip()]


def open_agent_pool(
    arguments: argparse.Namespace, known: Sequence[Host] | None, timeout: float
) -> AgentPool:
    """Make a pool with the user's ssh options. `known` is all hosts, or None if more may come.

    If all hosts are this machine, the pool listens only on the loopback.
    """
    from ..cluster.agent_pool import AgentPool  # A job without hosts does not load ZeroMQ.
    from ..cluster.ssh import Ssh, is_remote

    ssh = Ssh(
        port=arguments.ssh_port,
        user=arguments.username,
        identity_file=arguments.ssh_identity_file,
        config_file=arguments.ssh_config,
        python=arguments.python,
        start_timeout=arguments.start_timeout,
    )
    on_network = known is None or any(map(is_remote, known))
    return AgentPool(ssh, timeout, on_network, arguments.agent_port or 0)
