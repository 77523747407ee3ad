"""Compares the ranks and combines their gradients, from inside a step that may be compiled."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._job.state import job
from .._training import drift
from .._training.blocking_step import BlockingStep, Exceptions
from .._training.step_counts import NOT_DUE
from . import _host


def _can_skip_exchanges(step: BlockingStep) -> bool:
    """Whether this rank is alone, and stays so. A traced step keeps the answer for good."""
    return step.is_alone and not job.may_change_size


def compare_if_due(
    step: BlockingStep, weights: dict[str, Any], rates: list[Any], how_to_broadcast: str
) -> None:
    """Count a step. Only if a comparison is due do the weights leave their device."""
    if not step.compares or _can_skip_exchanges(step):
        return

    def on_host(number: Any, weights: dict[str, Any], rates: list[Any]) -> None:
        step.compare(drift.fingerprints_of(weights, int(number)), rates, how_to_broadcast)

    def compare() -> None:
        _host.call(on_host, None, number, weights, rates)

    number = _host.call(lambda: np.int32(step.count()), np.int32(0))
    if isinstance(number, jax.core.Tracer):
        jax.lax.cond(number != NOT_DUE, compare, lambda: None)
    elif number != NOT_DUE:
        compare()


def combine(
    step: BlockingStep,
    gradients: dict[str, Any],
    exceptions: Exceptions,
    lr_and_loss_scale: tuple[Any, Any] = (0.0, 0.0),
) -> tuple[Any, dict[str, Any]]:
    """Return whether an update is due, which may be an array, and if so the combined gradients."""
    if step.passes == 1 and _can_skip_exchanges(step):
        return True, gradients

    def on_host(own: dict[str, Any], factors: Any) -> dict[str, Any] | None:
        return step.combine(own, exceptions, (float(factors[0]), float(factors[1])))

    factors = jnp.array(lr_and_loss_scale, jnp.float32)
    is_due, combined = _host.transform(on_host, gradients, factors)
    return step.passes == 1 or is_due, combined
