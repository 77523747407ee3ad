"""DistributedOptimizer: any optimizer, updating with gradients averaged over all ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import mxnet as mx

from .. import _async
from .._calls import UNCHANGED, Average, gradient_call, trains_alone
from .._errors import UsageError
from .._operations import Call
from .._process_sets import ProcessSet, global_process_set
from ._async import Sharing
from ._broadcast import names_by_index
from ._ndarrays import overwrite


class Distributed(mx.optimizer.Optimizer):
    """Goes before the user's optimizer class in the bases of a new class."""

    _call: Call
    _sharing: Sharing | None
    _names: dict[Any, str]
    _is_updating = False  # One of the two methods may call the other.

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._update_by(super().update, index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._update_by(super().update_multi_precision, index, weight, grad, state)

    def _update_by(
        self, plain: Callable[..., None], index: Any, weight: Any, grad: Any, state: Any
    ) -> None:
        if self._is_updating or trains_alone(self._call.process_set):
            return plain(index, weight, grad, state)
        lists = (one if isinstance(index, tuple | list) else [one] for one in (index, weight, grad))
        keys, weights, gradients = lists
        names = [self._name_of(key) for key in keys]
        with ExitStack() as stack:
            if self._sharing is not None:
                copies = {name: [one] for name, one in zip(names, weights, strict=True)}
                stack.enter_context(self._sharing.step(copies, are_all=False))
            else:
                for key, name, gradient in zip(keys, names, gradients, strict=True):
                    call = self._call._replace(priority=-key if isinstance(key, int) else 0)
                    overwrite(call, f"Gradient.{name}", gradient)
            self._is_updating = True
            stack.callback(setattr, self, "_is_updating", False)
            return plain(index, weight, grad, state)

    def _name_of(self, index: Any) -> str:
        if index not in self._names:
            self._names = {index: str(index)} | self._names | names_by_index(self)
        return self._names[index]

    def __reduce__(self) -> tuple[Any, ...]:
        """Gluon's load_states() goes on with the unpickled one, so that must still average."""
        call, twin = self._call, object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        ranks = () if call.process_set is global_process_set else (0, call.process_set)
        return DistributedOptimizer, (make_plain(twin), call.postscale, *ranks)


def make_plain(optimizer: Distributed) -> Any:
    optimizer.__class__ = type(optimizer).__bases__[1]
    for name in ("_call", "_sharing", "_names", "_is_updating"):
        optimizer.__dict__.pop(name, None)
    return optimizer


def DistributedOptimizer(
    optimizer: Any,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Make `optimizer` average each gradient over the ranks before it updates, and return it."""
    if not isinstance(optimizer, mx.optimizer.Optimizer):
        raise UsageError(f"optimizer must be an MXNet optimizer, not {optimizer!r}.")
    if isinstance(optimizer, Distributed):
        raise UsageError("This optimizer is a DistributedOptimizer already.")
    optimizer._call = gradient_call(Average, gradient_predivide_factor, process_set)
    optimizer._sharing = Sharing(process_set) if _async.applies(process_set, UNCHANGED) else None
    optimizer._names = {}
    optimizer.__class__ = type(type(optimizer).__name__, (Distributed, type(optimizer)), {})
    return optimizer


DistributedOptimizer.__module__ = "byteps_like.mxnet"  # Saved states name it.
