"""Imports the compiled core, or says why it is missing. No other module imports `_core`."""

import os

try:
    from . import _core as core
except ImportError as error:
    raise ImportError(
        f"byteps_like in {os.path.dirname(__file__)} has no working compiled core. If that is a "
        "source checkout, run `pip install -e .` there, or start Python in another directory."
    ) from error

__all__ = ["core"]
