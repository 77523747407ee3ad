"""Finding: something that is wrong or slow, with its culprit and its fix."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One problem. The names of the fields appear in the commands' JSON."""

    kind: str  # A fixed word for programs, such as "slow-link". The manual lists them.
    culprit: str  # A host, a rank, an interface or a variable.
    problem: str
    fix: str

    def __str__(self) -> str:
        problem = textwrap.fill(self.problem, 100, initial_indent="! ", subsequent_indent="  ")
        fix = textwrap.fill(self.fix, 100, initial_indent="  Fix: ", subsequent_indent="       ")
        return f"{problem}\n{fix}"


def mbit_text(mbit: float) -> str:
    """Format a speed in Mbit/s or Gbit/s."""
    return f"{mbit / 1000:.3g} Gbit/s" if mbit >= 999.5 else f"{mbit:.3g} Mbit/s"


def rate_text(bytes_per_second: float) -> str:
    """The same for a rate in bytes."""
    return mbit_text(bytes_per_second * 8 / 1e6)
