"""The collectives on PyTorch's tensors, tied into autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._ops.autodiff import Adjoint
from ..._ops.collectives import Collectives
from ..._ops.operations import Call, Operation
from . import dense


class _TorchCollectives(Collectives[torch.Tensor]):
    """Gives the framework-neutral collectives what they need to know of PyTorch's tensors."""

    def accept(self, tensor: Any, name: str) -> torch.Tensor:
        dense.check(tensor, name)
        return tensor  # type: ignore[no-any-return]

    def concatenate(self, vectors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(vectors))

    def lengths(self, rows: list[int]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int32 if max(rows) < 2**31 else None, device="cpu")

    in_place = staticmethod(dense.in_place)
    out_of_place = staticmethod(dense.out_of_place)
    reshaped = staticmethod(dense.reshaped)

    def run(
        self, call: Call, name: str | None, tensors: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], Operation]:
        operation, name = self.begin(call, name, tensors, blocks=True)
        results = operation.wait_or_cancel()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            adjoint = _Adjoint(operation.call, name, [p.received for p in operation.pendings])
            results = list(_tie(adjoint, results, *tensors))
        return results, operation


collectives = _TorchCollectives()


class _Adjoint(Adjoint[torch.Tensor]):
    """The backward pass of one collective, which is a collective too."""

    def exchange(self, call: Call, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return collectives.run(call, self.name, parts)[0]

    def cast(self, tensor: torch.Tensor, like: torch.Tensor | None) -> torch.Tensor:
        return tensor.to(torch.int32 if like is None else like.dtype)

    def fill(self, tensor: torch.Tensor, where: torch.Tensor, value: int) -> torch.Tensor:
        return tensor.masked_fill(where, value)

    def sum_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.sum(0)


class _Exchanged(torch.autograd.Function):
    """Makes autograd take results that have already arrived as the outputs of these inputs."""

    @staticmethod
    def forward(ctx: Any, adjoint: _Adjoint, results: list[torch.Tensor], *inputs: Any) -> Any:
        ctx.adjoint, ctx.shapes = adjoint, [tensor.shape for tensor in inputs]
        # Not save_for_backward: each result of a group may have a backward pass of its own.
        ctx.inputs = [] if adjoint.is_linear else [tensor.detach().clone() for tensor in inputs]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        adjoint: _Adjoint = ctx.adjoint
        carried = adjoint.carry(gradients, ctx.inputs)
        return None, None, *map(torch.reshape, carried, ctx.shapes)


_tie: Any = _Exchanged.apply
