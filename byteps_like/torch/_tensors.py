"""Hands tensors to the core: as they are if contiguous in CPU memory, else through a copy."""

from __future__ import annotations

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._errors import UsageError
from .._operations import Exchange


def check(tensor: torch.Tensor, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f'"{name}" must be a tensor, not {type(tensor).__name__}.')
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise UsageError(
            f'"{name}" must be a dense tensor with data: not sparse, nested, quantized or meta.'
        )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    # A lazy conjugate or negation is a flag on the tensor, and not in its memory.
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def in_place(tensor: torch.Tensor, name: str) -> Exchange:
    check(tensor, name)
    target = tensor.detach()  # Keeps the memory, even if the caller rebinds tensor.data.
    staged = _plain(target)
    if staged is target:
        return Exchange(to_dlpack(target), None, lambda: tensor)
    # An expanded tensor holds one value for each of its broadcast dimensions.
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())

    def result() -> torch.Tensor:
        with torch.inference_mode(target.is_inference()):
            target[once].copy_(staged[once])
        return tensor

    return Exchange(to_dlpack(staged), None, result)


def out_of_place(tensor: torch.Tensor, name: str) -> Exchange:
    check(tensor, name)
    source = tensor.detach()
    staged = _plain(source)
    if staged is not source:
        return Exchange(to_dlpack(staged), None, lambda: staged.to(source.device))
    output = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    return Exchange(to_dlpack(source), to_dlpack(output), lambda: output)
