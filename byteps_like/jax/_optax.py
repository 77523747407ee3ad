"""DistributedOptimizer, for optax."""

from __future__ import annotations

from typing import Any

from .. import _frameworks
from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set
from .._ops.calls import UNCHANGED, AnyCompressor, Average, gradient_call
from .._training import asynchronous
from .._training.blocking_step import BlockingStep, Exceptions
from . import _host, _step

_HOW_TO_BROADCAST = (
    "Before the first step and after a restore, broadcast() the parameters and the state. "
    "Give every rank the same learning rate."
)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    compression: AnyCompressor = UNCHANGED,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    ranks_may_differ: bool = False,
) -> Any:
    """Return an optax transformation that averages the gradients over the ranks, and then updates.

    Its state is that of `optimizer`, so checkpoints are the same with and without it. Its `update`
    needs the parameters, since it compares those of the ranks from time to time.

    Example:
        ```python
        optimizer = bps.DistributedOptimizer(optax.adam(1e-3))
        updates, state = optimizer.update(gradients, state, params)
        ```

    Args:
        optimizer: The whole transformation, with any clipping or check for overflows inside it.
        name: A prefix for the gradients' names. Optimizers that step in different threads need
            different names.
        compression: How gradients are encoded for sending, such as `Compression.fp16`.
        op: `Average`, or `Sum` for the gradient of the sum of the ranks' losses.
        gradient_predivide_factor: Gradients are divided by it before the sum, and multiplied after.
        process_set: The ranks that train together. Any other rank trains alone.
        ranks_may_differ: Turns the comparison of the ranks off.

    Raises:
        UsageError: An argument is invalid, or `BYTEPS_ENABLE_ASYNC` is set.
    """
    _frameworks.require("optax", extra="jax")
    import optax

    asynchronous.refuse("JAX")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise UsageError(f"optimizer must be a transformation of optax, not {optimizer!r}.")
    call = gradient_call(op, gradient_predivide_factor, process_set)
    step = BlockingStep(_host.arrays, call, compression, name, compares=not ranks_may_differ)
    plain = optax.with_extra_args_support(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if params is None and not ranks_may_differ:
            raise UsageError(
                "Call update(gradients, state, params). Without the parameters, nothing would "
                "notice ranks that train different models."
            )
        _step.compare_if_due(step, _host.named_leaves(params), [], _HOW_TO_BROADCAST)
        own = _host.named_leaves(updates)
        _, combined = _step.combine(step, own, Exceptions())
        return plain.update(_host.rebuilt(updates, own, combined), state, params, **extra)

    return optax.GradientTransformationExtraArgs(plain.init, update)
