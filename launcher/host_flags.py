"""The flags that name hosts and say how to reach them, for `bps run` and `bps doctor`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from . import hosts
from .arguments import count, seconds
from .hosts import Host

if TYPE_CHECKING:
    from .cluster.fleet import Fleet


def add_arguments(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    """Returns the group of the ways to name the workers."""
    group = parser.add_argument_group("hosts")
    workers = group.add_mutually_exclusive_group()
    workers.add_argument("-H", "--hosts", metavar="a:4,b:4", help="the workers, with their slots")
    workers.add_argument(
        "--hostfile", "-hostfile", type=Path, metavar="FILE", help="the same, a line for each"
    )
    add = group.add_argument
    add("--servers", metavar="e,f", help="spare hosts that help to sum")
    add(
        "--network-interface",
        "--network-interfaces",
        "--interface",
        action="append",
        metavar="NAME",
        help="or several between commas [DMLC_INTERFACE, else the fastest that all hosts reach]",
    )
    add = parser.add_argument_group("ssh").add_argument
    add("-p", "--ssh-port", type=count(1, 65535), metavar="N")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--ssh-config", metavar="FILE", help="in place of ~/.ssh/config")
    add("--username", type=hosts.user_name, metavar="USER")
    add("--python", default=sys.executable, metavar="PATH", help="on other hosts [as on this one]")
    add("--start-timeout", type=seconds(1), default=60, metavar="S", help="for each host [60]")
    add("--agent-port", type=count(1, 65535), metavar="N", help="where agents call back [any]")
    return workers


def workers(arguments: argparse.Namespace) -> list[Host]:
    if arguments.hostfile is not None:
        return hosts.read_file(arguments.hostfile)
    return [] if arguments.hosts is None else hosts.parse_list("-H", arguments.hosts)


def servers(arguments: argparse.Namespace) -> list[Host]:
    return [] if arguments.servers is None else hosts.parse_list("--servers", arguments.servers)


def interfaces(arguments: argparse.Namespace) -> list[str]:
    given = ",".join(arguments.network_interface or [os.environ.get("DMLC_INTERFACE", "")])
    return [name.strip() for name in given.split(",") if name.strip()]


def open_fleet(
    arguments: argparse.Namespace, known: Sequence[Host] | None, timeout: float
) -> Fleet:
    """`known` is all hosts, unless more may come. A job on this machine stays on its loopback."""
    from .cluster.fleet import Fleet  # A job without hosts does not load ZeroMQ.
    from .cluster.ssh import Ssh, is_local, is_loopback

    ssh = Ssh(
        arguments.ssh_port,
        arguments.username,
        arguments.ssh_identity_file,
        arguments.ssh_config,
        arguments.python,
        arguments.start_timeout,
    )
    on_network = known is None or not all(is_local(host) or is_loopback(host) for host in known)
    return Fleet(ssh, timeout, on_network, arguments.agent_port or 0)
