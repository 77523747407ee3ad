"""What differs between Keras's back ends. `backend` is the one that the script uses."""

from __future__ import annotations

import importlib
from typing import Any

from ... import _frameworks
from ..._errors import FrameworkError
from ..._keras import library
from .interface import Backend

_SUPPORTED = ("tensorflow", "torch", "jax")


def _load_keras() -> Any:
    try:
        return library.load_keras()
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _SUPPORTED:
            _frameworks.require("keras")
            raise
        raise FrameworkError(
            f"Keras is set to run on {missing}, which is not installed. Set KERAS_BACKEND to "
            f"another of {', '.join(_SUPPORTED)}, or in the source folder of byteps_like run: "
            f'pip install ".[{missing}]"'
        ) from error


keras: Any = _load_keras()
if (_name := keras.backend.backend()) not in _SUPPORTED:
    raise FrameworkError(
        f"byteps_like.keras cannot run on Keras's back end {_name}. Set KERAS_BACKEND to one of "
        f"{', '.join(_SUPPORTED)}."
    )
backend: Backend = importlib.import_module(f".{_name}", __name__).BACKEND
