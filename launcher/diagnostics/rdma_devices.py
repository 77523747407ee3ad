"""Lists this host's RDMA ports from sysfs, and tries them out if pyverbs is installed."""

from __future__ import annotations

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_DEVICES = Path("/sys/class/infiniband")
# Distributions install pyverbs for their own Python only.
_INTERPRETERS = (sys.executable, "/usr/bin/python3")
_PROBE_TIMEOUT = 20
# Opens each device and registers some memory, as a van would.
_PROBE = """
import json
from pyverbs import device, enums, mr, pd

found = {}
for name in (each.name.decode() for each in device.get_device_list()):
    try:
        with device.Context(name=name) as context:
            ports = range(1, context.query_device().phys_port_cnt + 1)
            found[name] = {"mtus": [128 << context.query_port(port).active_mtu for port in ports]}
            with pd.PD(context) as domain, mr.MR(domain, 4096, enums.IBV_ACCESS_LOCAL_WRITE):
                pass
    except Exception as error:
        found[name] = {"problem": str(error)}
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Port:
    """One port of an RDMA device."""

    name: str  # Such as mlx5_0:1
    state: str
    link_layer: str
    rate: str
    mtu: int | None  # None without pyverbs.
    problem: str  # Why the port cannot be used. Empty without pyverbs.

    def __str__(self) -> str:
        parts = [
            self.state.lower(),
            self.link_layer,
            self.rate,
            f"MTU {self.mtu}" if self.mtu else "",
        ]
        return f"{self.name}: {', '.join(filter(None, parts))}"


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _ask_pyverbs() -> dict[str, dict[str, object]] | None:
    """Run the probe, and return its result for each device. None if no Python has pyverbs."""
    for python in dict.fromkeys(_INTERPRETERS):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = [python, "-I", "-c", _PROBE]
            answer = subprocess.run(
                command, capture_output=True, check=True, timeout=_PROBE_TIMEOUT
            )
            return dict(json.loads(answer.stdout))
    return None


def read_ports() -> list[Port]:
    """List all ports, whatever their state."""
    folders = sorted(_DEVICES.glob("*/ports/*"))
    opened = _ask_pyverbs() if folders else None
    ports = []
    for folder in folders:
        device = folder.parent.parent.name
        unlisted = {} if opened is None else {"problem": "libibverbs does not list it"}
        tried = (opened or {}).get(device, unlisted)
        mtus = tried.get("mtus")
        ports.append(
            Port(
                name=f"{device}:{folder.name}",
                state=_read(folder / "state").rpartition(" ")[2],
                link_layer=_read(folder / "link_layer"),
                rate=_read(folder / "rate").partition(" (")[0].replace("Gb/sec", "Gbit/s"),
                mtu=mtus[int(folder.name) - 1] if isinstance(mtus, list) else None,
                problem=str(tried.get("problem", "")),
            )
        )
    return ports
