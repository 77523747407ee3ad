"""Values that no coder can shrink, so that a measurement shows the rate of the links."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_PERIOD = 262_139  # A prime, so a misplaced chunk is noticed. No chunk is long enough to repeat it.
_HIGHEST_EXPONENT = 234  # Of 254, which leaves room for a factor of a million.


def random_floats(length: int) -> NDArray[np.float32]:
    """Return floats of random bits, the same on every rank. None is a denormal or near overflow."""
    generator = np.random.default_rng(0)
    count = min(length, _PERIOD)
    sign_and_fraction = generator.integers(0, 1 << 32, count, np.uint32) & np.uint32(0x807FFFFF)
    exponents = generator.integers(1, _HIGHEST_EXPONENT, count, np.uint32, endpoint=True)
    return np.resize((sign_and_fraction | exponents << np.uint32(23)).view(np.float32), length)


def factors_of_round(number: int, ranks: int) -> list[int]:
    """Return the multiple that each rank sends. It changes with the round, so no old sum passes."""
    return [1 + (rank + number) % 7 for rank in range(ranks)]


def is_multiple(total: NDArray[np.float32], of: NDArray[np.float32], factors: list[int]) -> bool:
    """Return whether `total` is the sum of these multiples, added in any order. Overwrites it."""
    factor = sum(factors)
    rounding = (len(factors) + 2) * 2.0**-24 * factor
    with np.errstate(all="ignore"):  # A wrong total may overflow here.
        ratios = np.divide(total, of, out=total)
    return bool(factor - rounding <= ratios.min() and ratios.max() <= factor + rounding)
