"""The processors that this process may use: by its affinity, its cgroups and the hardware."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_MOST_CPUS = 1 << 16


class Core(NamedTuple):
    node: int  # NUMA
    cpus: tuple[int, ...]  # Its hyperthreads.


@dataclass(frozen=True)
class Processors:
    cores: tuple[Core, ...]  # Within the affinity, node by node.
    allowed: frozenset[int]  # The CPUs to which the affinity could be widened.
    quota: float  # How many CPUs' time the cgroups grant.

    @property
    def cpus(self) -> set[int]:
        return {cpu for core in self.cores for cpu in core.cpus}

    def cpus_for_each(self, ranks: int) -> int:
        """This process's share, as one of so many ranks here, whether or not they are pinned."""
        return max(min(len(self.cpus), int(min(len(self.allowed), self.quota) / ranks)), 1)

    def threads_for_each(self, ranks: int) -> int:
        """The same for arithmetic, which gains nothing from hyperthreads."""
        all_cores = len(self.allowed) * len(self.cores) / len(self.cpus)
        return max(min(len(self.cores), int(min(all_cores, self.quota) / ranks)), 1)


def parse_cpus(text: str) -> frozenset[int]:
    """The kernel's lists, such as 1,4-5. Raises ValueError with what it would have accepted."""
    cpus: set[int] = set()
    for part in filter(None, (part.strip() for part in text.split(","))):
        match = re.fullmatch(r"([0-9]{1,5})(?: *- *([0-9]{1,5}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_CPUS:
            raise ValueError("a list of CPUs such as 1,4-5")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)


def cpus_text(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in runs)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in versions 1 and 2.

    A container sees its own group as the top, so the folders below that may not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def _quota(root: Path) -> float:
    least = math.inf
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max").split()
        words = words or [_read(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        if words[0].isdigit():
            least = min(least, int(words[0]) / int(words[1]))
    return least


def _allowed(root: Path) -> frozenset[int]:
    for group in _cgroups(root, "cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            if cpus := parse_cpus(_read(group / name)):
                return cpus
    return parse_cpus(_read(root / "sys/devices/system/cpu/online"))


def read_processors(root: Path = Path("/"), affinity: Iterable[int] | None = None) -> Processors:
    own = frozenset(os.sched_getaffinity(0) if affinity is None else affinity)
    system = root / "sys/devices/system"
    nodes = {
        cpu: int(node.name.removeprefix("node"))
        for node in system.glob("node/node[0-9]*")
        for cpu in parse_cpus(_read(node / "cpulist"))
    }
    cores = set()
    for cpu in own:
        siblings = parse_cpus(_read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.add(Core(nodes.get(cpu, 0), tuple(sorted(siblings & own | {cpu}))))
    return Processors(tuple(sorted(cores)), _allowed(root) | own, _quota(root))
