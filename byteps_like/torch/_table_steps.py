"""Makes any optimizer's step also step the tables whose placeholders it has.

The optimizer's class and the options of the placeholder's group state the rule. A pair of
PyTorch's global hooks does this, so it works alike for a wrapped optimizer and under stock DDP.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._errors import UsageError
from .._tables import rules, stepping
from .._tables.rules import Rule, RuleKind, Update
from ._optimizer import Distributed
from ._placeholder import Placeholder

Group = Mapping[str, Any]


def _placeholders(optimizer: torch.optim.Optimizer) -> dict[Placeholder, Group]:
    return {
        parameter: group
        for group in optimizer.param_groups
        for parameter in group["params"]
        if type(parameter) is Placeholder and parameter.requires_grad
    }


def _update(plain: type, group: Group, placeholder: Placeholder) -> Update:
    """The optimizer's rule for a table. Raises UsageError if the servers have none like it."""
    optim, table = torch.optim, f'Table "{placeholder.table.name}"'
    lr, decay = float(group.get("lr", 0)), float(group.get("weight_decay", 0))
    if plain not in (optim.SGD, optim.Adagrad, optim.SparseAdam, optim.Adam, optim.AdamW):
        raise UsageError(
            f"{table} cannot be trained by {plain.__name__}. Give its weight to an optimizer of "
            "its own: SGD, Adagrad or SparseAdam, or with lazy=True also Adam or AdamW."
        )
    for option in ("amsgrad", "dampening", "differentiable", "maximize"):
        if group.get(option):
            raise UsageError(f"{table} cannot be trained with {option}={group[option]}.")
    moving = [option for option in ("momentum", "weight_decay") if group.get(option)]
    if not placeholder.table.is_lazy and (moving or plain in (optim.Adam, optim.AdamW)):
        is_adam = plain in (optim.Adam, optim.AdamW)
        how = f"by {plain.__name__}" if is_adam else f"with {moving[0]}"
        raise UsageError(
            f"{table} cannot be trained {how}, which would move every row in every step. "
            + ("Use SparseAdam for it" if is_adam else f"Set {moving[0]}=0 in its parameter group")
            + ", or give the layer lazy=True to move only the rows that have a gradient."
        )
    adagrad = placeholder.table.adagrad_kind(plain is optim.Adagrad, plain.__name__)

    if plain is optim.SGD:
        kind = RuleKind.MOMENTUM if group["momentum"] else RuleKind.SGD
        rule = Rule(kind, lr, decay, momentum=group["momentum"], nesterov=group["nesterov"])
        return rules.constant(rule)
    if plain is optim.Adagrad:
        rule = Rule(adagrad, lr, decay, offset=group["initial_accumulator_value"], eps=group["eps"])
        return rules.adagrad(rule, group["lr_decay"])
    rule = Rule(RuleKind.ADAM, lr, decay, eps=group["eps"])
    if plain is optim.AdamW or group.get("decoupled_weight_decay"):
        rule = rule._replace(weight_decay=0.0, shrink=1 - lr * decay)
    beta1, beta2 = map(float, group["betas"])
    return rules.adam(rule, beta1, beta2, corrects_eps=plain is not optim.SparseAdam)


def _step_tables(optimizer: torch.optim.Optimizer, groups: dict[Placeholder, Group]) -> None:
    plain = next(kind for kind in type(optimizer).__mro__ if not issubclass(kind, Distributed))
    updates = {one.table._stored: _update(plain, group, one) for one, group in groups.items()}
    if isinstance(optimizer, Distributed):
        policy = optimizer._averager.policy
        next(iter(groups)).table.check_all_train(policy.process_set)
        updates = {table: one._replace(averages=not policy.sums) for table, one in updates.items()}
    # GradScaler leaves it to a fused optimizer to unscale, and to skip the step.
    found_inf, loss_scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
    for table in updates:
        if found_inf:
            table.gradient.clear()
        elif loss_scale is not None:
            table.gradient.scale /= float(loss_scale)
    if not found_inf:
        stepping.step(updates)
    for placeholder in groups:
        placeholder.is_in_step = True


def _before_step(
    optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The tables go first, so that a step which they refuse changes no weight at all."""
    if not (groups := _placeholders(optimizer)):
        return None
    closure: Callable[[], Any] | None = arguments[1] if arguments[1:] else options.get("closure")
    if closure is None:
        _step_tables(optimizer, groups)
        return None

    def evaluate() -> Any:
        loss = closure()
        _step_tables(optimizer, groups)
        return loss

    return arguments[:1], options | {"closure": evaluate}


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for placeholder in _placeholders(optimizer):
        placeholder.is_in_step = False


@functools.cache
def install() -> None:
    """Called when the script makes its first layer with a table."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
