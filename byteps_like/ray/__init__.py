"""Runs functions on the ranks of a job in a Ray cluster."""

from .._frameworks import require as _require

_require("ray")

from ._executor import RayExecutor

__all__ = ["RayExecutor"]
