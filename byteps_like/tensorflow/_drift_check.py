"""Compares the ranks' weights and learning rates as they train, eagerly or in a graph.

In a graph, one op counts the step. A second op compares, in a branch that runs only when a
comparison is due.
"""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from .._job.process_sets import ProcessSet
from .._job.state import job
from .._keras._internals import tf_variable
from .._keras.variables import is_variable, names_of, notes_of
from .._training import drift
from .._training.step_counts import NOT_DUE, StepCounts
from . import _internals
from ._graph import c_api, graphs, kernels, ordering, xla
from ._graph.c_api import KernelRun

_COUNT, _COMPARE = "BytepsLikeCountStep", "BytepsLikeCompare"
_HOW_TO_BROADCAST = (
    "Build the model and the optimizer, and call broadcast_variables(model.weights + "
    "optimizer.variables, 0) before the first step and after a restore. fit() needs "
    "BroadcastGlobalVariablesCallback(0), and a v1 session BroadcastGlobalVariablesHook(0). After "
    "that, every rank must change its weights and its learning rate alike."
)


class _Weight(NamedTuple):
    """What a comparison needs to know of a variable, besides a sample of its values."""

    name: str
    size: int
    epsilon: float  # Of its type.


def _size_of(variable: Any) -> int:
    return math.prod(map(int, variable.shape))


def _comparable(variables: Sequence[Any]) -> dict[str, Any]:
    """The shared float variables, sorted by name, since ranks may list them in any order."""
    chosen = [
        one
        for one in variables
        if is_variable(one)
        and not notes_of(one).is_local
        and tf_variable(one).dtype.base_dtype.is_floating
        and tf_variable(one).shape.num_elements()
    ]
    return dict(sorted(zip(names_of(chosen), chosen, strict=True), key=lambda pair: pair[0]))


def _layout_of(variables: Mapping[str, Any]) -> list[_Weight]:
    return [
        _Weight(
            name, _size_of(one), drift.EPSILONS.get(tf_variable(one).dtype.base_dtype.name, 0.0)
        )
        for name, one in variables.items()
    ]


def _sample(variable: Any, number: Any, is_sparse: bool) -> tf.Tensor:
    """The elements that comparison `number` looks at. `is_sparse` is for a gradient of rows."""
    size = _size_of(variable)
    positions = drift.sample_positions(size, number)
    if positions.step == 1:
        values = tf.reshape(tf_variable(variable), [-1])
    elif is_sparse:  # Once rows have been gathered from a variable, a read copies all of it.
        width = size // int(variable.shape[0])
        indices = tf.range(positions.start, size, positions.step, tf.int64)
        rows = tf.reshape(tf.gather(tf_variable(variable), indices // width), [-1, width])
        values = tf.gather(rows, indices % width, batch_dims=1)
    else:
        start = tf.reshape(tf.cast(positions.start, tf.int64), [1])
        end, stride = (tf.constant([one], tf.int64) for one in (size, positions.step))
        values = tf.strided_slice(tf.reshape(tf_variable(variable), [-1]), start, end, stride)
    return tf.cast(values, tf.float64)


def _compare(
    layout: list[_Weight],
    number: int,
    values: NDArray[Any],
    ranks: ProcessSet,
    name: str,
    advice: str = _HOW_TO_BROADCAST,
) -> None:
    """Compare with the other ranks. `values` has the variables' samples, then any rates."""
    weights = {}
    for key, size, epsilon in layout:
        length = len(range(size)[drift.sample_positions(size, number)])
        weights[key], values = drift.fingerprint(values[:length], epsilon), values[length:]
    drift.compare(weights, drift.name_rates(values.tolist()), ranks, name, advice)


def _values(
    variables: Mapping[str, Any], number: Any, sparse: set[int], rates: Sequence[Any]
) -> tf.Tensor:
    samples = [_sample(one, number, id(one) in sparse) for one in variables.values()]
    of_rates = [tf.reshape(tf.reduce_mean(tf.cast(rate, tf.float64)), [1]) for rate in rates]
    return tf.concat([*samples, *of_rates], 0)


def compare_now(
    variables: Sequence[Any],
    rates: Sequence[Any],
    ranks: ProcessSet,
    name: str,
    evaluate: Callable[[Any], Any],
    advice: str,
) -> None:
    """Raise MismatchError on all of `ranks` if they differ. `evaluate` gives a tensor's value."""
    if named := _comparable(variables):
        values = np.asarray(evaluate(_values(named, 0, set(), rates)))
        _compare(_layout_of(named), 0, values, ranks, name, advice)


class DriftCheck:
    """The comparisons of one optimizer, which has a `rate`, or of all the tapes with one name."""

    def __init__(
        self, ranks: ProcessSet, name: str | None, rate: Callable[[], Any] | None = None
    ) -> None:
        self._ranks, self._name, self._rate = ranks, name, rate
        self._owner = name if rate is None else next(job.component(StepCounts).optimizer_ids)

    def count_step(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Compare if that is due. In a v1 graph, return the ops that the update must wait for."""
        if graphs.trains_alone(self._ranks):
            return []
        sparse = _with_sparse_gradients(gradients, variables)
        # A script may list all of a model's variables, though moving statistics differ by rank.
        variables = [
            variable
            for gradient, variable in zip(gradients, variables, strict=True)
            if gradient is not None or getattr(variable, "trainable", True)
        ]
        notes = [one for one in map(notes_of, variables) if not one.is_local]
        counter = hash((self._owner, repr(self._ranks), frozenset(one.serial for one in notes)))
        for one in notes:
            one.last_check = counter, self._ranks
        if not tf.executing_eagerly():
            named = _comparable(variables)
            return self._add_to_graph(counter, gradients, sparse, named) if named else []
        number = job.component(StepCounts).count(counter)
        if number != NOT_DUE and (named := _comparable(variables)):
            values = _values(named, number, sparse, self._rates())
            _compare(_layout_of(named), number, values.numpy(), self._ranks, self._name_for(named))
        return []

    def _rates(self) -> list[Any]:
        return [] if self._rate is None else [self._rate()]

    def _name_for(self, variables: Mapping[str, Any]) -> str:
        return f"{self._name or 'Gradient'}: the comparison of {min(variables)} and the rest"

    def _add_to_graph(
        self,
        counter: int,
        gradients: Sequence[Any],
        sparse: set[int],
        compared: Mapping[str, Any],
    ) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        graphs.check_can_exchange(graph)
        name = graphs.name_in_graph(self._name_for(compared))
        if _internals.is_in_xla_function():
            self._add_to_xla(counter, name, compared)
            return []
        ranks = kernels.encode_ranks(self._ranks)
        description = np.frombuffer(json.dumps([name, ranks, _layout_of(compared)]).encode(), "u1")
        # The count waits for a gradient. Otherwise a run that finds the end of its data might
        # count on some ranks and not on others.
        first = [getattr(one, "values", one) for one in gradients if tf.is_tensor(one)][:1]
        with tf.control_dependencies(first):
            (number,) = graphs.add_op(_COUNT, [tf.constant(counter, tf.int64)]).outputs
        number.set_shape([])

        def compare() -> tf.Tensor:
            values = _values(compared, number, sparse, self._rates())
            op = graphs.add_op(_COMPARE, [description, number, values])
            ordering.note(op, [name])
            with tf.control_dependencies([op]):
                return tf.constant(True)

        done = tf.cond(number > NOT_DUE, compare, lambda: tf.constant(False))
        return [] if _internals.keeps_program_order(graph) else [done]

    def _add_to_xla(self, counter: int, name: str, compared: Mapping[str, Any]) -> None:
        """The host takes the samples, since XLA cannot compile slices whose lengths vary."""
        ranks, names = self._ranks, list(compared)

        def on_host(inputs: list[NDArray[Any]], _: Any) -> None:
            number, *values = inputs
            weights = drift.fingerprints_of(dict(zip(names, values, strict=False)), int(number))
            rates = drift.name_rates([float(rate.mean()) for rate in values[len(names) :]])
            drift.compare(weights, rates, ranks, name, _HOW_TO_BROADCAST)

        def compare() -> None:
            inputs = [number, *map(tf_variable, compared.values()), *self._rates()]
            xla.call_on_host(on_host, inputs, names=[name])

        number = graphs.number_from_python(lambda: job.component(StepCounts).count(counter))
        tf.cond(number > NOT_DUE, compare, lambda: None)


def _with_sparse_gradients(gradients: Sequence[Any], variables: Sequence[Any]) -> set[int]:
    """The ids of the variables whose gradients are rows."""
    pairs = zip(gradients, variables, strict=True)
    return {id(variable) for one, variable in pairs if isinstance(one, tf.IndexedSlices)}


def _run_count(run: KernelRun) -> None:
    run.write(0, job.component(StepCounts).count(int(run.read(0))))
    run.end()


def _run_compare(run: KernelRun) -> None:
    name, ranks, layout = json.loads(run.read(0).tobytes())
    number, values = int(run.read(1)), run.read(2)
    process_set = kernels.decode_ranks(ranks)

    def compare() -> None:
        _compare([_Weight(*one) for one in layout], number, values, process_set, name)

    # The comparison waits for the other ranks. From 2.22 on, this frees TensorFlow's thread.
    threading.Thread(target=run.end, args=[compare], name="bps-compare", daemon=True).start()


c_api.register(_COUNT, ["counter: T"], ["number: T"], _run_count)
c_api.register(_COMPARE, ["description: uint8", "number: T", "values: float64"], [], _run_compare)
