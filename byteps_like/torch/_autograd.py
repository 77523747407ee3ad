"""The collectives on PyTorch's tensors, tied into autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._adjoints import Adjoint
from .._collectives import Collectives
from .._operations import Call, Operation
from . import _tensors


class _Tensors(Collectives[torch.Tensor]):
    def accept(self, tensor: Any, name: str) -> torch.Tensor:
        _tensors.check(tensor, name)
        return tensor  # type: ignore[no-any-return]

    def lengths(self, rows: list[int]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int32 if max(rows) < 2**31 else None, device="cpu")

    in_place = staticmethod(_tensors.in_place)
    out_of_place = staticmethod(_tensors.out_of_place)
    reshaped = staticmethod(_tensors.reshaped)

    def run(
        self, call: Call, name: str | None, tensors: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], Operation]:
        operation, name = self.begin(call, name, tensors)
        results = operation.wait()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            adjoint = _Adjoint(call, name, [p.received for p in operation.pendings])
            results = list(_tie(adjoint, results, *tensors))
        return results, operation


tensors = _Tensors()


class _Adjoint(Adjoint[torch.Tensor]):
    def exchange(self, call: Call, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return tensors.run(call, self.name, parts)[0]

    def cast(self, tensor: torch.Tensor, like: torch.Tensor | None) -> torch.Tensor:
        return tensor.to(torch.int32 if like is None else like.dtype)

    def fill(self, tensor: torch.Tensor, where: torch.Tensor, value: int) -> torch.Tensor:
        return tensor.masked_fill(where, value)

    def sum_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.sum(0)


class _Exchanged(torch.autograd.Function):
    """Ties results that are already there to their inputs."""

    @staticmethod
    def forward(ctx: Any, adjoint: _Adjoint, results: list[torch.Tensor], *inputs: Any) -> Any:
        ctx.adjoint, ctx.shapes = adjoint, [tensor.shape for tensor in inputs]
        if not adjoint.is_linear:
            ctx.save_for_backward(*inputs)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        adjoint: _Adjoint = ctx.adjoint
        carried = adjoint.carry(gradients, [tensor.detach() for tensor in ctx.saved_tensors])
        return None, None, *map(torch.reshape, carried, ctx.shapes)


_tie: Any = _Exchanged.apply
