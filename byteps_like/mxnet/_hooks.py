"""Reports when a script reads or writes one of Gluon's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _internals


class ParameterHooks:
    """The hooks of one parameter, which `hooks_of` returns. It replaces the parameter's `data`.

    Attributes:
        before_read: Called before each `data()`. The parameter's latest trainer sets it.
        after_write: Called after each change of the values. That trainer sets it too.
    """

    def __init__(self, parameter: Any) -> None:
        self.before_read: Callable[[], None] = lambda: None
        self.after_write: Callable[[], None] = lambda: None
        self._parameter = parameter
        self._waiting: list[Callable[[], None]] = []
        _internals.watch_parameter(
            parameter, data=self, after_set=lambda: self.after_write(), after_init=self._after_init
        )

    def when_initialised(self, action: Callable[[], None]) -> None:
        """Call `action` at once, or as soon as the parameter has values, before their first use."""
        if _internals.has_values(self._parameter):
            action()
        else:
            self._waiting.append(action)

    def __call__(self, ctx: Any = None) -> Any:
        self.before_read()
        return type(self._parameter).data(self._parameter, ctx)

    def _after_init(self) -> None:
        self.after_write()
        while self._waiting:
            self._waiting.pop(0)()


def hooks_of(parameter: Any) -> ParameterHooks:
    """Return the parameter's hooks, which the first call installs."""
    read = parameter.data
    if isinstance(read, _internals.MethodOverride) and isinstance(read.replacement, ParameterHooks):
        return read.replacement
    return ParameterHooks(parameter)
