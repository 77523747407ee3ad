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

from . import _network
from ._cores import Processors

_PACKAGES = ("byteps_like", "numpy", "torch", "tensorflow", "keras", "mxnet")
_MUCH_FASTER = 4
_MOST_FASTER = 4


@dataclass(frozen=True)
class Facts:
    host: str = ""
    machine: str = ""
    pid: int = 0
    van: str = ""
    interface: str = ""
    mbit: int = 0  # The interface's nominal speed, if that is known.
    faster: dict[str, int] = field(default_factory=dict)  # Cards that are up, with their speeds.
    allowed_cpus: int = 0
    quota: float | None = None
    versions: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def counter_files(self) -> list[str]:
        """They tell whether the faster interfaces are idle."""
        return [str(_network.INTERFACES / name / "statistics/tx_bytes") for name in self.faster]


def _faster_than(mbit: int, addresses: dict[str, str]) -> dict[str, int]:
    speeds = sorted(((_network.card_speed(name), name) for name in addresses), reverse=True)[
        :_MOST_FASTER
    ]
    return {name: speed for speed, name in speeds if speed >= _MUCH_FASTER * mbit}


def _versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in _PACKAGES}
    known = {name: str(version) for name, version in loaded.items() if version}
    return known | {"python": platform.python_version()}


def gather(address: str, van: str, processors: Processors) -> Facts:
    """`address` is the one that this role listens on, or empty in a job on one machine."""
    addresses = _network.interface_addresses() if address else {}
    interface = next((name for name, own in addresses.items() if own == address), address)
    mbit = _network.card_speed(interface) if interface in addresses else 0
    return Facts(
        host=socket.gethostname(),
        machine=_network.machine_identity(),
        pid=os.getpid(),
        van=van,
        interface=interface,
        mbit=mbit,
        faster=_faster_than(mbit, addresses) if mbit and van == "tcp" else {},
        allowed_cpus=len(processors.allowed),
        quota=processors.quota if math.isfinite(processors.quota) else None,
        versions=_versions(),
    )
