"""Imports a plugin's framework, or says how to get it."""

from __future__ import annotations

import importlib

from packaging.version import Version

from ._errors import FrameworkError

OLDEST = {"torch": "2.5", "tensorflow": "2.15", "jax": "0.7"}


def require(framework: str, extra: str | None = None) -> None:
    """Import a framework, or raise FrameworkError if it is missing, broken or too old.

    `extra` is this package's extra that installs it, if that has another name.
    """
    extra = extra or framework
    try:
        module = importlib.import_module(framework)
    except (ImportError, AttributeError, OSError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == framework
        problem = "is not installed" if is_absent else f"fails to import ({error})"
        raise FrameworkError(
            f"This needs {framework}, which {problem}. Install byteps_like with the extra "
            f'"{extra}". In its source folder: pip install ".[{extra}]"'
        ) from error
    oldest = OLDEST.get(framework)
    # A vendor's build, such as 2.5.0a0, counts as its release.
    if oldest and Version(module.__version__).release < Version(oldest).release:
        raise FrameworkError(
            f"This plugin needs {framework} {oldest} or later, but {module.__version__} is "
            f"installed. Run `pip install '{framework}>={oldest}'`."
        )
