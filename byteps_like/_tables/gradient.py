"""What a rank has pushed to one table since its last step.

The rank keeps its gradient until the step, and *offers* it to the holders. A later offer replaces
an earlier one, and a step names the offer that counts. So a gradient can leave early, and can still
grow, be scaled or be dropped.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import core
from .stored import Request, StoredTable

_MOST_PARTS = 16  # More pushes are merged at once, so that memory follows the distinct ids.


class Rows(NamedTuple):
    """One row of float32 for each distinct id of a batch. Nobody may change the array."""

    batch: core.IdBatch
    values: NDArray[np.float32]


def merged(ids: NDArray[np.int64], values: NDArray[np.float32]) -> Rows:
    """Add up the rows that have the same id."""
    batch = core.IdBatch(ids)
    return Rows(batch, batch.merge(values))


class Gradient:
    """One rank's gradient of one table. Any thread may add to it.

    Attributes:
        scale: The factor that the script has applied since, as by clipping.
        number: The number of the latest offer.
        sent: The call that takes that offer to the primaries, if it has rows.
    """

    def __init__(self, table: StoredTable) -> None:
        self.scale, self.number = 1.0, 0
        self.sent: core.TableCall | None = None
        self._table = table
        self._parts: list[Rows] = []
        self._pushes = 0
        self._usual_pushes = 1  # Those of the last step.
        self._offered_to: int | None = None  # The table's layout, if the offer is up to date.
        self._lock = threading.RLock()

    @property
    def exists(self) -> bool:
        """Whether anything has been pushed, even no row."""
        return self._pushes > 0

    @property
    def batch(self) -> core.IdBatch | None:
        """The ids of the latest offer."""
        return self._parts[0].batch if self._parts else None

    def add(self, rows: Rows) -> None:
        """Add rows, and offer the gradient if the last step had no more pushes than this."""
        with self._lock:
            if self.scale != 1:
                factor, self.scale = np.float32(self.scale), 1.0
                self._parts = [Rows(batch, values * factor) for batch, values in self._parts]
            self._parts.append(rows)
            self._pushes += 1
            self._offered_to = None
            if self._pushes == self._usual_pushes:
                self.offer()
            elif len(self._parts) > _MOST_PARTS:
                self._merge()

    def _merge(self) -> None:
        if len(self._parts) > 1:
            ids = np.concatenate([part.batch.ids for part in self._parts])
            self._parts = [merged(ids, np.concatenate([part.values for part in self._parts]))]

    def offer(self) -> None:
        """Send the gradient to every copy, unless it is on its way as it is."""
        with self._lock:
            if self._offered_to == self._table.layout:
                return
            self._merge()
            self.number, self.sent = self.number + 1, None
            for batch, values in self._parts:
                self.sent, _ = self._table.start_on_all(
                    Request.OFFER, detail=self.number, batch=batch, rows=values
                )
            self._offered_to = self._table.layout

    def clear(self) -> None:
        """Drop the gradient, as after a step."""
        with self._lock:
            self._usual_pushes = self._pushes or self._usual_pushes
            self._parts, self._pushes, self.scale = [], 0, 1.0
            self._offered_to = self.sent = None
