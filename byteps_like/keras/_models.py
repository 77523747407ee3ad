"""Finds a model's optimizers and variables, also those that Keras does not list."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ..tensorflow._internals import is_tracking_attribute
from ..tensorflow._keras_internals import all_layers, tf_variable
from ..tensorflow._keras_optimizer import distributed_step_of
from ..tensorflow._local_variables import without_local
from ..tensorflow._step import DistributedStep
from ..tensorflow._variables import is_variable, state_of


def _leaves(value: Any, seen: set[int]) -> Iterator[Any]:
    if not isinstance(value, Mapping | list | tuple):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item, seen)


def _attributes(model: Any) -> Iterator[Any]:
    """What the model's layers hold, alone or in lists and dicts, in one order on all ranks."""
    seen: set[int] = set()
    for layer in all_layers(model):
        for name, value in sorted(vars(layer).items()):
            # An inner model may have been loaded with its optimizer on one rank, and never use it.
            is_left_over = name == "optimizer" and layer is not model and not _is_wrapped(value)
            if not is_left_over and not is_tracking_attribute(name):
                yield from _leaves(value, seen)


def _is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "apply_gradients") and hasattr(type(value), "variables")


def _is_wrapped(value: Any) -> bool:
    return _is_optimizer(value) and distributed_step_of(value) is not None


def optimizers_of(model: Any) -> list[Any]:
    return list({id(one): one for one in _attributes(model) if _is_optimizer(one)}.values())


def wrapped_optimizers_of(model: Any) -> list[tuple[Any, DistributedStep]]:
    return [(one, step) for one in optimizers_of(model) if (step := distributed_step_of(one))]


def weights_of(model: Any) -> list[Any]:
    """The model's weights, without its metrics and without dropout's seeds, which must differ."""
    weights = list(filter(is_variable, model.weights))  # Keras 2 lists vocabularies there too.
    if hasattr(tf.keras, "ops"):  # Keras 3 leaves out TensorFlow's own variables.
        for value in _attributes(model):
            if isinstance(value, tf.Variable):
                weights.append(value)
            elif isinstance(value, tf.Module):
                weights += value.variables
    of_metrics = {id(tf_variable(one)) for metric in model.metrics for one in metric.variables}
    return [one for one in _distinct(weights) if id(tf_variable(one)) not in of_metrics]


def shared_state_of(model: Any) -> list[Any]:
    """The model's weights and its optimizers' state, without what is local to this rank."""
    for _, step in wrapped_optimizers_of(model):
        step.averager.local.mark()
    optimizers = optimizers_of(model)
    state = weights_of(model) + [one for optimizer in optimizers for one in state_of(optimizer)]
    return without_local(_distinct(state), optimizers)


def _distinct(variables: list[Any]) -> list[Any]:
    return list({id(tf_variable(one)): one for one in variables}.values())


def can_trace(model: Any) -> bool:
    """Whether the step can be traced: not in a v1 graph, nor if the script has its own loop."""
    is_eager = bool(tf.compat.v1.executing_eagerly_outside_functions())
    return is_eager and model.train_function is not None


def trace_again(model: Any) -> None:
    """Replace the graph of the training step, which would miss a change. fit() may be running."""
    if can_trace(model):
        model.train_function = None
        model.train_function = model.make_train_function() or model.train_function
