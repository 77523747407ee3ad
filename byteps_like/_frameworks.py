"""Imports a plugin's framework, or says how to get it."""

from __future__ import annotations

import importlib

from ._errors import FrameworkError


def require(framework: str) -> None:
    """The extra that installs a framework has its name."""
    try:
        importlib.import_module(framework)
    except (ImportError, AttributeError, OSError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == framework
        problem = "is not installed" if is_absent else f"fails to import ({error})"
        raise FrameworkError(
            f"This plugin needs {framework}, which {problem}. Install byteps_like with the extra "
            f'"{framework}". In its source folder: pip install ".[{framework}]"'
        ) from error
