"""What a role knows of itself at its start, for `bps status` and for recordings.

What may change later, such as its threads and their cores, the core measures when it is asked.
"""

from __future__ import annotations

import json
import math
import os
import platform
import socket
import sys
from dataclasses import asdict, dataclass, field

from . import network
from .interfaces import INTERFACES, LOOPBACK, card_speed, read_interfaces
from .processors import Processors

_PACKAGES = ("byteps_like", "numpy", "torch", "tensorflow", "keras", "mxnet")
_MUCH_FASTER = 4  # A card that is so many times as fast as the one in use is worth a hint.
_MAX_FASTER_CARDS = 4


@dataclass(frozen=True)
class Facts:
    """A role's description of itself. The core passes it on as JSON, and recordings store it."""

    host: str = ""
    machine: str = ""
    pid: int = 0
    van: str = ""
    interface: str = ""
    mbit: int = 0  # The interface's nominal speed, if that is known.
    faster: dict[str, int] = field(default_factory=dict)  # Much faster cards, with their Mbit/s.
    allowed_cpus: int = 0
    quota: float | None = None
    versions: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def counter_files(self) -> list[str]:
        """The files whose counters tell whether the faster cards are idle."""
        return [str(INTERFACES / name / "statistics/tx_bytes") for name in self.faster]


def _faster_than(mbit: int, names: set[str]) -> dict[str, int]:
    speeds = sorted(((card_speed(name), name) for name in names), reverse=True)[:_MAX_FASTER_CARDS]
    return {name: speed for speed, name in speeds if speed >= _MUCH_FASTER * mbit}


def _versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in _PACKAGES}
    known = {name: str(version) for name, version in loaded.items() if version}
    return known | {"python": platform.python_version()}


def gather(address: str, van: str, processors: Processors) -> Facts:
    """Describe this role. `address` is where it listens, or empty in a job on one machine."""
    names = {each.address: each.name for each in (LOOPBACK, *read_interfaces())} if address else {}
    interface = names.get(address, address)
    mbit = card_speed(interface) if address in names else 0
    return Facts(
        host=socket.gethostname(),
        machine=network.machine_identity(),
        pid=os.getpid(),
        van=van,
        interface=interface,
        mbit=mbit,
        faster=_faster_than(mbit, set(names.values())) if mbit and van == "tcp" else {},
        allowed_cpus=len(processors.allowed),
        quota=processors.quota if math.isfinite(processors.quota) else None,
        versions=_versions(),
    )
