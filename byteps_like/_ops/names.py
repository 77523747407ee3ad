"""Makes the names under which the plugins send a model's parameters and gradients."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._errors import UsageError

# The name of the exchange in which PyTorch's ranks tell each other which gradients they have sent.
# Users see it in messages about stalls, and a timeline's summary leaves it out.
SYNC_STATE_NAME = "the gradients of backward() or step()"


def by_name(params: Mapping[Any, Any] | Iterable[Any], prefix: str) -> dict[str, Any]:
    """Return the tensors of `params` by their names, each with `prefix` before it.

    `params` is a dict, a list of (name, tensor), or a list of tensors, which are named by index.
    """
    if hasattr(params, "items"):
        pairs = list(params.items())
    elif isinstance(params, Iterable) and not hasattr(params, "shape"):
        pairs = [
            item if isinstance(item, tuple) and len(item) == 2 else (index, item)
            for index, item in enumerate(params)
        ]
    else:
        raise UsageError(f"params must be a dict or a list, not {type(params).__name__}.")
    named: dict[str, Any] = {}
    for key, tensor in pairs:
        if f"{prefix}{key}" in named:
            raise UsageError(f"params has two tensors named {key!r}.")
        named[f"{prefix}{key}"] = tensor
    return named


def without_serials(names: Sequence[str], serial: re.Pattern[str]) -> list[str]:
    """Return distinct names that are equal on all ranks, whatever other layers a rank has built.

    Keras and Gluon number their layers throughout a process, so one more model on one rank shifts
    that rank's names. This keeps only the order of the numbers: "dense_7/bias" and "dense_9/bias"
    become "dense/bias (1 of 2)" and "dense/bias (2 of 2)".

    Args:
        names: The framework's names.
        serial: Matches a layer's number with its separator, and captures the digits.
    """
    by_stem = defaultdict(list)
    for index, name in enumerate(names):
        parts = re.split(r"(?<=/)", name)
        numbers = [[int(digits) for digits in serial.findall(part)] for part in parts]
        by_stem[serial.sub("", name)].append((numbers, index))
    stable = list(names)
    for stem, found in by_stem.items():
        for ordinal, (_, index) in enumerate(sorted(found), 1):
            stable[index] = f"{stem} ({ordinal} of {len(found)})" if len(found) > 1 else stem
    return stable
