"""Makes a Keras optimizer step on the gradients of all ranks' batches.

The object gets methods of its own and keeps its class, so Keras saves it as the plain optimizer.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from . import _keras_internals
from ._exchange import unconverted
from ._step import DistributedStep
from ._variables import innermost

_STEP = "_byteps_like_step"


class _CallsInProgress(threading.local):
    """This thread's calls of `apply` and `apply_gradients`, which call each other.

    Attributes:
        averaging: The outermost optimizer, while its gradients are being averaged.
        updating: The steps whose gradients are averaged already, so that inner calls pass them on.
    """

    def __init__(self) -> None:
        self.averaging: Any = None
        self.updating: set[DistributedStep] = set()


_calls = _CallsInProgress()


def distributed_step_of(optimizer: Any) -> DistributedStep | None:
    """Return what `distribute` has given the optimizer, or None for a plain optimizer."""
    step: DistributedStep | None = vars(innermost(optimizer)).get(_STEP)
    return step


def is_linear(optimizer: Any) -> bool:
    """Whether merging the rows of an IndexedSlices leaves the optimizer's update as it is.

    Most of Keras's optimizers square or clip each row as it comes, even if several have one id.
    """
    inner = innermost(optimizer)
    clips = any(getattr(inner, name, 0) for name in ("clipnorm", "clipvalue", "global_clipnorm"))
    return type(inner) is tf.keras.optimizers.SGD and not clips


def loss_scale() -> Any:
    """The loss scale of the gradients that this thread is averaging, or 0 if they have none."""
    scale = getattr(_calls.averaging, "scale_loss", None)
    return scale(1.0) if scale else 0.0


def _step(
    optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], plain: Callable[..., Any]
) -> Any:
    step = distributed_step_of(optimizer)
    if step is None or step in _calls.updating or len(gradients) != len(variables):
        return plain(gradients)
    _calls.averaging = optimizer
    try:
        is_due, averages = step.add_gradients(gradients, variables)
    finally:
        _calls.averaging = None
    _calls.updating.add(step)
    try:
        outcome = step.update(is_due, gradients, variables, lambda: plain(averages))
    finally:
        _calls.updating.remove(step)
    return outcome if is_due is True else optimizer.iterations


@unconverted
def _apply(
    optimizer: Any, plain: Callable[..., Any], grads: Iterable[Any], trainable_variables: Any = None
) -> None:
    given = None if trainable_variables is None else list(trainable_variables)
    variables = _keras_internals.variables_built_for(optimizer) if given is None else given
    _step(optimizer, list(grads), variables, lambda whole: plain(optimizer, whole, given))


@unconverted
def _apply_gradients(
    optimizer: Any, plain: Callable[..., Any], grads_and_vars: Any, *more: Any, **options: Any
) -> Any:
    pairs = list(grads_and_vars)
    variables = [variable for _, variable in pairs]

    def step(whole: Sequence[Any]) -> Any:
        return plain(optimizer, list(zip(whole, variables, strict=True)), *more, **options)

    return _step(optimizer, [gradient for gradient, _ in pairs], variables, step)


_METHODS: dict[str, Callable[..., Any]] = {"apply": _apply, "apply_gradients": _apply_gradients}


def _averaging(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        return _METHODS[name](optimizer, plain, *arguments, **options)

    return unconverted(method)


@unconverted
def _register_local_var(optimizer: Any, variable: Any) -> None:
    """For the LossScaleOptimizer that compile() puts around a wrapped optimizer."""
    innermost(optimizer).register_local_var(variable)


@functools.cache
def _average_before_the_overflow_check(kind: type) -> None:
    """Patch a class of LossScaleOptimizer, once. Around a plain optimizer it behaves as before.

    On an overflow it does not call its inner optimizer. All ranks must skip that step together, so
    the gradients must be averaged before they are checked.
    """
    wrappers = {name: functools.partial(_averaging, name) for name in _METHODS}
    additions = {"register_local_var": _register_local_var}
    _keras_internals.patch_loss_scale_class(kind, wrappers, additions)


def distribute(optimizer: Any, step: DistributedStep) -> None:
    """Route the optimizer's `apply` and `apply_gradients` through `step`."""
    for kind in _keras_internals.loss_scale_classes():
        _average_before_the_overflow_check(kind)
    inner = innermost(optimizer)
    vars(inner)[_STEP] = step
    for one in (inner, optimizer):
        for name, method in _METHODS.items():
            if hasattr(one, name):
                vars(one)[name] = functools.partial(method, one, getattr(type(one), name))
