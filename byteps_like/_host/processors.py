"""Reads which processors and memory this process may use, from its affinity, cgroups and host."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._config.cpu_lists import parse_cpus


class Core(NamedTuple):
    """A physical core."""

    node: int  # Its NUMA node.
    cpus: tuple[int, ...]  # Its hyperthreads.


@dataclass(frozen=True)
class Processors:
    """The processors of one process. A CPU is one hyperthread, as the kernel numbers them."""

    cores: tuple[Core, ...]  # Within the affinity, node by node.
    allowed: frozenset[int]  # The CPUs to which the affinity could be widened.
    quota: float  # How many CPUs' time the cgroups grant.

    @property
    def cpus(self) -> set[int]:
        return {cpu for core in self.cores for cpu in core.cpus}

    def cpus_for_each(self, ranks: int) -> int:
        """Return this process's share of the CPUs among `ranks` ranks, pinned or not."""
        return max(min(len(self.cpus), int(min(len(self.allowed), self.quota) / ranks)), 1)

    def threads_for_each(self, ranks: int) -> int:
        """Return its share of the physical cores. Arithmetic gains nothing from hyperthreads."""
        all_cores = len(self.allowed) * len(self.cores) / len(self.cpus)
        return max(min(len(self.cores), int(min(all_cores, self.quota) / ranks)), 1)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, in versions 1 and 2.

    A container sees its own group as the top, so some of these folders may not exist.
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


def memory_limit(root: Path = Path("/")) -> float:
    """The bytes of memory that this process's cgroups allow, which may be infinite."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = (_read(group / name) for group in _cgroups(root, "memory") for name in names)
    return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)


def _allowed(root: Path) -> frozenset[int]:
    for group in _cgroups(root, "cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            if cpus := parse_cpus(_read(group / name)):
                return cpus
    return parse_cpus(_read(root / "sys/devices/system/cpu/online"))


def read_processors(root: Path = Path("/"), affinity: Iterable[int] | None = None) -> Processors:
    """Read this process's processors. Tests give another `root` folder and `affinity`."""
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
