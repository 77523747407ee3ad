"""Finds ranks whose weights or learning rates differ, for tensors of any framework.

All ranks apply the same gradients, so they train one model only if they start from the same weights
and step at the same rates. A plugin reduces each weight to a `Fingerprint`, and `compare` raises
on every rank if those differ by more than two kinds of processor would round.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import MismatchError
from .._job.process_sets import ProcessSet
from .._ops.operations import Call, Exchange, Kind, Op, start

_SAMPLE_SIZE = 4096
# If processors round an update differently, their float32 weights drift apart by about 3e-6 of
# their norm in a million steps.
_WEIGHT_TOLERANCE = 1e-4
_RATE_TOLERANCE = 1e-6  # A schedule that is computed in float32 may differ in its last bits.
# The types whose values are compared. Only the epsilons of the short ones exceed the tolerance.
EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 0.0, "float64": 0.0}
_FLOAT = 2  # DLPack's code.
_OPT_OUT = "If the ranks are meant to differ, wrap the optimizer with ranks_may_differ=True."


class Fingerprint(NamedTuple):
    """One number that stands for some values, and how far rounding alone may move it."""

    value: float
    tolerance: float


def sample_positions(size: int, step: int) -> slice:
    """Choose up to 4,096 elements of a flat tensor. Successive steps cover all of them in turn."""
    stride = size // _SAMPLE_SIZE + 1
    return slice(step % stride, None, stride)


@functools.cache
def _direction() -> NDArray[Any]:
    """Return a random vector that is equal on all ranks: NumPy never changes RandomState."""
    random = np.random.RandomState(0)
    signs = random.choice([-1, 1], _SAMPLE_SIZE)
    direction: NDArray[Any] = signs * random.uniform(0.5, 1.5, _SAMPLE_SIZE)
    return direction


def fingerprint(sample: ArrayLike, epsilon: float = 0.0) -> Fingerprint:
    """Project a weight's sample on a random direction. `epsilon` is that of the weight's type."""
    values = np.asarray(sample, np.float64)
    with np.errstate(all="ignore"):  # Infinite weights are not ours to warn about.
        projection, norm = values @ _direction()[: len(values)], np.sqrt(values @ values)
    return Fingerprint(float(projection), float(norm) * max(_WEIGHT_TOLERANCE, epsilon))


def fingerprints_of(arrays: Mapping[str, NDArray[Any]], step: int) -> dict[str, Fingerprint]:
    """Those of the arrays of floats, sorted by name. `step` is as for `sample_positions`."""
    return {
        name: fingerprint(
            array.reshape(-1)[sample_positions(array.size, step)], EPSILONS[array.dtype.name]
        )
        for name, array in sorted(arrays.items())
        if array.dtype.name in EPSILONS
    }


def name_rates(rates: Sequence[Any]) -> dict[str, Any]:
    """Name the learning rates of one optimizer or several, for messages."""
    return {
        "the learning rate" + f" of optimizer {index + 1}" * (len(rates) > 1): rate
        for index, rate in enumerate(rates)
    }


def compare(
    weights: Mapping[str, Fingerprint],
    rates: Mapping[str, float],
    ranks: ProcessSet,
    name: str,
    how_to_broadcast: str,
) -> None:
    """Raise MismatchError on all of `ranks` if their weights or their rates differ.

    Every rank passes the same keys in the same order. `name` is that of the exchange, and
    `how_to_broadcast` is a sentence that tells this plugin's users how to make the weights equal.
    """
    of_rates = [Fingerprint(rate, abs(rate) * _RATE_TOLERANCE) for rate in rates.values()]
    values, tolerances = np.array([*of_rates, *weights.values()], np.float64).reshape(-1, 2).T
    # One maximum gives both extremes, since min(x) = -max(-x).
    table = np.stack([values, -values, tolerances])
    start(Call(Kind.ALLREDUCE, ranks, Op.MAX), {name: Exchange(table, type_code=_FLOAT)}).wait()
    highest, lowest, tolerances = table[0], -table[1], table[2]
    with np.errstate(invalid="ignore"):
        differing = np.flatnonzero(highest - lowest > tolerances)
    if not len(differing):
        return
    first = differing[0]
    key = [*rates, *weights][first]
    if first < len(rates):
        raise MismatchError(
            f"The ranks differ in {key}, from {lowest[first]:g} to {highest[first]:g}, so they do "
            "not train one model. Change it on every rank alike, and give a scheduler the same "
            f"metric on every rank. {_OPT_OUT}"
        )
    others = f" and of {len(differing) - 1} more" if len(differing) > 1 else ""
    raise MismatchError(
        f'The ranks differ in the values of "{key}"{others}, so they do not train one model. '
        f"{how_to_broadcast} {_OPT_OUT}"
    )
