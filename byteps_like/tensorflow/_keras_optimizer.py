"""Makes a Keras optimizer step on the whole batch's gradients.

The object gets methods of its own and keeps its class, so Keras saves it as the plain optimizer.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from ._exchange import unconverted
from ._passes import Passes

_PASSES = "_byteps_like_passes"
_stepping = threading.local()  # Inside the outermost of the methods, the gradients are averaged.


def innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    return optimizer


def is_linear(optimizer: Any) -> bool:
    """Whether merging the rows of an IndexedSlices leaves its step as it is.

    Most of Keras's optimizers square or clip each row as it comes, though several have one id.
    """
    inner = innermost(optimizer)
    clips = any(getattr(inner, name, 0) for name in ("clipnorm", "clipvalue", "global_clipnorm"))
    return type(inner) is tf.keras.optimizers.SGD and not clips


def loss_scale() -> Any:
    """Of the gradients that are being averaged, or 0. Only the outermost optimizer knows it."""
    scale = getattr(getattr(_stepping, "optimizer", None), "scale_loss", None)
    return scale(1.0) if scale else 0.0


def _step(
    optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], plain: Callable[..., Any]
) -> Any:
    passes: Passes | None = vars(innermost(optimizer)).get(_PASSES)
    active = vars(_stepping).setdefault("passes", set())
    if passes is None or passes in active or len(gradients) != len(variables):
        return plain(gradients)
    _stepping.optimizer = optimizer
    try:
        is_due, averages = passes.add(gradients, variables)
    finally:
        _stepping.optimizer = None
    active.add(passes)
    try:
        outcome = passes.step(is_due, variables, lambda: plain(averages))
    finally:
        active.remove(passes)
    return outcome if is_due is True else optimizer.iterations


@unconverted
def _apply(
    optimizer: Any, plain: Callable[..., Any], grads: Iterable[Any], trainable_variables: Any = None
) -> None:
    given = None if trainable_variables is None else list(trainable_variables)
    variables = optimizer._trainable_variables if given is None else given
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


@functools.cache
def _average_before_the_check(scaler: type) -> None:
    """A LossScaleOptimizer skips its inner optimizer on an overflow, so the average must come first
    for all ranks to skip together. compile() may make one later, out of our sight, so this changes
    the class. Around a plain optimizer it behaves as before."""
    for name in _METHODS.keys() & vars(scaler):
        setattr(scaler, name, _averaging(name, vars(scaler)[name]))


def distribute(optimizer: Any, passes: Passes) -> None:
    inner = innermost(optimizer)
    if _PASSES in vars(inner):
        raise UsageError("This optimizer is a DistributedOptimizer already.")
    for package in sys.modules.keys() & {"keras", "tf_keras"}:
        scaler = sys.modules[package].mixed_precision.LossScaleOptimizer
        for kind in (scaler, *scaler.__subclasses__()):
            _average_before_the_check(kind)
    vars(inner)[_PASSES] = passes
    for one in (inner, optimizer):
        for name, method in _METHODS.items():
            if hasattr(one, name):
                vars(one)[name] = functools.partial(method, one, getattr(type(one), name))
