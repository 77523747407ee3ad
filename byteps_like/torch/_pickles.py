"""Keeps pickles loadable elsewhere: in a later version, and on a rank with another GPU.

A pickle names each class by its module. What the plugin puts into a model is therefore pickled
under a public name, or as plain data.

A pickle also names each tensor's GPU. Between ranks, the sender's own stands for the receiver's.
"""

from __future__ import annotations

import io
from typing import Any

import torch

from .._compression.compressors import Lossy
from .._ops import objects
from .._ops.codecs import Codec, Options
from .compression import Compression, Compressor

_PRESETS = ("none", "fp16", "bf16")


def describe(compression: Any) -> Any:
    """One of our compressors as plain data: a preset's name, or a dict. Anything else stays."""
    if isinstance(compression, Codec):
        options = compression._options
        return {"options": options and options._asdict(), "wire": compression._wire}
    for name in _PRESETS:
        preset = getattr(Compression, name)
        if type(compression) is type(preset) and vars(compression) == vars(preset):
            return name
    return compression


def rebuild(described: Any) -> Compressor:
    """The reverse of `describe`. A lossy compressor starts without state."""
    compression: Compressor = described
    if isinstance(described, str):
        compression = getattr(Compression, described)
    elif isinstance(described, dict):
        options = described["options"]
        compression = Lossy(options and Options(**options), described["wire"])
    return compression


def _own_device() -> str:
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"


def _reduce_storage(storage: Any) -> Any:
    """Pickle a tensor's memory for another rank, and say which device is this rank's own."""
    if not torch.cuda.is_initialized():
        return storage.__reduce__()
    torch.save(storage, file := io.BytesIO())
    return _load_storage, (file.getvalue(), _own_device())


def _load_storage(saved: bytes, senders_device: str) -> Any:
    def place(storage: Any, device: str) -> Any:
        device = _own_device() if device == senders_device else device
        return torch.serialization.default_restore_location(storage, device)

    return torch.load(io.BytesIO(saved), place, weights_only=False)


def send_tensors_to_own_gpus() -> None:
    """Have the tensors in objects that ranks exchange arrive on each receiver's current GPU."""
    for kind in (torch.TypedStorage, torch.UntypedStorage):
        objects.REDUCERS[kind] = _reduce_storage
