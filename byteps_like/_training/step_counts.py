"""Says when the ranks of a TensorFlow, Keras or JAX script compare their weights.

A comparison comes before steps 0, 1, 2, 4 and so on to 128, and then before every 128th. The steps
are counted in Python, so that join() and a change of ranks can restart every count.
"""

from __future__ import annotations

import itertools
from collections import Counter

from .._job.components import Component

NOT_DUE = -1
_PERIOD = 128


class StepCounts(Component):
    """The steps since the generation began or since the last join(), which all ranks count alike.

    Attributes:
        by_counter: The steps. Each wrapper has one counter for each list of variables.
        skips_first_comparison: Set for scripts that import Horovod or BytePS, whose examples
            broadcast only after the first step.
    """

    def __init__(self) -> None:
        self.by_counter: Counter[int] = Counter()
        self.skips_first_comparison = False
        self.optimizer_ids = itertools.count()

    def count(self, counter: int) -> int:
        """Count a step. Return the number of the comparison that is due, or `NOT_DUE`."""
        step = self.by_counter[counter]
        self.by_counter[counter] += 1
        if step == 0 and self.skips_first_comparison:
            return NOT_DUE
        if step >= _PERIOD:
            return NOT_DUE if step % _PERIOD else step // _PERIOD + _PERIOD.bit_length() - 1
        return step.bit_length() if step.bit_count() <= 1 else NOT_DUE

    def flush(self) -> None:
        self.by_counter.clear()

    def close(self) -> None:
        self.by_counter.clear()
