"""Lists of CPUs as the kernel writes them, such as 1,4-5."""

from __future__ import annotations

import re
from collections.abc import Iterable

_MAX_CPUS = 1 << 16


def parse_cpus(text: str) -> frozenset[int]:
    """Return the CPUs of a list, or raise ValueError with what would have been accepted."""
    cpus: set[int] = set()
    for part in filter(None, (part.strip() for part in text.split(","))):
        match = re.fullmatch(r"([0-9]{1,5})(?: *- *([0-9]{1,5}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CPUS:
            raise ValueError("a list of CPUs such as 1,4-5")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(cpus)


def cpus_text(cpus: Iterable[int]) -> str:
    """Return the shortest list of these CPUs."""
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in runs)
