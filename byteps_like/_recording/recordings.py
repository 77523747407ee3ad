"""Finds and loads the files that a job's processes have recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._config.settings import folder_beside
from .._errors import UsageError
from .._native import core
from .clocks import Clock, Reading
from .samples import Identity
from .usage import Usage, measure

GLOB = "*.bpstrace"
_MAX_IDENTITY_BYTES = 1 << 16  # The first record ends within so many bytes of a file's start.


@dataclass(frozen=True)
class Recording:
    """The records of one process in one generation. ps_core/telemetry/records.h defines them."""

    who: Identity
    began: float  # On the process's own clock, like all times in the records.
    calendar: float  # The same moment, in seconds since 1970.
    readings: list[Reading]
    samples: list[core.Sample]
    steps: list[core.StepRecord]
    waits: list[core.WaitRecord]
    operations: list[core.OperationRecord]
    services: list[core.ServiceRecord]
    lost_servers: list[core.LostServerRecord]
    failure: str  # Empty unless the generation has failed.

    @property
    def job(self) -> str:
        """The job's id. A job of one rank has none, so its process id stands in."""
        return f"{self.who.job or self.who.facts.pid:016x}"

    def usage(self) -> Usage | None:
        """Measure the process from its second step on, after it has loaded and warmed up."""
        return measure(self.who, self.samples, self.steps[1].began if self.steps[1:] else 0)


def find(folders: Iterable[Path]) -> list[Path]:
    """List the recordings in these folders, at any depth. Of copies, only the longest is listed.

    The path of a Horovod timeline stands for the folder of recordings beside it.
    """
    files: dict[str, Path] = {}
    for folder in folders:
        if folder_beside(folder).is_dir():
            folder = folder_beside(folder)
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.")
        for file in filter(Path.is_file, folder.rglob(GLOB)):
            copies = file, files.get(file.name, file)
            files[file.name] = max(copies, key=lambda copy: copy.stat().st_size)
    return sorted(files.values())


def read(path: Path, only_identity: bool = False) -> Recording | None:
    """Read a file up to its last whole record.

    Args:
        path: The recording. Its process may have crashed, or may still be writing it.
        only_identity: Read only the first record, which says whose recording it is.

    Returns:
        The recording, or None if the file does not hold even the first record.

    Raises:
        UsageError: The file is no recording, has another format version, or is damaged.
    """
    with path.open("rb") as file:
        data = file.read(_MAX_IDENTITY_BYTES if only_identity else -1)
    try:
        decoded = core.read_recording(data, only_identity)
        if decoded is None:
            return None
        who = Identity.from_core(decoded.opening.identity)
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}. Move it away to see the others.") from None
    return Recording(
        who=who,
        began=decoded.opening.began,
        calendar=decoded.opening.calendar,
        readings=[Reading(c.asked_at, c.scheduler_time, c.answered_at) for c in decoded.clocks],
        samples=decoded.samples,
        steps=decoded.steps,
        waits=decoded.waits,
        operations=decoded.operations,
        services=decoded.services,
        lost_servers=decoded.lost_servers,
        failure=decoded.failure,
    )


def read_all(paths: Iterable[Path]) -> list[Recording]:
    """Read the files, and sort them: ranks before servers, then by number, then by time."""
    found = filter(None, map(read, paths))
    return sorted(found, key=lambda one: (one.who.is_server, one.who.rank, one.calendar))


def by_job(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group files by job id, with the latest job last. Each generation counts as a job."""
    files, times = defaultdict(list), {}
    for path in paths:
        if recording := read(path, only_identity=True):
            files[recording.job].append(path)
            times[recording.job] = recording.calendar
    return {job: files[job] for job in sorted(files, key=times.__getitem__)}


def clocks(recordings: Sequence[Recording]) -> list[Clock]:
    """Make each recording's clock. Those without a clock reading are aligned by the calendar."""
    reference = next((one for one in recordings if one.readings), None)
    shift = Clock(reference.readings)(reference.began) - reference.calendar if reference else 0
    return [
        Clock(one.readings or [Reading(one.began, one.calendar + shift, one.began)])
        for one in recordings
    ]


def usages(recordings: Sequence[Recording]) -> list[Usage]:
    """Measure each rank and server, from the longest of its recordings."""
    measured = sorted(filter(None, map(Recording.usage, recordings)), key=lambda one: one.seconds)
    longest = {(usage.who.is_server, usage.who.rank): usage for usage in measured}
    return [longest[role] for role in sorted(longest)]
