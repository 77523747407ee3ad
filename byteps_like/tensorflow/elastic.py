"""Elastic training for TensorFlow 2: states that survive a change of the job's ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from ..elastic import HostsUpdatedInterrupt, ObjectState, State, run
from ._broadcast import broadcast_variables
from ._keras_internals import is_built
from ._local_variables import without_local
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
    def _all_variables(self) -> list[Any]:
        raise NotImplementedError

    def _optimizers(self) -> list[Any]:
        return []

    def save(self) -> None:
        """Keep a copy of the variables and the other values. Raises UsageError inside a graph."""
        if not tf.executing_eagerly():
            raise UsageError("An elastic state works only eagerly. Commit outside of the graph.")
        # tf.identity is enough: TensorFlow copies a variable's memory when it is next written.
        self._values = [(one, tf.identity(one)) for one in self._all_variables()]
        super().save()

    def restore(self) -> None:
        """Go back to the copy that `save` has kept."""
        for variable, value in self._values:
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        """Give every rank the values of rank 0, except for local variables."""
        broadcast_variables(without_local(self._all_variables(), self._optimizers()), 0, "State.")
        super().sync()


class TensorFlowState(_WithVariables):
    """An elastic state that consists of variables and of any other values.

    Args:
        variables: All variables that training changes, including those of the optimizer.
        **values: Other values, such as `epoch=0`. Each becomes an attribute.

    Raises:
        UsageError: It is made inside a graph.
    """

    def __init__(self, variables: Iterable[Any], **values: Any) -> None:
        self.variables = list(variables)
        super().__init__(**values)

    def _all_variables(self) -> list[Any]:
        return self.variables


class TensorFlowKerasState(_WithVariables):
    """An elastic state that consists of a model, its optimizer, and any other values.

    Args:
        model: A Keras model that has its weights.
        optimizer: By default that of the compiled model. It is built, if it has not been.
        backend: Has no effect.
        **values: Other values, such as `epoch=0`. Each becomes an attribute.

    Raises:
        UsageError: The model has no weights yet, or there is no optimizer.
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
        # A newcomer receives the optimizer's state before its first step, so that must exist.
        if not is_built(self.optimizer):
            self.optimizer.build(model.trainable_variables)
        super().__init__(**values)

    def _all_variables(self) -> list[Any]:
        return [*self.model.weights, *state_of(self.optimizer)]

    def _optimizers(self) -> list[Any]:
        return [self.optimizer]

    def reset(self) -> None:
        """Have the model trace its steps again, since its graphs may hold the former job's size."""
        self.model.train_function = self.model.test_function = None
