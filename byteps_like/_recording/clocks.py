"""Converts a process's times to the scheduler's clock."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

_INTERVAL_SECONDS = 10
_MAX_DRIFT = 1e-3  # Twice NTP's fastest slew. More than this is an error of the readings.


class Reading(NamedTuple):
    """One round trip in which a process asked the scheduler for the time."""

    asked_at: float
    scheduler_time: float
    answered_at: float

    @property
    def time(self) -> float:
        """The middle of the round trip, on the process's clock."""
        return (self.asked_at + self.answered_at) / 2

    @property
    def uncertainty(self) -> float:
        """The largest possible error of taking `scheduler_time` for the moment `time`."""
        return (self.answered_at - self.asked_at) / 2


class Clock:
    """A function from a process's time to the scheduler's time.

    It takes the fastest round trip of each 10 s interval, and interpolates the offset linearly
    between those, so that it follows drift.

    Attributes:
        uncertainty: The largest uncertainty of the readings in use, in seconds.
    """

    def __init__(self, readings: Sequence[Reading]) -> None:
        best: dict[float, Reading] = {}
        for reading in readings:
            interval = (reading.time - readings[0].time) // _INTERVAL_SECONDS
            if interval not in best or reading.uncertainty < best[interval].uncertainty:
                best[interval] = reading
        self._times: list[float] = []
        self._offsets: list[float] = []
        self.uncertainty = 0.0
        for reading in sorted(best.values(), key=lambda one: one.time):
            offset = reading.scheduler_time - reading.time
            if self._times:
                # Keep the previous offset as far as this reading's uncertainty allows, so that a
                # slow round trip does not move it. Then limit the change to the fastest drift.
                known, limit = self._offsets[-1], _MAX_DRIFT * (reading.time - self._times[-1])
                offset = min(max(known, offset - reading.uncertainty), offset + reading.uncertainty)
                offset = min(max(offset, known - limit), known + limit)
            self._times.append(reading.time)
            self._offsets.append(offset)
            self.uncertainty = max(self.uncertainty, reading.uncertainty)

    def __call__(self, time: float) -> float:
        times, offsets = self._times, self._offsets
        after = bisect.bisect(times, time)
        if after in (0, len(times)):
            return time + offsets[0 if after == 0 else -1]
        part = (time - times[after - 1]) / (times[after] - times[after - 1])
        return time + offsets[after - 1] + part * (offsets[after] - offsets[after - 1])
