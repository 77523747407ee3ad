"""The collectives on PyTorch's tensors, and their gradients.

A gradient is that of the sum of all ranks' losses. Averaged over the ranks, as a distributed
optimizer does, it becomes the gradient that one process would get from the whole batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._basics import rank
from .._collectives import Collectives, Several
from .._operations import Call, Kind, Op, Operation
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
            adjoint = _Adjoint(call, f"{name}.grad", [p.received for p in operation.pendings])
            results = list(_tie(adjoint, results, *tensors))
        return results, operation


tensors = _Tensors()


class _Adjoint:
    """Carries the gradients of one call's results back to its inputs."""

    def __init__(self, call: Call, name: str, received: list[list[int]]) -> None:
        self.call, self._name, self._received = call, name, received
        self._ranks = call.process_set
        self.is_linear = call.op in (Op.SUM, Op.AVERAGE)

    def _run(self, kind: Kind, tensor: torch.Tensor, **details: Any) -> torch.Tensor:
        call = Call(kind, self._ranks, priority=self.call.priority, **details)
        return tensors.run(call, self._name, [tensor])[0][0]

    def of_all(self, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """As if the operation were a sum, where it is a minimum, a maximum or a product."""
        call = self.call
        if call.kind == Kind.ALLREDUCE:
            linear = call if self.is_linear else call._replace(op=Op.SUM)
            return tensors.run(linear, self._name, Several(gradients))[0]
        return [self._of_one(*pair) for pair in zip(gradients, self._received, strict=True)]

    def _of_one(self, gradient: torch.Tensor, received: list[int]) -> torch.Tensor:
        call = self.call
        if call.kind == Kind.ALLTOALL:
            return self._run(Kind.ALLTOALL, gradient, splits=received)
        if call.kind == Kind.ALLGATHER:
            return self._run(Kind.REDUCESCATTER, gradient, splits=received)
        if call.kind == Kind.REDUCESCATTER:
            share = 1 / self._ranks.size() if call.op == Op.AVERAGE else 1
            return self._run(Kind.ALLGATHER, gradient * (call.prescale * call.postscale * share))
        flat = gradient.reshape(-1)
        splits = [len(flat) * (member == call.root_rank) for member in self._ranks.ranks]
        total = self._run(Kind.REDUCESCATTER, flat, splits=splits)
        return total.view_as(gradient) if rank() == call.root_rank else torch.zeros_like(gradient)

    def slope(self, tensor: torch.Tensor) -> torch.Tensor:
        """How the minimum, maximum or product changes with this rank's element."""
        own = tensor.detach() * self.call.prescale
        if self.call.op != Op.PRODUCT:
            holds = own == self._run(Kind.ALLREDUCE, own, op=self.call.op)
            return holds / self._run(Kind.ALLREDUCE, holds.int()).clamp(min=1).to(own.dtype)
        is_zero = own == 0
        safe = own.masked_fill(is_zero, 1)
        zeros_elsewhere = self._run(Kind.ALLREDUCE, is_zero.int()) > is_zero
        others = self._run(Kind.ALLREDUCE, safe, op=Op.PRODUCT) / safe
        return others.masked_fill(zeros_elsewhere, 0)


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
        carried = adjoint.of_all(gradients)
        if not adjoint.is_linear:
            pairs = zip(carried, ctx.saved_tensors, strict=True)
            carried = [gradient * adjoint.slope(tensor) for gradient, tensor in pairs]
        return None, None, *map(torch.reshape, carried, ctx.shapes)


_tie: Any = _Exchanged.apply
