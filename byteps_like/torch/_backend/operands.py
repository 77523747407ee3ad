"""Checks the arguments of torch.distributed's calls, and puts them in the core's terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._errors import MismatchError, UsageError
from ..._job import basics
from ..._ops.operations import Op
from .. import _internals
from .._transfer import dense
from . import BACKEND

Tensor = torch.Tensor

_LINEAR_OPS = {"SUM": Op.SUM, "AVG": Op.AVERAGE}
_REAL_OPS = {**_LINEAR_OPS, "MIN": Op.MIN, "MAX": Op.MAX, "PRODUCT": Op.PRODUCT}
_BITWISE_OPS = {"BAND": Op.BAND, "BOR": Op.BOR, "BXOR": Op.BXOR}
_INTEGER_OPS = {**_REAL_OPS, **_BITWISE_OPS}
_LOGICAL_OPS = {"SUM": Op.MAX, "MAX": Op.MAX, "PRODUCT": Op.MIN, "MIN": Op.MIN, **_BITWISE_OPS}


def _ops_for(dtype: torch.dtype) -> dict[str, Op]:
    if dtype.is_floating_point:
        return _REAL_OPS
    if dtype.is_complex:
        return _LINEAR_OPS
    return _LOGICAL_OPS if dtype == torch.bool else _INTEGER_OPS


def reduction(options: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The fields of a Call that stand for a collective's options or for its ReduceOp."""
    reduce_op = getattr(options, "reduceOp", options)
    name = "SUM" if reduce_op is None else getattr(reduce_op, "op", reduce_op).name
    if name == "PREMUL_SUM":
        return {"op": Op.SUM, "prescale": _internals.premultiplier_of(reduce_op)}
    if (op := _ops_for(dtype).get(name)) is None:
        raise UsageError(f'The backend "{BACKEND}" has no ReduceOp.{name} for {dtype}.')
    return {"op": op}


def summable(tensor: Tensor) -> Tensor:
    """A view of the tensor in a type that the core can sum."""
    tensor = dense.check(tensor, "tensor")
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def flat(tensor: Tensor) -> Tensor:
    """The tensor in one dimension, as a view if its layout allows that."""
    return dense.check(tensor, "tensor").detach().reshape(-1)


def concatenated(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """The tensors in one flat tensor, and the length of each."""
    return torch.cat([flat(tensor) for tensor in tensors]), [t.numel() for t in tensors]


def only_item(tensors: Sequence[Any]) -> Any:
    """PyTorch passes lists, with an item for each of a rank's GPUs. This backend takes one."""
    if len(tensors) != 1:
        raise UsageError(f'The backend "{BACKEND}" takes one tensor for each rank.')
    return tensors[0]


def check_same_dtype(tensors: Sequence[Tensor]) -> None:
    if len(types := {tensor.dtype for tensor in tensors}) != 1:
        raise UsageError(
            f"The tensors of one call must have one type, not {sorted(map(str, types))}."
        )


def check_multiple(whole: Tensor, part: Tensor, ranks: int) -> None:
    """Raise UsageError unless `whole` has exactly the room for one `part` of each rank."""
    if whole.numel() != part.numel() * ranks:
        raise UsageError(
            f"A tensor of {whole.numel()} elements does not hold {ranks} of {part.numel()}."
        )


def check_lengths(received: list[int], expected: list[int]) -> None:
    """Raise MismatchError unless each rank has sent as many elements as the output has room for."""
    if received != expected:
        raise MismatchError(
            f"Rank {basics.rank()} had room for {expected} elements, but got {received}."
        )
