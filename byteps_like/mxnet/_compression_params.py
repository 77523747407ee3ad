"""Turns BytePS's compression options into a compressor."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import mxnet as mx
import numpy as np

from .._compression.compressors import Compression
from .._errors import UsageError
from .._ops.codecs import Codec
from ._ndarrays import classic

_DECLARED = {
    "byteps_compressor_type": "compressor",
    "byteps_compressor_k": "k",
    "byteps_compressor_onebit_scaling": "scaling",
    "byteps_ef_type": "ef",
    "byteps_momentum_type": "momentum",
    "byteps_momentum_mu": "mu",
    "byteps_seed": "seed",
    "byteps_dithering_partition": "partition",
    "byteps_dithering_normalize": "normalize",
}
_BY_NUMBER = {"partition": {0: "linear", 1: "natural"}, "normalize": {0: "max", 1: "l2"}}


def from_declaration(options: Mapping[str, Any]) -> Codec | None:
    """The compressor for the options of `byteps_declare_tensor`, whose values may be strings."""
    params: dict[str, Any] = {}
    for key, value in options.items():
        if not key.startswith("byteps_"):
            continue
        if key not in _DECLARED:
            raise UsageError(f"There is no option {key}. They are {', '.join(_DECLARED)}.")
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize()) if isinstance(value, str) else value
        params[_DECLARED[key]] = _BY_NUMBER.get(_DECLARED[key], {}).get(value, value)
    momentum = params.pop("mu", 0.0)
    return Compression.from_params(params, momentum) if params else None


class WeightDecay:
    """Weight decay with its own momentum, added after the exchange so that onebit keeps it."""

    def __init__(self, rate: float, momentum: float, least_bytes: int) -> None:
        self._rate, self._momentum, self._least_bytes = rate, momentum, least_bytes
        self._velocities: dict[str, Any] = {}

    def add(self, name: str, gradient: Any, weight: Any, multiplier: float) -> None:
        """Add the decay d = rate x multiplier x weight to the gradient.

        A gradient that is large enough to be compressed also gets v, where v = momentum x (v + d).
        """
        gradient, weight = classic(gradient), classic(weight)
        decay = weight * (self._rate * multiplier)
        if gradient.size * np.dtype(gradient.dtype).itemsize >= self._least_bytes:
            before = self._velocities.get(name, decay * 0)
            before = before.reshape(decay.shape).astype(decay.dtype).as_in_context(decay.ctx)
            self._velocities[name] = self._momentum * (before + decay)
            decay = decay + self._velocities[name]
        gradient += decay

    def save(self) -> dict[str, bytes]:
        return {
            name: velocity.asnumpy().astype("<f4").tobytes()
            for name, velocity in self._velocities.items()
        }

    def load(self, saved: Mapping[str, bytes]) -> None:
        self._velocities = {
            name: mx.nd.array(np.frombuffer(velocity, "<f4")) for name, velocity in saved.items()
        }


def from_optimizer(params: Mapping[str, Any], optimizer: Any) -> tuple[Codec, WeightDecay | None]:
    """The compressor for `compression_params`, and any weight decay that it takes over.

    The momentum and the decay that move to the compressor are set to zero in the optimizer.
    """
    codec = Compression.from_params(params, getattr(optimizer, "momentum", 0.0))
    options = codec._options
    if options is None or not options.momentum:
        return codec, None
    optimizer.momentum = 0.0
    if options.method != "onebit" or not optimizer.wd:
        return codec, None
    decay = WeightDecay(optimizer.wd, options.momentum, options.least_bytes)
    codec._state.attach(decay)
    optimizer.wd = 0.0
    return codec, decay


Decay = WeightDecay  # The name under which version 0.1.0 pickled it.
