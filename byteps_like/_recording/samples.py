"""The identity of a process, and the differences between two of its samples.

ps_core/telemetry/sample.h defines the fields.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import NamedTuple

from .._host.info import Facts
from .._native import core
from .._text import printable


def _read_facts(text: str) -> Facts:
    """Parse the JSON that `Facts.to_json()` wrote in another process. Raises ValueError."""
    try:
        given = json.loads(text or "{}")
        return Facts(
            host=printable(str(given["host"])),
            machine=str(given["machine"]),
            pid=int(given["pid"]),
            van=printable(str(given["van"])),
            interface=printable(str(given["interface"])),
            mbit=int(given["mbit"]),
            faster={printable(name): int(mbit) for name, mbit in given["faster"].items()},
            allowed_cpus=int(given["allowed_cpus"]),
            quota=given["quota"] and float(given["quota"]),
            versions={printable(k): printable(str(v)) for k, v in given["versions"].items()},
        )
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its facts make no sense ({error!r})") from None


@dataclass(frozen=True)
class Identity:
    """Which process of which job a sample or a recording comes from."""

    job: int
    generation: int
    is_server: bool
    rank: int
    site: int
    ranks: int
    hosts: int
    facts: Facts

    @classmethod
    def from_core(cls, decoded: core.Identity) -> Identity:
        """Raises ValueError if the facts are damaged."""
        return cls(
            job=decoded.job,
            generation=decoded.generation,
            is_server=decoded.is_server,
            rank=decoded.rank,
            site=decoded.site,
            ranks=decoded.ranks,
            hosts=decoded.hosts,
            facts=_read_facts(decoded.facts),
        )

    @property
    def role(self) -> str:
        """Such as "rank 3" or "server 0"."""
        return f"{'server' if self.is_server else 'rank'} {self.rank}"

    def __str__(self) -> str:
        return f"{self.role} ({self.facts.host})"


class Work(NamedTuple):
    """What a rank has done between two moments. The last three fields are seconds."""

    steps: int
    bytes: int
    summed_bytes: int
    waiting: float
    for_others: float
    transferring: float

    @classmethod
    def between(cls, earlier: core.Totals, later: core.Totals) -> Work:
        """Subtract two running totals. No field of the result is below zero.

        A total can fall: it includes a wait in progress, which may turn out not to count.
        """
        return cls(
            steps=max(later.step - earlier.step, 0),
            bytes=max(later.bytes - earlier.bytes, 0),
            summed_bytes=max(later.summed_bytes - earlier.summed_bytes, 0),
            waiting=max(later.waiting - earlier.waiting, 0),
            for_others=max(later.for_others - earlier.for_others, 0),
            transferring=max(later.transferring - earlier.transferring, 0),
        )


class Traffic(NamedTuple):
    """What a process has exchanged with one other site between two samples."""

    sent: int
    received: int
    chunks: int
    queued_ns: int

    @classmethod
    def between(cls, earlier: core.SiteTraffic | None, later: core.SiteTraffic) -> Traffic:
        """Subtract two samples' counters. `earlier` is None if that sample lacks the site."""
        before = earlier or cls(sent=0, received=0, chunks=0, queued_ns=0)
        return cls(
            sent=later.sent - before.sent,
            received=later.received - before.received,
            chunks=later.chunks - before.chunks,
            queued_ns=later.queued_ns - before.queued_ns,
        )
