"""Lists this host's network interfaces. Every part of the package uses this one list."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

INTERFACES = Path("/sys/class/net")


@dataclass(frozen=True)
class Interface:
    """One address of a network interface."""

    name: str
    address: str
    subnet: str
    mbit: int = 0  # Zero if it is unknown, or a virtual device's claim.
    mtu: int = 0
    is_default: bool = False  # The default route leaves through it.

    @property
    def version(self) -> int:
        return ipaddress.ip_address(self.address).version

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


LOOPBACK = Interface("lo", "127.0.0.1", "127.0.0.0/8")


def is_card(name: str) -> bool:
    """Whether it is hardware, or a bond or a VLAN on hardware. Virtual ones claim any speed."""
    patterns = ("device", "lower_*/device", "lower_*/lower_*/device")
    return any(any((INTERFACES / name).glob(pattern)) for pattern in patterns)


def card_speed(name: str) -> int:
    """Return an interface's speed in Mbit/s, or 0 unless it is a card that is up and knows it."""
    try:
        is_up = (INTERFACES / name / "operstate").read_text().strip() == "up"
        return max(int((INTERFACES / name / "speed").read_text()), 0) * (is_up and is_card(name))
    except (OSError, ValueError):
        return 0


def _default_routes() -> set[tuple[str, int]]:
    """Return the interface and the IP version of each default route."""
    found = set()
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        found |= {(route[0], 4) for route in routes if route[1] == "00000000"}
        routes = map(str.split, Path("/proc/net/ipv6_route").read_text().splitlines())
        found |= {(route[-1], 6) for route in routes if route[1] == "00"}
    return found


def interface_names() -> list[str]:
    """Return the names of all interfaces, including those that are down or have no address."""
    return sorted(psutil.net_if_stats())


def read_interfaces() -> list[Interface]:
    """Return the interfaces that are up, once for each address that peers could use, IPv4 first."""
    states, defaults, found = psutil.net_if_stats(), _default_routes(), []
    for name, entries in psutil.net_if_addrs().items():
        device = name.partition(":")[0]
        if (state := states.get(device)) is None or not state.isup:
            continue
        mbit = card_speed(device)
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            address = ipaddress.ip_address(entry.address)
            # IPv6's link-local addresses need an interface's name, which differs between hosts.
            if address.is_loopback or (address.version == 6 and address.is_link_local):
                continue
            bits: int = address.max_prefixlen
            if entry.netmask:
                bits = int(ipaddress.ip_address(entry.netmask)).bit_count()
            subnet = ipaddress.ip_network((address, bits), strict=False)
            is_default = (device, address.version) in defaults
            found.append(Interface(name, entry.address, str(subnet), mbit, state.mtu, is_default))
    return sorted(found, key=lambda each: each.version)
