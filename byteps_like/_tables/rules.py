"""The update rules. `ps_core/tables/rules.h` has their formulas."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._errors import UsageError
from .._native import core
from .._text import listed
from .options import Options, is_number


class RuleKind(enum.IntEnum):
    """Which state a row has. The numbers are those of the core."""

    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ROWWISE_ADAGRAD = 3
    ADAM = 4
    FTRL = 5

    def state_width(self, width: int) -> int:
        """The number of floats in the state of a row that has `width` values."""
        return (0, width, width, 1, 2 * width, 2 * width)[self]

    def state_bytes(self, width: int) -> int:
        """The size of that state."""
        return 4 * self.state_width(width)

    def bytes_for_a_row(self, options: Options) -> int:
        """The most memory that one copy of a row takes, with its state and its place in the map."""
        return int(options.row_bytes + self.state_bytes(options.width) + core.ROW_OVERHEAD)


class Rule(NamedTuple):
    """The numbers of one step, in the order of the core's fields."""

    kind: RuleKind
    lr: float
    weight_decay: float = 0.0
    shrink: float = 1.0
    momentum: float = 0.0
    gain: float = 1.0
    nesterov: bool = False
    offset: float = 0.0
    eps: float = 0.0
    rate1: float = 0.0
    rate2: float = 0.0
    l1: float = 0.0
    l2: float = 0.0
    l2_shrinkage: float = 0.0


class Update(NamedTuple):
    """What a step is to do to one table.

    Attributes:
        kind: The kind of its rule.
        rule_at: Returns the rule, given the step's number. That counts from 1 for each kind.
        averages: Whether the sum of the ranks' gradients is divided by the number of ranks.
    """

    kind: RuleKind
    rule_at: Callable[[int], Rule]
    averages: bool = True


def constant(rule: Rule) -> Update:
    """The update of a rule that does not count steps."""
    return Update(rule.kind, lambda _: rule)


def adagrad(rule: Rule, lr_decay: float) -> Update:
    """The update of Adagrad, whose rate falls as it does in PyTorch."""
    return Update(rule.kind, lambda step: rule._replace(lr=rule.lr / (1 + (step - 1) * lr_decay)))


def adam(rule: Rule, beta1: float, beta2: float, corrects_eps: bool = False) -> Update:
    """The update of Adam, with the bias corrections in its rate.

    PyTorch's `Adam` adds `eps` after the correction, and so needs `corrects_eps`. `SparseAdam` and
    Keras add it before.
    """

    def rule_at(step: int) -> Rule:
        correction = math.sqrt(1 - beta2**step)
        return rule._replace(
            lr=rule.lr * correction / (1 - beta1**step),
            eps=rule.eps * (correction if corrects_eps else 1),
            rate1=1 - beta1,
            rate2=1 - beta2,
        )

    return Update(rule.kind, rule_at)


def ftrl(rule: Rule, l1: float, l2: float, l2_shrinkage: float, beta: float) -> Update:
    """The update of FTRL, as Keras has it. Raises UsageError unless the rate is above 0."""
    if not rule.lr > 0:
        raise UsageError("FTRL divides by the learning rate, so a table needs one above 0.")
    l2 += beta / (2 * rule.lr)
    return constant(rule._replace(kind=RuleKind.FTRL, l1=l1, l2=l2, l2_shrinkage=l2_shrinkage))


_ADAGRAD = {"lr": 0.01, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sum": {},
    "sgd": {"lr": 0.001},
    "adagrad": _ADAGRAD,
    "rowwise_adagrad": _ADAGRAD,
    "adam": {"lr": 0.001, "betas": (0.9, 0.999), "eps": 1e-8},
    "ftrl": {"lr": 0.001, "initial_accumulator_value": 0.1}
    | dict.fromkeys(("l1", "l2", "l2_shrinkage", "beta"), 0.0),
}


def _is_valid(option: str, value: Any) -> bool:
    if option == "betas":
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        return is_pair and all(is_number(beta) and 0 <= beta < 1 for beta in value)
    return is_number(value) and value >= 0


def named(table: str, optimizer: str, given: Mapping[str, Any]) -> Update:
    """The update of one of `Table`'s optimizers. Raises UsageError for an invalid option."""
    if not isinstance(optimizer, str) or optimizer not in _DEFAULTS:
        raise UsageError(
            f'Table "{table}" has no optimizer {optimizer!r}. It has {listed(_DEFAULTS)}.'
        )
    for option, value in given.items():
        if option not in _DEFAULTS[optimizer]:
            raise UsageError(
                f'Table "{table}" has no option {option}. '
                f"Its optimizer, {optimizer}, takes {listed(_DEFAULTS[optimizer]) or 'none'}."
            )
        if not _is_valid(option, value):
            raise UsageError(f'Table "{table}" cannot have {option}={value!r}.')
    options = _DEFAULTS[optimizer] | dict(given)
    if optimizer == "sum":
        return constant(Rule(RuleKind.SGD, lr=-1.0))._replace(averages=False)
    if optimizer == "ftrl":
        lr, offset = options.pop("lr"), options.pop("initial_accumulator_value")
        return ftrl(Rule(RuleKind.FTRL, lr, offset=offset), **options)
    rule = Rule(RuleKind[optimizer.upper()], options["lr"], eps=options.get("eps", 0.0))
    if optimizer == "sgd":
        return constant(rule)
    if optimizer == "adam":
        return adam(rule, *options["betas"])
    return adagrad(rule._replace(offset=options["initial_accumulator_value"]), options["lr_decay"])
