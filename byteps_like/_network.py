"""Addresses: the scheduler's, this host's, and which processes share a machine."""

from __future__ import annotations

import fcntl
import functools
import os
import resource
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

from ._errors import ConfigError
from ._settings import Settings

INTERFACES = Path("/sys/class/net")
_SIOCGIFADDR = 0x8915
# A cluster's name service may learn of the scheduler only after its workers have started.
_NAME_PATIENCE = 60.0


def resolve(variable: str, host: str, patience: float = 0) -> str:
    """The numeric address of `host`, IPv4 if it has one."""
    deadline = time.monotonic() + patience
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
            print(f"byteps_like: {problem} Trying for {patience:g} s.", file=sys.stderr)
            warned = True
        time.sleep(0.5)


def scheduler_address(settings: Settings) -> str:
    patience = min(_NAME_PATIENCE, settings.start_timeout)
    return resolve("DMLC_PS_ROOT_URI", settings.scheduler_host, patience)


def own_address(settings: Settings, scheduler: str, variable: str = "DMLC_PS_ROOT_URI") -> str:
    """The address that this role listens on, and gives to its peers."""
    if settings.node_host:
        return resolve("DMLC_NODE_HOST", settings.node_host)
    if settings.interface:
        return _interface_address(settings.interface)
    family = socket.AF_INET6 if ":" in scheduler else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((scheduler, settings.scheduler_port or 1))  # A route; it sends nothing.
        except OSError as error:
            raise ConfigError(
                f"{variable} is {settings.scheduler_host or scheduler}, to which this host has no "
                f"route: {error.strerror}."
            ) from None
        return str(probe.getsockname()[0])


def _interface_address(name: str) -> str:
    known = [interface for _, interface in socket.if_nameindex()]
    if name not in known:
        raise ConfigError(f"DMLC_INTERFACE is {name!r}, but this host has only {', '.join(known)}.")
    if address := interface_addresses().get(name):
        return address
    raise ConfigError(f"DMLC_INTERFACE is {name!r}, which has no IPv4 address. Set DMLC_NODE_HOST.")


def interface_addresses() -> dict[str, str]:
    """The first IPv4 address of each interface that has one."""
    found = {}
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def is_card(name: str) -> bool:
    """Or a bond or a VLAN on one. Virtual interfaces, such as Docker's, claim any speed."""
    patterns = ("device", "lower_*/device", "lower_*/lower_*/device")
    return any(any((INTERFACES / name).glob(pattern)) for pattern in patterns)


def card_speed(name: str) -> int:
    """In Mbit/s. Zero unless it is a card that is up, and knows."""
    try:
        is_up = (INTERFACES / name / "operstate").read_text().strip() == "up"
        return max(int((INTERFACES / name / "speed").read_text()), 0) * (is_up and is_card(name))
    except (OSError, ValueError):
        return 0


@functools.cache
def _reservation(address: str) -> socket.socket:
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((address, 0))
    return reservation


def reserved_port(address: str) -> int:
    """Bound but not listening, it is kept from others, and still free for a child process."""
    return int(_reservation(address).getsockname()[1])


def allow_many_sockets() -> None:
    """Each peer takes descriptors, and the usual soft limit of 1,024 is too low for a large job."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def machine_identity() -> str:
    """Equal for processes that the shared-memory van can connect, whatever their host names."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
