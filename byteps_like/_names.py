"""The names under which a model's parameters travel."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._errors import UsageError

# With which PyTorch's ranks tell each other what they have sent.
CENSUS = "the gradients of backward() or step()"


def by_name(params: Mapping[Any, Any] | Iterable[Any], prefix: str) -> dict[str, Any]:
    """`params` is a dict, or a list of tensors or of (name, tensor)."""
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
    """Distinct names that are the same on every rank, whatever else each has built.

    Keras and Gluon number their layers throughout a process, so one more model on one rank shifts
    that rank's names. Only the order of the numbers is kept. `serial` captures their digits.
    """
    places = defaultdict(list)
    for index, name in enumerate(names):
        parts = re.split(r"(?<=/)", name)
        numbers = [[int(digits) for digits in serial.findall(part)] for part in parts]
        places[serial.sub("", name)].append((numbers, index))
    stable = list(names)
    for stem, found in places.items():
        for ordinal, (_, index) in enumerate(sorted(found), 1):
            stable[index] = f"{stem} ({ordinal} of {len(found)})" if len(found) > 1 else stem
    return stable
