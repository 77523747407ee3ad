"""The compressors that run in the core. They are the same in every plugin."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _codec_state
from ._calls import UNCHANGED
from ._codecs import BFLOAT16, FLOAT16, Codec, Options
from ._errors import UsageError
from ._process_sets import ProcessSet, global_process_set
from ._settings import setting


class Lossy(Codec):
    """Make each one once, in the same order on every rank: it holds state for each tensor."""

    def state_dict(self, process_set: ProcessSet = global_process_set) -> dict[str, Any]:
        """All hosts' and servers' state, as plain Python data. Every rank must call it."""
        return _codec_state.collect(self, process_set)

    def load_state_dict(
        self, state: Mapping[str, Any], process_set: ProcessSet = global_process_set
    ) -> None:
        """Go on from what `state_dict` gave. Every rank must call it, with the same state."""
        _codec_state.restore(self, state, process_set)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageError(f"{name} must be a number, not {value!r}.")
    return float(value)


def _choice(name: str, value: Any, *choices: Any) -> bool:
    """Whether it is the last of them."""
    if value not in choices:
        raise UsageError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return bool(value == choices[-1])


def _lossy(
    method: str, ef: Any, momentum: Any, k: Any = 0, seed: Any = None, **more: bool
) -> Lossy:
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 < int(seed) < 1 << 64):
        raise UsageError(f"seed must be a whole number above 0, or None, not {seed!r}.")
    options = Options(
        method,
        _number("k", k),
        seed=int(seed or 0),
        ef=_choice("ef", ef, False, True),
        momentum=_number("momentum", momentum),
        partition_bytes=setting("partition_bytes"),
        least_bytes=setting("min_compress_bytes"),
    )
    return Lossy(options._replace(**more))  # type: ignore[arg-type]


_OPTIONS_OF = {
    "onebit": ("scaling",),
    "topk": ("k",),
    "randomk": ("k", "seed"),
    "dithering": ("k", "seed", "partition", "normalize"),
}
_KEYS = ("compressor", "ef", "momentum", "fp16", "scaling", *_OPTIONS_OF["dithering"])


class Codecs:
    """`ef` is error feedback: what a step leaves out is added to the next. With `momentum`, each
    host applies Nesterov's before it compresses, so the optimizer should have none."""

    @staticmethod
    def onebit(scaling: bool = True, ef: bool = True, momentum: float = 0.0) -> Lossy:
        """Only the signs, and with `scaling` the mean magnitude."""
        return _lossy("onebit", ef, momentum, scaling=_choice("scaling", scaling, False, True))

    @staticmethod
    def topk(k: float, ef: bool = True, momentum: float = 0.0) -> Lossy:
        """The `k` largest magnitudes of each partition, or that fraction of it."""
        return _lossy("topk", ef, momentum, k)

    @staticmethod
    def randomk(k: float, seed: int | None = None, ef: bool = True, momentum: float = 0.0) -> Lossy:
        """`k` elements of each partition, or that fraction of it, drawn at random."""
        return _lossy("randomk", ef, momentum, k, seed)

    @staticmethod
    def dithering(
        k: int,
        seed: int | None = None,
        partition: str = "linear",
        normalize: str = "max",
        ef: bool = False,
        momentum: float = 0.0,
    ) -> Lossy:
        """Rounds each element at random to one of `k` levels, or zero, without bias."""
        natural = _choice("partition", partition, "linear", "natural")
        l2 = _choice("normalize", normalize, "max", "l2")
        return _lossy("dithering", ef, momentum, k, seed, natural=natural, l2=l2)

    @staticmethod
    def threshold(limit: float) -> Lossy:
        """Each rank drops its blocks of 256 elements that have no magnitude above `limit`."""
        return Lossy(Options(threshold=_number("threshold", limit)))

    @classmethod
    def from_params(cls, params: Mapping[str, Any], momentum: float = 0.0) -> Lossy:
        """From BytePS's `compression_params`. Its "nesterov" takes the value of `momentum`."""
        if not isinstance(params, Mapping):
            raise UsageError(f"compression_params must be a dict, not {params!r}.")
        given = {key: value for key, value in params.items() if value not in (None, "")}
        if unknown := [key for key in params if key not in _KEYS]:
            raise UsageError(
                f"compression_params has no option {unknown[0]!r}. It takes {', '.join(_KEYS)}."
            )
        wire = FLOAT16 * _choice("fp16", given.pop("fp16", False), False, True)
        if not given or ("compressor" in params and "compressor" not in given):
            return Lossy(wire=wire)
        name = given.get("compressor")
        _choice("compressor", name, *_OPTIONS_OF)
        if "k" in _OPTIONS_OF[str(name)] and "k" not in given:
            raise UsageError(f"The compressor {name} needs k.")
        has_momentum = _choice("momentum", given.get("momentum"), None, "nesterov")
        if has_momentum and not momentum:
            raise UsageError('The momentum "nesterov" needs a value from the optimizer.')
        # BytePS's scripts give every option, whichever compressor they choose.
        own = {key: ({"scaling": False} | given).get(key) for key in _OPTIONS_OF[str(name)]}
        codec: Lossy = getattr(cls, str(name))(
            **{key: value for key, value in own.items() if value is not None},
            ef=_choice("ef", given.get("ef"), None, "vanilla"),
            momentum=momentum * has_momentum,
        )
        codec._wire = wire
        return codec


class _Float16(Codec):
    """The core rounds a sum as it goes. These methods are for the other operations."""

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        if np.dtype(tensor.dtype).kind != "f":
            return tensor, None
        return tensor.astype(np.float16, copy=False), tensor.dtype

    def decompress(self, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else tensor.astype(ctx, copy=False)


class Compression(Codecs):
    """What an array becomes on the wire. `fp16` and `bf16` round floating-point types."""

    none = UNCHANGED
    fp16 = _Float16(wire=FLOAT16)
    bf16 = Codec(wire=BFLOAT16)
