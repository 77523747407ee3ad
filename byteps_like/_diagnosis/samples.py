"""Reads what a process tells of itself. ps_core/watch/sample.h has the meanings."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .._facts import Facts
from .._wording import printable

T = TypeVar("T")


class Fields:
    """Raises ValueError rather than read past the end."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        try:
            values = struct.unpack_from("<" + codes, self._data, self._position)
        except struct.error:
            raise ValueError("it is too short") from None
        if not all(map(math.isfinite, values)):
            raise ValueError("a number is not finite")
        self._position += struct.calcsize("<" + codes)
        return values

    def text(self) -> str:
        (size,) = self.numbers("I")
        self._position += size
        if self._position > len(self._data):
            raise ValueError("it is too short")
        return self._data[self._position - size : self._position].decode(errors="backslashreplace")

    def items(self, read: Callable[[], T]) -> list[T]:
        return [read() for _ in range(self.numbers("I")[0])]


def _read_facts(text: str) -> Facts:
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
    job: int
    generation: int
    is_server: bool
    rank: int
    site: int
    ranks: int
    hosts: int
    facts: Facts

    @classmethod
    def read(cls, fields: Fields) -> Identity:
        job, generation, is_server, rank, site, ranks, hosts = fields.numbers("QI?iIII")
        return cls(job, generation, is_server, rank, site, ranks, hosts, _read_facts(fields.text()))

    @property
    def role(self) -> str:
        return f"{'server' if self.is_server else 'rank'} {self.rank}"

    def __str__(self) -> str:
        return f"{self.role} ({self.facts.host})"


class Totals(NamedTuple):
    step: int
    operations: int
    bytes: int
    summed_bytes: int
    waiting: float
    for_others: float
    transferring: float

    @classmethod
    def read(cls, fields: Fields) -> Totals:
        return cls(*fields.numbers("QQQQddd"))

    def since(self, earlier: Totals) -> Totals:
        """A wait that was going on may have turned out to be none, so times can fall."""
        return Totals._make(max(now - then, 0) for now, then in zip(self, earlier, strict=True))


class Pending(NamedTuple):
    submitted_at: float
    bytes: int
    matched: bool
    name: str
    ranks: tuple[int, ...]

    @classmethod
    def read(cls, fields: Fields) -> Pending:
        (submitted_at, size, matched), name = fields.numbers("dQ?"), fields.text()
        return cls(
            submitted_at, size, matched, name, tuple(fields.items(lambda: fields.numbers("i")[0]))
        )


class Traffic(NamedTuple):
    sent: int
    received: int
    chunks: int
    queued_ns: int


class Thread(NamedTuple):
    is_ours: bool
    running_ns: int
    queued_ns: int


@dataclass(frozen=True)
class Sample:
    time: float
    totals: Totals
    last_submission: float
    pending_count: int
    pending: list[Pending]
    traffic: dict[int, Traffic]  # By site.
    threads: dict[int, Thread]
    cpus: frozenset[int]
    counters: list[int]

    @classmethod
    def read(cls, fields: Fields) -> Sample:
        numbers = fields.numbers
        (time,), totals = numbers("d"), Totals.read(fields)
        last_submission, pending_count = numbers("dQ")
        pending = fields.items(lambda: Pending.read(fields))
        traffic = {site: Traffic(*rest) for site, *rest in fields.items(lambda: numbers("IQQQQ"))}
        threads = {key: Thread(*rest) for key, *rest in fields.items(lambda: numbers("I?QQ"))}
        cpus = frozenset(fields.items(lambda: numbers("H")[0]))
        counters = fields.items(lambda: numbers("Q")[0])
        return cls(
            time, totals, last_submission, pending_count, pending, traffic, threads, cpus, counters
        )
