"""Works out addresses: the scheduler's, this host's, and whether two processes share a host.

It also raises the limits that a role's links need: on open files, and on locked memory.
"""

from __future__ import annotations

import errno
import functools
import ipaddress
import os
import re
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._config.settings import Settings
from .._errors import ConfigError, Error
from .._log import logger
from .interfaces import LOOPBACK, interface_names, is_card, read_interfaces

_USUAL_DESCRIPTORS = 1024


def resolve(variable: str, host: str, timeout: float = 0) -> str:
    """Return the numeric address of `host`, and prefer IPv4.

    It tries for `timeout` seconds, and then raises a ConfigError that names `variable`.
    """
    deadline = time.monotonic() + timeout
    warned = False
    while True:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        except (socket.gaierror, UnicodeError) as error:
            problem = f"{variable} is {host!r}, which has no address: {error}."
            if time.monotonic() >= deadline or isinstance(error, UnicodeError):
                raise ConfigError(problem) from None
        if not warned:
            logger.warning(f"{problem} Trying for {timeout:g} s.")
            warned = True
        time.sleep(0.5)


def scheduler_address(settings: Settings) -> str:
    """Resolve the scheduler's name, which a cluster may learn only after its workers start."""
    return resolve("DMLC_PS_ROOT_URI", settings.scheduler_host, settings.start_timeout)


def is_own_name(host: str, address: str) -> bool:
    """Whether `host` is this host's name, and has resolved to its loopback `address`.

    Debian's /etc/hosts gives a host's own name the address 127.0.1.1, which no peer can use.
    """
    means_loopback = re.search(r"localhost|loopback|:|^[0-9.]*$", host, re.IGNORECASE)
    return ipaddress.ip_address(address).is_loopback and not means_loopback


def outward_address(host: str, address: str) -> str:
    """Return `address`, or if `is_own_name`, the address that peers likely have for this host."""
    if not is_own_name(host, address):
        return address
    return max(
        read_interfaces(),
        key=lambda each: (each.is_default, is_card(each.name), each.mbit),
        default=LOOPBACK,
    ).address


def family(address: str) -> socket.AddressFamily:
    """Return the socket family of a numeric address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


@functools.cache
def every_address() -> str:
    """Return the wildcard address, which covers both IP versions where the host has both."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def own_address(settings: Settings, scheduler: str, variable: str = "DMLC_PS_ROOT_URI") -> str:
    """Return the address that this role listens on, and gives to its peers.

    Unless the settings choose one, it is the address from which this host reaches `scheduler`.
    """
    if settings.node_host:
        return outward_address(settings.node_host, resolve("DMLC_NODE_HOST", settings.node_host))
    if settings.interface:
        return _interface_address(settings.interface, 6 if ":" in scheduler else 4)
    scheduler = outward_address(settings.scheduler_host, scheduler)
    with socket.socket(family(scheduler), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((scheduler, settings.scheduler_port or 1))  # This sends nothing.
        except OSError as error:
            raise ConfigError(
                f"{variable} is {settings.scheduler_host or scheduler}, to which this host has no "
                f"route: {error.strerror}."
            ) from None
        return str(probe.getsockname()[0])


def _interface_address(name: str, version: int) -> str:
    """Return an interface's address, and prefer IP version `version`."""
    if own := [each for each in (LOOPBACK, *read_interfaces()) if each.name == name]:
        return min(own, key=lambda each: each.version != version).address
    if name not in (known := interface_names()):
        raise ConfigError(f"DMLC_INTERFACE is {name!r}, but this host has only {', '.join(known)}.")
    raise ConfigError(f"DMLC_INTERFACE is {name!r}, which is down or has no address.")


@functools.cache
def _reservation(address: str) -> socket.socket:
    reservation = socket.socket(family(address))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((address, 0))
    return reservation


def reserved_port(address: str) -> int:
    """Return a port that stays bound but not listening: kept from others, free for a child."""
    return int(_reservation(address).getsockname()[1])


def allow_many_sockets(is_large: bool = True) -> None:
    """Raise the limit on open files, since each peer takes some. A large job gets the most."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = hard if is_large else min(max(soft, _USUAL_DESCRIPTORS), hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def allow_locked_memory() -> None:
    """Raise the limit on locked memory to the hard one. Slurm passes a shell's soft one on."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


@contextmanager
def explaining_descriptor_limit(who: str) -> Iterator[None]:
    """Turn EMFILE in a block into the error that the core raises for it."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise Error(
            f"{who} has run out of file descriptors. Raise `ulimit -n`, which is {limit}."
        ) from None


def machine_identity() -> str:
    """Return a text that is equal for processes which the shared-memory van can connect."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
