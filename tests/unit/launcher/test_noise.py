"""The values that `bps bench --sweep` sums: they do not shrink, and a wrong sum is noticed."""

import zlib

import numpy as np
import pytest
from byteps_like._launcher.bench.noise import is_multiple, random_floats

VALUES = random_floats(50_000)


def sum_of(factors):
    return sum(VALUES * np.float32(factor) for factor in factors)


@pytest.mark.parametrize("ranks", [1, 2, 8, 1000])
def test_a_sum_is_finite_passes_the_check_and_does_not_shrink(ranks):
    factors = [1 + rank % 7 for rank in range(ranks)]
    total = sum_of(factors)
    assert np.isfinite(total).all()
    planes = total.view(np.uint8).reshape(-1, 4).T.tobytes()
    assert len(zlib.compress(planes)) > 0.98 * total.nbytes
    assert is_multiple(total, VALUES, factors)


@pytest.mark.parametrize("wrong", [0, np.nan, np.inf, -1, 1.00001])
def test_one_wrong_element_is_noticed(wrong):
    total = sum_of([1, 2, 3])
    total[12_345] *= wrong
    assert not is_multiple(total, VALUES, [1, 2, 3])


def test_a_missing_rank_is_noticed():
    factors = [1 + rank % 7 for rank in range(1000)]
    assert not is_multiple(sum_of(factors[1:]), VALUES, factors)
