"""Finds and reads the files that processes have recorded. docs/timeline.md has the format."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._errors import UsageError
from .._settings import folder_beside
from .clocks import Clock, Reading
from .samples import Fields, Identity, Sample, Totals
from .usage import Usage, measure

GLOB = "*.bpstrace"
_MAGIC = b"BPSTRACE"
_VERSION = 1
_HEAD = struct.Struct("<BI")
_IDENTITY, _CLOCK, _SAMPLE, _STEP, _WAIT, _OPERATION, _SERVICE, _FAILURE, _LOST_SERVER = range(9)


class Step(NamedTuple):
    began: float
    totals: Totals


class Wait(NamedTuple):
    began: float
    ended: float


class Operation(NamedTuple):
    began: float
    matched: float
    ended: float
    step: int
    bytes: int
    plan: int
    kind: int
    failed: bool
    name: str


class Service(NamedTuple):
    began: float
    ended: float
    work: float
    bytes: int
    plan: int
    lane: int


@dataclass
class Recording:
    who: Identity
    began: float
    calendar: float  # The same moment, in seconds since 1970.
    readings: list[Reading] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    services: list[Service] = field(default_factory=list)
    failure: str = ""
    lost_servers: list[tuple[float, str]] = field(default_factory=list)  # When, and who.

    def add(self, kind: int, fields: Fields) -> None:
        if kind == _OPERATION:
            self.operations.append(Operation._make((*fields.numbers("dddQQQB?"), fields.text())))
        elif kind == _WAIT:
            self.waits.append(Wait(*fields.numbers("dd")))
        elif kind == _STEP:
            self.steps.append(Step(fields.numbers("d")[0], Totals.read(fields)))
        elif kind == _SERVICE:
            self.services.append(Service(*fields.numbers("dddQQI")))
        elif kind == _SAMPLE:
            self.samples.append(Sample.read(fields))
        elif kind == _CLOCK:
            self.readings.append(Reading(*fields.numbers("ddd")))
        elif kind == _FAILURE:
            self.failure = fields.text()
        elif kind == _LOST_SERVER:
            self.lost_servers.append((fields.numbers("d")[0], fields.text()))
        else:
            raise ValueError(f"a record has the type {kind}")

    @property
    def job(self) -> str:
        """A job of one rank has no id of its own."""
        return f"{self.who.job or self.who.facts.pid:016x}"

    def usage(self) -> Usage | None:
        """Without what comes before the second step, which is loading and warming up."""
        return measure(self.who, self.samples, self.steps[1].began if self.steps[1:] else 0)


def find(places: Iterable[Path]) -> list[Path]:
    """In these folders, at any depth. A file that has been copied counts once."""
    files: dict[str, Path] = {}
    for place in places:
        if folder_beside(place).is_dir():
            place = folder_beside(place)
        if not place.is_dir():
            raise UsageError(f"{place} is not a folder.")
        for file in filter(Path.is_file, place.rglob(GLOB)):
            copies = file, files.get(file.name, file)
            files[file.name] = max(copies, key=lambda copy: copy.stat().st_size)
    return sorted(files.values())


def _records(data: bytes, position: int) -> Iterator[tuple[int, Fields]]:
    """A crash may leave half a record at the end, and a host's crash may leave zeros."""
    while position + _HEAD.size <= len(data):
        kind, size = _HEAD.unpack_from(data, position)
        position += _HEAD.size + size
        if size == 0 or position > len(data):
            return
        yield kind, Fields(data[position - size : position])


def read(path: Path, only_identity: bool = False) -> Recording | None:
    """None if its process ended before it had said who it was."""
    with path.open("rb") as file:
        data = file.read(1 << 16 if only_identity else -1)
    start = len(_MAGIC) + 4
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise UsageError(f"{path} is not a recording.")
    version = int.from_bytes(data[len(_MAGIC) : start], "little")
    if len(data) >= start and version != _VERSION:
        raise UsageError(
            f"{path} has the format version {version}, but this byteps_like reads only version "
            f"{_VERSION}. Use the one that recorded it."
        )
    recording = None
    try:
        for kind, fields in _records(data, start):
            if recording is not None:
                recording.add(kind, fields)
                continue
            if kind != _IDENTITY:
                raise ValueError("it does not say whose it is")
            began, calendar = fields.numbers("dd")
            recording = Recording(Identity.read(fields), began, calendar)
            if only_identity:
                break
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Move it away to see the others.") from None
    return recording


def read_all(paths: Iterable[Path]) -> list[Recording]:
    found = filter(None, map(read, paths))
    return sorted(found, key=lambda one: (one.who.is_server, one.who.rank, one.calendar))


def by_job(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The latest job comes last. Each generation of a job is one."""
    files, times = defaultdict(list), {}
    for path in paths:
        if recording := read(path, only_identity=True):
            files[recording.job].append(path)
            times[recording.job] = recording.calendar
    return {job: files[job] for job in sorted(files, key=times.__getitem__)}


def clocks(recordings: Sequence[Recording]) -> list[Clock]:
    """One that has no reading of the scheduler's clock goes by the calendar."""
    guide = next((one for one in recordings if one.readings), None)
    shift = Clock(guide.readings)(guide.began) - guide.calendar if guide else 0
    return [
        Clock(one.readings or [Reading(one.began, one.calendar + shift, one.began)])
        for one in recordings
    ]


def usages(recordings: Sequence[Recording]) -> list[Usage]:
    """Of each role's longest recording."""
    measured = sorted(filter(None, map(Recording.usage, recordings)), key=lambda one: one.seconds)
    longest = {(usage.who.is_server, usage.who.rank): usage for usage in measured}
    return [longest[role] for role in sorted(longest)]
