"""What Keras's variables, TensorFlow's and plain tensors have in common."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .._names import without_serials

_SERIAL = re.compile(r"_(\d+)(?=/|$)")


def plain(variable: Any) -> Any:
    return variable.value if hasattr(variable, "path") else variable


def path_of(variable: Any) -> str:
    if hasattr(variable, "path"):
        return str(variable.path)
    return str(variable.name).removesuffix(":0") if isinstance(variable, tf.Variable) else "tensor"


def names_of(variables: Sequence[Any]) -> list[str]:
    return without_serials([path_of(variable) for variable in variables], _SERIAL)


def state_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)
