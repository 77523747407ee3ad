"""Elastic training for TensorFlow 2."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from ..elastic import HostsUpdatedInterrupt, ObjectState, State, run
from ._broadcast import broadcast_variables
from ._variables import state_of

__all__ = [
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "TensorFlowState",
    "run",
]


class _WithVariables(ObjectState):
    def _variables(self) -> list[Any]:
        raise NotImplementedError

    def save(self) -> None:
        if not tf.executing_eagerly():
            raise UsageError("An elastic state works only eagerly. Commit outside of the graph.")
        # TensorFlow copies a variable's memory when it is next written.
        self._values = [(one, tf.identity(one)) for one in self._variables()]
        super().save()

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        broadcast_variables(self._variables(), 0, "State.")
        super().sync()


class TensorFlowState(_WithVariables):
    """These variables, which must include the optimizer's, and any other values."""

    def __init__(self, variables: Iterable[Any], **values: Any) -> None:
        self.variables = list(variables)
        super().__init__(**values)

    def _variables(self) -> list[Any]:
        return self.variables


class TensorFlowKerasState(_WithVariables):
    """A built model's weights, its optimizer's state, and any other values.

    `backend` has no effect.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **values: Any
    ) -> None:
        if not model.built:
            raise UsageError("The model has no weights yet. Give it an Input, or call it once.")
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        if self.optimizer is None:
            raise UsageError("The model has no optimizer. Compile it first, or give optimizer=...")
        # A newcomer needs room for the others' state before its first step.
        if not getattr(self.optimizer, "built", getattr(self.optimizer, "_built", False)):
            self.optimizer.build(model.trainable_variables)
        super().__init__(**values)

    def _variables(self) -> list[Any]:
        return [*self.model.weights, *state_of(self.optimizer)]

    def reset(self) -> None:
        """Its graphs may hold the former number of ranks."""
        self.model.train_function = self.model.test_function = None
