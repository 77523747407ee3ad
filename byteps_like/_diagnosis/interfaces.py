"""This host's network interfaces."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .._network import card_speed


@dataclass(frozen=True)
class Interface:
    name: str
    address: str
    subnet: str
    mbit: int = 0  # Zero if it is unknown, or a virtual device's claim.
    mtu: int = 0
    is_default: bool = False  # The default route leaves through it.

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


LOOPBACK = Interface("lo", "127.0.0.1", "127.0.0.0/8")


def _default_routes() -> set[str]:
    with suppress(OSError):
        routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
        return {route[0] for route in routes if route[1] == "00000000"}
    return set()


def read_interfaces() -> list[Interface]:
    """Those that are up, once for each IPv4 address that other hosts could use."""
    states, defaults, found = psutil.net_if_stats(), _default_routes(), []
    for name, addresses in psutil.net_if_addrs().items():
        device = name.partition(":")[0]
        if (state := states.get(device)) is None or not state.isup:
            continue
        mbit = card_speed(device)
        for each in addresses:
            if each.family == socket.AF_INET and not each.address.startswith("127."):
                subnet = ipaddress.ip_interface(f"{each.address}/{each.netmask or 32}").network
                found.append(
                    Interface(name, each.address, str(subnet), mbit, state.mtu, device in defaults)
                )
    return found
