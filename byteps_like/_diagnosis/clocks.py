"""Turns a process's times into the scheduler's."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

_STRETCH_SECONDS = 10
_MOST_DRIFT = 1e-3  # Twice what NTP may slew a clock by. More is an error of the readings.


class Reading(NamedTuple):
    asked_at: float
    told: float
    answered_at: float

    @property
    def time(self) -> float:
        return (self.asked_at + self.answered_at) / 2

    @property
    def doubt(self) -> float:
        return (self.answered_at - self.asked_at) / 2


class Clock:
    """The offset runs straight between the quickest readings of each stretch, to follow drift."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        best: dict[float, Reading] = {}
        for reading in readings:
            stretch = (reading.time - readings[0].time) // _STRETCH_SECONDS
            if stretch not in best or reading.doubt < best[stretch].doubt:
                best[stretch] = reading
        self._times: list[float] = []
        self._offsets: list[float] = []
        self.doubt = 0.0
        for reading in sorted(best.values(), key=lambda one: one.time):
            offset = reading.told - reading.time
            if self._times:
                # A slow reading moves the offset only as far as it proves that it has moved.
                known, most = self._offsets[-1], _MOST_DRIFT * (reading.time - self._times[-1])
                offset = min(max(known, offset - reading.doubt), offset + reading.doubt)
                offset = min(max(offset, known - most), known + most)
            self._times.append(reading.time)
            self._offsets.append(offset)
            self.doubt = max(self.doubt, reading.doubt)

    def __call__(self, time: float) -> float:
        times, offsets = self._times, self._offsets
        after = bisect.bisect(times, time)
        if after in (0, len(times)):
            return time + offsets[after and -1]
        part = (time - times[after - 1]) / (times[after] - times[after - 1])
        return time + offsets[after - 1] + part * (offsets[after] - offsets[after - 1])
