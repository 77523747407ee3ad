"""Treats Keras's variables, TensorFlow's variables and plain tensors alike."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .._job.process_sets import GroupState, ProcessSet
from .._ops.names import without_serials
from .._tables.layers import LayerTable
from ._internals import tf_variable
from .library import is_tf_variable

_SERIAL = re.compile(r"_(\d+)(?=/|$)")
_NOTES = "_byteps_like_notes"


@dataclass
class Notes:
    """What this package knows of a variable. The variable holds it, since a tape lasts one step."""

    # Unlike an id(), a serial is never reused for another variable.
    serial: int = field(default_factory=itertools.count().__next__)
    is_local: bool = False  # Each rank has its own values.
    may_differ: bool = False  # A tape with ranks_may_differ has had its gradient.
    # The ranks over which a tape has combined its gradient, until a wrapped optimizer steps.
    combined_by_tape: GroupState | None = None
    last_check: tuple[int, ProcessSet] | None = None  # The drift check's counter, and its ranks.
    table: LayerTable | None = None  # The table that it stands for.


def is_variable(value: Any) -> bool:
    return hasattr(value, "path") or is_tf_variable(value)


def _holder(value: Any) -> Any:
    """The object that holds the notes: the tf.Variable inside a Keras variable, if there is one."""
    inner = tf_variable(value)
    return inner if is_tf_variable(inner) else value


def identity_of(value: Any) -> int:
    """As `id`, but the same for a variable of Keras and the tf.Variable inside it."""
    return id(_holder(value))


def notes_of(variable: Any) -> Notes:
    """Return the variable's notes. A tape's source may be a tensor, which gets blank ones."""
    holder = _holder(variable)
    notes: Notes | None = getattr(holder, _NOTES, None)
    if notes is None and is_variable(variable):
        notes = vars(holder).setdefault(_NOTES, Notes())
    return notes or Notes(serial=-1)


def path_of(variable: Any) -> str:
    """The variable's name, for messages."""
    if hasattr(variable, "path"):
        return str(variable.path)
    return str(variable.name).removesuffix(":0") if is_tf_variable(variable) else "tensor"


def names_of(variables: Sequence[Any]) -> list[str]:
    """Names that all ranks agree on, even if one rank's `dense_3` is another's `dense_5`."""
    return without_serials([path_of(variable) for variable in variables], _SERIAL)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside any LossScaleOptimizer."""
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    return optimizer


def state_of(optimizer: Any) -> list[Any]:
    """The optimizer's variables and its learning rate, which Keras 2 does not list among them."""
    state = list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)
    rate = getattr(optimizer, "learning_rate", None)
    return [*state, rate] if is_tf_variable(rate) else state
