"""Makes a Keras optimizer step on the gradients of all ranks' batches.

The object gets methods of its own and keeps its class, so Keras saves it as the plain optimizer.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from .._errors import UsageError
from .._job.process_sets import ProcessSet
from . import _internals
from ._internals import Method
from .library import load_keras
from .local_variables import LocalVariables
from .variables import innermost

_STEP, _OPTIONS = "_byteps_like_step", "_byteps_like_options"

Decorator = Callable[[Method], Method]


class Step(Protocol):
    """What a back end does in a wrapped optimizer's step.

    Attributes:
        is_used: Whether gradients have come. Until then, any trace of the step is the plain one.
    """

    is_used: bool

    @property
    def ranks(self) -> ProcessSet:
        """The ranks that train together."""

    @property
    def local(self) -> LocalVariables:
        """The variables whose gradients are not sent."""

    @property
    def compares_ranks(self) -> bool:
        """Whether it checks that the ranks train one model."""

    def add_gradients(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        """Return whether an update is due, which may be a tensor, and the gradients for it."""

    def update(
        self,
        is_due: Any,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        plain_update: Callable[[], Any],
    ) -> Any:
        """Call `plain_update` if it is due. `gradients` are this rank's own."""


class _CallsInProgress(threading.local):
    """This thread's calls of the optimizers' methods, which call each other.

    Attributes:
        averaging: The outermost optimizer, while its gradients are being averaged.
        updating: The steps whose gradients are averaged already, so that inner calls pass them on.
    """

    def __init__(self) -> None:
        self.averaging: Any = None
        self.updating: set[Step] = set()


_calls = _CallsInProgress()


def distributed_step_of(optimizer: Any) -> Step | None:
    """Return what `distribute` has given the optimizer, or None for a plain optimizer."""
    step: Step | None = vars(innermost(optimizer)).get(_STEP)
    return step


def is_wrapped_with(optimizer: Any, options: dict[str, Any]) -> bool:
    """Whether the optimizer is wrapped already. Raises UsageError if its options were others."""
    former = vars(innermost(optimizer)).get(_OPTIONS)
    if former is not None and former != options:
        differing = " and ".join(name for name in options if options[name] != former[name])
        raise UsageError(
            f"This optimizer is a DistributedOptimizer already, with another {differing}. "
            "Wrap it only once."
        )
    return former is not None


def mark_as_wrapped(optimizer: Any, options: dict[str, Any], register_local: Method) -> None:
    """Note the options for `is_wrapped_with`, and add the method `register_local_var`."""
    vars(innermost(optimizer)).update({_OPTIONS: options, "register_local_var": register_local})


def is_linear(optimizer: Any) -> bool:
    """Whether merging the rows of an IndexedSlices leaves the optimizer's update as it is.

    Most of Keras's optimizers square or clip each row as it comes, even if several have one id.
    """
    inner = innermost(optimizer)
    clips = any(getattr(inner, name, 0) for name in ("clipnorm", "clipvalue", "global_clipnorm"))
    return type(inner) is load_keras().optimizers.SGD and not clips


def loss_scale() -> Any:
    """The loss scale of the gradients that this thread is averaging, or 0 if they have none."""
    scale = getattr(_calls.averaging, "scale_loss", None)
    return scale(1.0) if scale else 0.0


def checks_for_overflow() -> bool:
    """Whether the gradients that this thread is averaging go to a LossScaleOptimizer."""
    return hasattr(_calls.averaging, "inner_optimizer")


def _step_to_take(
    optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]
) -> Step | None:
    """None if the gradients go to the plain optimizer as they are. That refuses wrong lengths."""
    step = distributed_step_of(optimizer)
    return None if step in _calls.updating or len(gradients) != len(variables) else step


def _average(
    step: Step, optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]
) -> tuple[Any, list[Any]]:
    _calls.averaging = optimizer
    try:
        return step.add_gradients(gradients, variables)
    finally:
        _calls.averaging = None


@contextmanager
def _updating(step: Step) -> Iterator[None]:
    _calls.updating.add(step)
    try:
        yield
    finally:
        _calls.updating.remove(step)


def _step(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], plain: Method) -> Any:
    if (step := _step_to_take(optimizer, gradients, variables)) is None:
        return plain(gradients)
    is_due, averages = _average(step, optimizer, gradients, variables)
    with _updating(step):
        outcome = step.update(is_due, gradients, variables, lambda: plain(averages))
    return outcome if is_due is True else optimizer.iterations


def _apply(
    optimizer: Any, plain: Method, grads: Iterable[Any], trainable_variables: Any = None
) -> None:
    given = None if trainable_variables is None else list(trainable_variables)
    variables = _internals.variables_built_for(optimizer) if given is None else given
    _step(optimizer, list(grads), variables, lambda whole: plain(optimizer, whole, given))


def _apply_gradients(
    optimizer: Any, plain: Method, grads_and_vars: Any, *more: Any, **options: Any
) -> Any:
    pairs = list(grads_and_vars)
    variables = [variable for _, variable in pairs]

    def step(whole: Sequence[Any]) -> Any:
        return plain(optimizer, list(zip(whole, variables, strict=True)), *more, **options)

    return _step(optimizer, [gradient for gradient, _ in pairs], variables, step)


def _stateless_apply(
    optimizer: Any, plain: Method, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> Any:
    """Despite their names, which are Keras's, the arguments hold values and not variables."""
    keras, variables = load_keras(), _internals.variables_built_for(optimizer)
    if (step := _step_to_take(optimizer, grads, variables)) is None:
        return plain(optimizer, optimizer_variables, grads, trainable_variables)
    values = [
        *zip(optimizer.variables, optimizer_variables, strict=True),
        *zip(variables, trainable_variables, strict=True),
    ]
    with keras.StatelessScope(values):
        is_due, averages = _average(step, optimizer, list(grads), variables)

    def update() -> Any:
        return plain(optimizer, optimizer_variables, averages, trainable_variables)

    def keep() -> Any:
        return list(trainable_variables), list(optimizer_variables)

    with _updating(step):
        return update() if is_due is True else keras.ops.cond(is_due, update, keep)


def _methods() -> dict[str, Method]:
    methods: dict[str, Method] = {"apply": _apply, "apply_gradients": _apply_gradients}
    if load_keras().backend.backend() != "tensorflow":
        methods["stateless_apply"] = _stateless_apply
    return methods


def _averaging(method: Method, hide_from_compiler: Decorator, plain: Method) -> Method:
    @functools.wraps(plain)
    def replacement(optimizer: Any, *arguments: Any, **options: Any) -> Any:
        return method(optimizer, plain, *arguments, **options)

    return hide_from_compiler(replacement)


def _register_local_var(optimizer: Any, variable: Any) -> None:
    """For the LossScaleOptimizer that compile() puts around a wrapped optimizer."""
    innermost(optimizer).register_local_var(variable)


@functools.cache
def _average_before_the_overflow_check(kind: type, hide_from_compiler: Decorator) -> None:
    """Patch a class of LossScaleOptimizer, once. Around a plain optimizer it behaves as before.

    On an overflow it does not call its inner optimizer. All ranks must skip that step together, so
    the gradients must be averaged before they are checked.
    """
    wrappers = {
        name: functools.partial(_averaging, method, hide_from_compiler)
        for name, method in _methods().items()
    }
    additions = {"register_local_var": hide_from_compiler(_register_local_var)}
    _internals.patch_loss_scale_class(kind, wrappers, additions)


def distribute(optimizer: Any, step: Step, hide_from_compiler: Decorator) -> None:
    """Route the methods with which the optimizer applies gradients through `step`.

    `hide_from_compiler` keeps AutoGraph or torch.compile from rewriting a function of ours.
    """
    for kind in _internals.loss_scale_classes():
        _average_before_the_overflow_check(kind, hide_from_compiler)
    inner = innermost(optimizer)
    vars(inner)[_STEP] = step
    for one in (inner, optimizer):
        for name, method in _methods().items():
            if hasattr(one, name):
                vars(one)[name] = functools.partial(
                    hide_from_compiler(method), one, getattr(type(one), name)
                )
