"""What a table is, from the arguments that every face of it takes."""

from __future__ import annotations

import hashlib
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import UsageError
from .._native import core
from .._ops.operations import declare

Init = float | tuple[str, float, float]

_MAX_NAME_BYTES = 256
_MAX_FLOAT = float(np.finfo(np.float32).max)


def digest(*values: object) -> int:
    """Return 64 bits that depend on the values' text, alike in every process and release."""
    text = "\0".join(map(str, values)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def is_number(value: Any) -> bool:
    """Whether this is a real number that is finite in float32."""
    return isinstance(value, numbers.Real) and abs(float(value)) <= _MAX_FLOAT


@dataclass(frozen=True)
class Options:
    """A table's options, as `Table` explains them. All ranks must have the same."""

    name: str
    width: int
    dtype: str = "float32"
    size: int | None = None
    seed: int = 0
    init: tuple[str, float, float] = ("uniform", 0.0, 0.0)
    copies: int | None = None
    staleness: int = 0
    admit_after: int = 1
    expire_after: int | None = None
    padding_id: int | None = None  # Its first value is zero.

    @property
    def row_bytes(self) -> int:
        return self.width * (2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize)

    def spec(self, incarnation: int, ends_with_generation: bool) -> core.TableSpec:
        """Describe the table to the core. Each `incarnation` has rows of its own."""
        distribution, a, b = self.init
        is_normal = distribution == "normal"
        return core.TableSpec(
            key=digest(self.name, incarnation, ends_with_generation),
            name=self.name,
            width=self.width,
            dtype=getattr(core.DType, self.dtype),
            is_normal=is_normal,
            center=a if is_normal else (a + b) / 2,
            spread=b if is_normal else (b - a) / 2,
            seed=digest(self.name, self.seed),
            admit_after=self.admit_after,
            expire_after=self.expire_after or 0,
            zero_id=self.padding_id,
            ends_with_generation=ends_with_generation,
        )

    def checked_ids(self, ids: Any) -> NDArray[np.int64]:
        """Return the ids as int64, in their shape. Raises UsageError if one is no id."""
        array = np.asarray(ids)
        if array.size and array.dtype.kind not in "iu":
            raise UsageError(
                f'The ids of table "{self.name}" must be integers of up to 64 bits, '
                f"not {array.dtype}."
            )
        if self.size is not None and array.size:
            lowest, highest = int(array.min()), int(array.max())
            if lowest < 0 or highest >= self.size:
                raise UsageError(
                    f'Table "{self.name}" has the ids 0 to {self.size - 1}, but got '
                    f"{lowest if lowest < 0 else highest}. With None for its size, it takes any id."
                )
        return array.astype(np.int64, order="C", copy=False)

    def checked_rows(self, ids: NDArray[Any], rows: Any) -> NDArray[np.float32]:
        """Return a matrix of float32 with one row for each id, or raise UsageError."""
        array = np.asarray(rows)
        wanted = (*ids.shape, self.width)
        if array.shape != wanted and (ids.size or array.size):
            raise UsageError(
                f'For these ids, the rows of table "{self.name}" must have the shape {wanted}, '
                f"not {array.shape}."
            )
        if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
            raise UsageError(f'The rows of table "{self.name}" cannot be of type {array.dtype}.')
        return np.ascontiguousarray(array, np.float32).reshape(-1, self.width)


def _whole(table: str, option: str, value: Any, lowest: int, highest: int) -> int:
    if not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise UsageError(
            f'The {option} of table "{table}" must be a whole number from {lowest} to {highest}, '
            f"not {value!r}."
        )
    return int(value)


def _distribution(table: str, init: Any) -> tuple[str, float, float]:
    match init:
        case ("normal", mean, std) if is_number(mean) and is_number(std) and std >= 0:
            return "normal", float(mean), float(std)
        case ("uniform", low, high) if is_number(low) and is_number(high) and low <= high:
            return "uniform", float(low), float(high)
        case value if is_number(value):
            return "uniform", float(value), float(value)
    raise UsageError(
        f'The init of table "{table}" must be a number, ("normal", mean, std) or '
        f'("uniform", low, high), not {init!r}.'
    )


def _stored_type(table: str, dtype: Any) -> str:
    """A framework's own type will do, such as torch.bfloat16 or np.float32."""
    name = str(getattr(dtype, "name", getattr(dtype, "__name__", dtype))).rpartition(".")[2]
    if name not in ("float32", "bfloat16"):
        raise UsageError(f'Table "{table}" can store float32 or bfloat16, but not {name}.')
    return name


def read_options(name: str, width: Any, init: Any, **given: Any) -> Options:
    """Check a table's arguments. Raises a UsageError that names the one at fault."""
    declare(name)
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise UsageError(f"A table's name may have {_MAX_NAME_BYTES} bytes: {name[:32]!r}...")
    ranges = {
        "size": (1, 1 << 63),
        "seed": (0, (1 << 64) - 1),
        "copies": (1, 8),
        "staleness": (0, 1024),
        "admit_after": (1, 1 << 31),
        "expire_after": (1, 1 << 31),
    }
    if unknown := given.keys() - {*ranges, "dtype"}:
        raise UsageError(f'Table "{name}" has no option {min(unknown)}.')
    return Options(
        name,
        _whole(name, "width", width, 1, core.MAX_ROW_BYTES // 4),
        _stored_type(name, given.pop("dtype")),
        init=_distribution(name, init),
        **{
            option: _whole(name, option, value, *ranges[option])
            for option, value in given.items()
            if value is not None
        },
    )
