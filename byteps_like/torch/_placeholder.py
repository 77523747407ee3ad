"""The parameter that stands for a table in a model, and the tensor that stands for its gradient.

PyTorch clears, unscales and clips gradients through each parameter's `grad`. A table's gradient is
not in any tensor, so the placeholder's `grad` turns those few operations into the table's. It
refuses all others, since they would leave the table out in silence.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import UsageError
from .._job import basics
from .._tables import stepping
from .._tables.layers import LayerTable
from ._internals import (
    FOREACH_OPERATIONS,
    SHALLOW_COPY_TEST,
    tree_leaves,
    without_subclass_dispatch,
)

# The placeholder's one number. No initialiser leaves this, so a script that tries one is noticed.
VALUE = 0.5

# A table's gradient answers these as the tensor of one number that it is.
_DESCRIPTIONS = {"__get__", "dim", "element_size", "is_complex", "is_floating_point", "numel"}
_DESCRIPTIONS |= {"size", SHALLOW_COPY_TEST}
# These return it unchanged, so that `Module.to()` and its like work.
_CONVERSIONS = {"bfloat16", "cpu", "cuda", "detach", "detach_", "double", "float", "half", "to"}
_CONVERSIONS |= {"requires_grad_", "share_memory_", "type"}


class Placeholder(torch.nn.Parameter):
    """One number, by which optimizers, `requires_grad` and `to()` reach a table.

    Attributes:
        table: The table.
        is_in_step: While this is set, `grad` is None, so that the optimizer itself does nothing.
    """

    table: LayerTable
    is_in_step = False

    @property
    def grad(self) -> torch.Tensor | None:
        # It exists on a rank without ids too, because all ranks must take part in a norm.
        if self.is_in_step or not self.requires_grad:
            return None
        gradient = torch.zeros_like(self).as_subclass(_Gradient)
        gradient.table = self.table
        return gradient

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.table._stored.gradient.clear()
        elif not isinstance(value, _Gradient) or value.table is not self.table:
            raise refusal(self.table, "be assigned")

    def refuse_own_gradient(self, gradient: torch.Tensor) -> None:
        """Lookups give the placeholder itself a gradient of zero, so any other is a mistake."""
        if gradient.any():
            raise UsageError(
                f'The loss uses the weight of table "{self.table.name}", which only stands for its '
                "rows. Regularise the rows that the layer returns, or use weight_decay."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.table.__reduce__()  # It raises, and says that a table cannot be copied.


def refusal(table: LayerTable, action: str) -> UsageError:
    return UsageError(
        f'The gradient of table "{table.name}" cannot {action}, since it is not in a tensor. It '
        "can be cleared and multiplied by a number, and every rank together can take its norm."
    )


class _Gradient(torch.Tensor):
    """What a placeholder's `grad` returns. Its own value means nothing."""

    table: LayerTable

    def __repr__(self) -> str:  # type: ignore[override]
        return f'<the gradient of table "{self.table.name}">'

    def scale_by(self, factor: Any) -> None:
        self.table._stored.gradient.scale *= float(factor)

    def measured(self, order: Any = 2) -> torch.Tensor:
        order = 2.0 if order in (None, "fro") else float(order)
        if not order > 0:
            raise refusal(self.table, f"have a norm of order {order}")
        norm = stepping.gradient_norm(self.table._stored, order)
        norm *= basics.size() if self.table.is_summed else 1
        return torch.tensor(norm, dtype=self.dtype, device=self.device)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, options, first = func.__name__, kwargs or {}, args[0]
        if name in FOREACH_OPERATIONS:
            return _for_each(func, FOREACH_OPERATIONS[name], *args, **options)
        is_data = getattr(func, "__self__", None) is torch.Tensor.data
        if name in _CONVERSIONS or (is_data and name == "__get__"):
            return first
        if is_data and isinstance(args[1], cls):  # Module.to() assigns what it has converted.
            return None
        if name in _DESCRIPTIONS:
            with without_subclass_dispatch():
                return func(*args, **options)
        if not isinstance(first, cls):
            first = next(one for one in tree_leaves((args, options)) if isinstance(one, cls))
        elif name in ("norm", "linalg_norm", "linalg_vector_norm"):
            return first.measured(
                args[1] if len(args) > 1 else options.get("p", options.get("ord"))
            )
        elif name in ("isfinite", "isinf", "isnan"):
            return func(first.measured(math.inf))
        elif name in ("mul_", "__imul__", "div_", "__itruediv__"):
            first.scale_by(args[1] if "mul" in name else 1 / args[1])
            return first
        elif name == "zero_":
            first.table._stored.gradient.clear()
            return first
        raise refusal(first.table, f"take part in {name}()")


def _for_each(func: Callable[..., Any], what: str, tensors: Sequence[Any], *more: Any) -> Any:
    """Carry out one of PyTorch's operations on a list of gradients."""
    if what == "norm":
        return [torch.linalg.vector_norm(tensor, *more) for tensor in tensors]
    for gradient in (tensor for tensor in tensors if isinstance(tensor, _Gradient)):
        if what == "unscale":
            found_inf, factor = more
            if not gradient.measured(math.inf).isfinite():
                found_inf.fill_(1)
            gradient.scale_by(factor)
        elif what == "zero":
            gradient.zero_()
        else:
            gradient.scale_by(*more)
    if others := [tensor for tensor in tensors if not isinstance(tensor, _Gradient)]:
        func(others, *more)
    return None
