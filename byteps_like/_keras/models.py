"""Finds a model's optimizers and variables, also those that Keras does not list."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._internals import all_layers, is_tracking_attribute
from .library import load_keras
from .local_variables import without_local
from .optimizers import Step, distributed_step_of
from .variables import identity_of, is_variable, state_of

# Returns the variables in an attribute of a layer that Keras does not count among its weights.
Unlisted = Callable[[Any], list[Any]]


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


def has_stock_step(model: Any) -> bool:
    """Whether the model has Keras's own `train_step`, which uses `model.optimizer` alone."""
    return getattr(model.train_step, "__func__", None) is load_keras().Model.train_step


def wrapped_optimizers_of(model: Any) -> list[tuple[Any, Step]]:
    """Those that the model's step may use. An inner model may have one from its own training."""
    own = [model.optimizer] if _is_optimizer(getattr(model, "optimizer", None)) else []
    used = own if has_stock_step(model) else optimizers_of(model)
    return [(one, step) for one in used if (step := distributed_step_of(one))]


def weights_of(model: Any, unlisted: Unlisted) -> list[Any]:
    """The model's weights, without its metrics and without dropout's seeds, which must differ."""
    weights = list(filter(is_variable, model.weights))  # Keras 2 lists vocabularies there too.
    weights += [one for value in _attributes(model) for one in unlisted(value)]
    of_metrics = {identity_of(one) for metric in model.metrics for one in metric.variables}
    return [one for one in _distinct(weights) if identity_of(one) not in of_metrics]


def shared_state_of(model: Any, unlisted: Unlisted) -> list[Any]:
    """The model's weights and its optimizers' state, without what is local to this rank."""
    optimizers = optimizers_of(model)
    for step in filter(None, map(distributed_step_of, optimizers)):
        step.local.mark()
    state = weights_of(model, unlisted) + [
        one for optimizer in optimizers for one in state_of(optimizer)
    ]
    return without_local(_distinct(state), optimizers)


def _distinct(variables: list[Any]) -> list[Any]:
    return list({identity_of(one): one for one in variables}.values())
