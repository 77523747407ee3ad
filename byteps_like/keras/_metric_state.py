"""Merges the ranks' states of one metric, or refuses if that might give a wrong result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import UsageError
from .._keras.library import is_tf_variable
from ._backends import backend, keras

State = list[NDArray[Any]]  # The values of a metric's variables.

_TRIAL_ROWS = 64
_TOLERANCE = 1e-3  # A ratio often has a small constant in its denominator.


def variables_of(metric: Any) -> list[Any]:
    """The metric's variables, including plain tf.Variables, which Keras 3 does not list."""
    held = [value for value in vars(metric).values() if is_tf_variable(value)]
    return list({id(one): one for one in [*metric.variables, *held]}.values())


def read(metric: Any) -> State:
    return [np.array(variable.numpy()) for variable in variables_of(metric)]


def _write(metric: Any, state: State) -> None:
    for variable, value in zip(variables_of(metric), state, strict=True):
        variable.assign(value)


@contextmanager
def restoring(metric: Any) -> Iterator[None]:
    """After the block, the metric has its former state again."""
    former = read(metric)
    try:
        yield
    finally:
        _write(metric, former)


def merge(metric: Any, states: Sequence[State]) -> None:
    """Overwrite the metric's state with the merged `states`. All ranks raise, or none does."""
    of_keras = getattr(keras.metrics.Metric, "merge_state", None)  # Keras 3 has none.
    if len(states) == 1:
        _write(metric, states[0])
    elif getattr(type(metric), "merge_state", None) is not of_keras:
        copies = [_copy_with(metric, state) for state in states[1:]]
        _write(metric, states[0])
        metric.merge_state(copies)
    elif _can_be_added(metric, states):
        _write(metric, _added(metric, states))
    else:
        raise UsageError(
            f'MetricAverageCallback cannot merge the metric "{metric.name}", since adding up the '
            "ranks' variables is not known to give its result on all their data. Give "
            f"{type(metric).__name__} a method merge_state(self, metrics), which takes the state "
            "of those other metrics into its own."
        )


def _copy_with(metric: Any, state: State) -> Any:
    try:
        copy = type(metric).from_config(metric.get_config())
        _write(copy, state)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f'MetricAverageCallback cannot copy the metric "{metric.name}" for its merge_state(). '
            f"Its constructor must take what get_config() returns, and make all variables: {error}"
        ) from error
    return copy


def _added(metric: Any, states: Sequence[State]) -> State:
    """Add up the states by each variable's `aggregation`, as tf.distribute does for replicas."""
    total = []
    for variable, *values in zip(variables_of(metric), *states, strict=True):
        aggregation = str(getattr(variable.aggregation, "name", variable.aggregation)).lower()
        counted = values[:1] if aggregation == "only_first_replica" else values
        combine = np.mean if aggregation == "mean" else np.sum
        total.append(np.asarray(combine(counted, axis=0), values[0].dtype))
    return total


def _can_be_added(metric: Any, states: Sequence[State]) -> bool:
    """Whether adding the states gives the state after all the data. Keras's own metrics do.

    A script's own metric is tested: a doubled state must act as twice the data. That leaves a ratio
    of sums unchanged, and makes a count grow. It makes a maximum grow too, so only a real update
    can tell a count from a maximum.
    """
    if type(metric) is getattr(keras.metrics, type(metric).__name__, None):
        return True
    if not all(_is_fixed(one.shape) for one in variables_of(metric)):
        return False
    # Doubling one state alone exposes a stored constant, such as a threshold. The sum of all states
    # would already have a wrong constant.
    is_ratio = all(_agree(*_once_and_twice(metric, some)) for some in (states[:1], states))
    return is_ratio or _is_count(metric)


def _is_fixed(shape: Any) -> bool:
    """A tf.Variable may leave its lengths open, and even its number of dimensions."""
    return getattr(shape, "rank", 0) is not None and None not in tuple(shape)


def _is_count(metric: Any) -> bool:
    """Whether a second update with a made-up batch changes the result, as adding the state does."""
    labels = backend.to_tensor(np.arange(_TRIAL_ROWS, dtype=np.float32)[:, None] % 2)
    predictions = backend.to_tensor(np.linspace([0.01], [0.99], _TRIAL_ROWS, dtype=np.float32))
    try:
        metric.reset_state()
        metric.update_state(labels, predictions)
        after_one = read(metric)
        metric.update_state(labels, predictions)
    except Exception:  # It takes other inputs, so nothing is known.
        return False
    wanted = _result_of(metric, read(metric))
    once, twice = _once_and_twice(metric, [after_one])
    return _agree(twice, wanted) and not _agree(once, wanted)


def _once_and_twice(metric: Any, states: Sequence[State]) -> list[NDArray[Any]]:
    return [_result_of(metric, _added(metric, [*states] * count)) for count in (1, 2)]


def _result_of(metric: Any, state: State) -> NDArray[Any]:
    _write(metric, state)
    return _flattened(metric.result())


def _flattened(result: Any) -> NDArray[Any]:
    if isinstance(result, Mapping | list | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        return np.concatenate([_flattened(part) for part in parts])
    return backend.to_numpy(result).ravel()


def _agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return bool(np.allclose(first, second, _TOLERANCE, 0, equal_nan=True))
