"""Floats that no coder can shrink, for measuring how well a link is filled.

All bits are random, except that the exponents keep clear of both ends of their range. So no value
is a denormal, and no sum overflows. Each rank sends a multiple of the same values, which makes
the sum as random as its terms.
"""

import random

import numpy as np

_PERIOD = 262_139  # A prime, so a misplaced chunk is noticed. No chunk is long enough to repeat it.
_HIGHEST_EXPONENT = 234  # Of 254, which leaves room for a factor of a million.
ROUNDING = 2.0**-24  # The largest relative error of one operation in float32.


def _random_floats():
    bits = np.frombuffer(random.Random(0).randbytes(4 * _PERIOD), np.uint32)
    sign_and_fraction = bits & np.uint32(0x807FFFFF)
    exponents = np.frombuffer(random.Random(1).randbytes(2 * _PERIOD), np.uint16)
    exponents = (1 + exponents % _HIGHEST_EXPONENT).astype(np.uint32)
    return (sign_and_fraction | exponents << 23).view(np.float32)


_PATTERN = _random_floats()


def _blocks(array):
    flat = array.reshape(-1)
    return (flat[start : start + _PERIOD] for start in range(0, len(flat), _PERIOD))


def fill(array, factor=1):
    """Overwrites a contiguous array with `factor` times the noise, and returns it."""
    for block in _blocks(array):
        np.multiply(_PATTERN[: len(block)], factor, out=block)
    return array


def floats(length, factor=1):
    return fill(np.empty(length, np.float32), factor)


def check(array, factor, terms):
    """Checks that an array is `factor` times the noise, but for the rounding of so many terms."""
    for block in _blocks(array):
        error = np.abs(block / _PATTERN[: len(block)] - factor).max()
        assert error <= (terms + 2) * ROUNDING * factor, "wrong result"


def factor_of(rank, iteration):
    """What a rank multiplies the noise by. It changes, so that an old result cannot pass."""
    return 1 + (rank + iteration) % 7


def check_sum(array, ranks, iteration):
    check(array, sum(factor_of(rank, iteration) for rank in range(ranks)), ranks)
