"""Makes an epoch's metrics those that one process would report on all ranks' data."""

from __future__ import annotations

import numbers
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import MismatchError
from .._job.process_sets import ProcessSet, global_process_set
from .._keras._internals import single_metrics
from .._ops.objects import allgather_object
from . import _metric_state
from ._backends import backend, keras
from ._callback_list import OrderedCallback
from ._metric_state import State

Numbers = dict[str, NDArray[Any]]


def _numbers_in(logs: dict[str, Any]) -> Numbers:
    arrays = {
        name: backend.to_numpy(one) if backend.is_tensor(one) else one for name, one in logs.items()
    }
    return {
        name: np.array(value, np.float64)
        for name, value in arrays.items()
        if isinstance(value, numbers.Real)
        or (isinstance(value, np.ndarray) and value.dtype.kind in "fiu")
    }


def _results_in(results: dict[str, Any]) -> Numbers:
    """A metric's result may be a dict, whose items Keras logs in its place."""
    found = _numbers_in(results)
    for value in results.values():
        if isinstance(value, dict):
            found |= _results_in(value)
    return found


def _logged(value: NDArray[Any]) -> Any:
    return value if value.ndim else float(value)


def _averages(of_ranks: list[Numbers]) -> Numbers:
    """Average each number over the ranks that have it. If they agree, it is not rounded."""
    averages = {}
    for name in dict.fromkeys(name for own in of_ranks for name in own):
        first, *others = values = [own[name] for own in of_ranks if name in own]
        agree = all(np.array_equal(first, other) for other in others)
        averages[name] = first if agree else np.mean(values, axis=0)
    return averages


class _Reading(NamedTuple):
    """One rank's metrics, at the end of its training or its validation."""

    states: dict[int, State]  # By the metric's id() on that rank, and by its index once sent.
    results: Numbers


class _RankReport(NamedTuple):
    """What one rank tells the others at the end of an epoch."""

    logged: Numbers
    readings: dict[str, _Reading]  # By the prefix of their names in the logs.
    shapes: list[list[str]]  # Of each metric's variables.


def _read(model: Any) -> _Reading:
    states = {id(metric): _metric_state.read(metric) for metric in single_metrics(model)}
    return _Reading(states, _results_in(model.get_metrics_result()))


def _by_index(reading: _Reading, metrics: list[Any]) -> _Reading:
    """Key the states by their metrics' indices, which are the same on all ranks.

    The first validation may have added metrics, or variables to one. Those have no state here.
    """
    states = {
        index: state
        for index, metric in enumerate(metrics)
        if (state := reading.states.get(id(metric)))
        and len(state) == len(_metric_state.variables_of(metric))
    }
    return reading._replace(states=states)


def _results_of_all(model: Any, readings: list[_Reading]) -> Numbers:
    with ExitStack() as stack:
        for index, metric in enumerate(single_metrics(model)):
            if states := [one.states[index] for one in readings if index in one.states]:
                stack.enter_context(_metric_state.restoring(metric))
                _metric_state.merge(metric, states)
        return _results_in(model.get_metrics_result())


def _mergeable_results(model: Any, readings: list[_Reading]) -> Numbers:
    """The results on all ranks' data, without those of metrics that keep their state in Python.

    Such a metric shows itself when a rank's variables do not reproduce that rank's result.
    """
    results = _results_of_all(model, readings)
    if not all(map(_metric_state.variables_of, single_metrics(model))):
        for reading in readings:
            alone = _results_of_all(model, [reading])
            results = {
                name: result
                for name, result in results.items()
                if _is_result(name, name, alone, reading)
            }
    return results


class _MergeMetrics(keras.callbacks.Callback):
    """Merges the metrics. It precedes the script's callbacks, so all of them see the result."""

    def __init__(self, ranks: ProcessSet) -> None:
        super().__init__()
        self._ranks = ranks
        self._readings: dict[str, _Reading] = {}  # By the prefix of their names in the logs.
        self._is_in_epoch = False

    def _note(self, prefix: str) -> None:
        if self._is_in_epoch and backend.has_own_metrics() and prefix not in self._readings:
            self._readings[prefix] = _read(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._readings, self._is_in_epoch = {}, True

    def on_test_begin(self, logs: Any = None) -> None:
        self._note("")  # Validation is about to reset them.

    def on_test_end(self, logs: Any = None) -> None:
        self._note("val_")

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._note("")
        self._is_in_epoch = False
        logs = {} if logs is None else logs
        metrics = single_metrics(self.model)
        readings = {prefix: _by_index(one, metrics) for prefix, one in self._readings.items()}
        shapes = [[str(one.shape) for one in _metric_state.variables_of(of)] for of in metrics]
        own = _RankReport(_numbers_in(logs), readings, shapes)
        of_ranks = [one for one in allgather_object(own, "the metrics' state", self._ranks) if one]
        if any(report.shapes != shapes for report in of_ranks):
            raise MismatchError(
                "The ranks differ in their metrics' variables, so MetricAverageCallback cannot "
                "merge them. Give every rank the same metrics, and validation data if only that "
                "updates one of them."
            )
        merged = _averages([report.logged for report in of_ranks])
        for prefix in ("", "val_"):
            reports = [report for report in of_ranks if prefix in report.readings]
            if not reports:
                continue
            results = _mergeable_results(self.model, [one.readings[prefix] for one in reports])
            for name, result in results.items():
                # A train_step may log a number of its own under a metric's name. And if result()
                # returns a variable, Keras 3 logs the validation's value for the training too.
                if all(
                    any(
                        _is_result(prefix + name, name, report.logged, reading)
                        for reading in report.readings.values()
                    )
                    for report in reports
                ):
                    merged[prefix + name] = result
        logs.update({name: _logged(value) for name, value in merged.items()})


def _is_result(key: str, name: str, logged: Numbers, reading: _Reading) -> bool:
    """Whether the number logged under `key` is the reading's result of the metric `name`."""
    if key not in logged or name not in reading.results:
        return False
    if logged[key].shape != reading.results[name].shape:
        return False
    return bool(np.allclose(logged[key], reading.results[name], 1e-5, 0, equal_nan=True))


class MetricAverageCallback(OrderedCallback):
    """At each epoch's end, gives every rank the metrics that one process would have on all data.

    The ranks' metric variables are added up, and each metric is computed from the sums. So shards
    may differ in size, and an AUC is that of all the data. All other callbacks see these results,
    wherever this one stands in the list. Any other number in the logs is averaged over the ranks
    that have it.

    A metric of your own must be a ratio of sums or a count, or have a method
    `merge_state(self, metrics)`. Otherwise `fit()` raises `UsageError`. If the ranks have different
    metrics, it raises `MismatchError`.

    Args:
        device: Has no effect.
        process_set: The ranks that take part.
    """

    def __init__(self, device: str = "", process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._process_set = process_set
        self._merge = _MergeMetrics(process_set)

    def _reorder(self, callbacks: list[Any]) -> None:
        if self._merge not in callbacks:
            callbacks.insert(0, self._merge)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Average the numbers that earlier callbacks have added to `logs`. Keras calls this."""
        logs = {} if logs is None else logs
        of_ranks = allgather_object(_numbers_in(logs), "the metrics", self._process_set)
        averages = _averages([own for own in of_ranks if own])
        logs.update({name: _logged(value) for name, value in averages.items()})
