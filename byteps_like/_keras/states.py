"""Elastic states that hold variables. A plugin says how a variable is copied and broadcast."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from .._errors import UsageError
from ..elastic import ObjectState
from ._internals import is_built
from .local_variables import without_local
from .variables import notes_of, path_of, state_of


class VariablesState(ObjectState):
    """Variables, and any other values."""

    def _all_variables(self) -> list[Any]:
        raise NotImplementedError

    def _own_variables(self) -> list[Any]:
        """More variables to save and restore, which are not broadcast."""
        return []

    def _optimizers(self) -> list[Any]:
        return []

    def _snapshot_of(self, variable: Any) -> Any:
        raise NotImplementedError

    def _array_of(self, variable: Any) -> NDArray[Any]:
        raise NotImplementedError

    def _broadcast(self, variables: list[Any], scope: str) -> None:
        raise NotImplementedError

    def save(self) -> None:
        """Keep a copy of the variables and the other values. Raises UsageError inside a graph."""
        variables = self._all_variables() + self._own_variables()
        snapshots = [(one, self._snapshot_of(one)) for one in variables]
        super().save()  # It may refuse, and the last copy must then stay.
        self._values = snapshots

    def restore(self) -> None:
        """Go back to the copy that `save` has kept."""
        super().restore()  # It may refuse, and the variables must then stay.
        for variable, value in self._values:
            variable.assign(self._snapshot_of(value))  # A copy, since JAX's next step frees it.

    def sync(self) -> None:
        """Give every rank the values of rank 0, except for local variables."""
        self._broadcast(without_local(self._all_variables(), self._optimizers()), "State.")
        super().sync()

    def to_disk(self) -> Any:
        """Return a dict with a list of the `variables` as arrays, and the other `values`.

        Raises:
            UsageError: A variable is local, so that rank 0 lacks the other ranks' values.
        """
        variables = self._all_variables()
        if local := [variable for variable in variables if notes_of(variable).is_local]:
            raise UsageError(
                f'"{path_of(local[0])}" is a local variable, but only the values of rank 0 are '
                "stored. Save this model yourself."
            )
        return {"variables": list(map(self._array_of, variables)), "values": super().to_disk()}

    def from_disk(self, stored: Any) -> None:
        """Take the variables of a stored commit, in their order, and its other values.

        Args:
            stored: What `to_disk` has returned.

        Raises:
            UsageError: It has another number of variables, or other names, than this state.
        """
        variables, arrays = self._all_variables(), stored["variables"]
        if len(arrays) != len(variables):
            raise UsageError(
                f"It has {len(arrays)} variables, but this state has {len(variables)}."
            )
        super().from_disk(stored["values"])
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)


class ModelState(VariablesState):
    """A Keras model, its optimizer, and any other values."""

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

    def _own_variables(self) -> list[Any]:
        """The seeds of dropout. On JAX, a step that fails leaves them unusable."""
        weights = set(map(id, self.model.weights))
        return [variable for variable in self.model.variables if id(variable) not in weights]

    def _optimizers(self) -> list[Any]:
        return [self.optimizer]

    def reset(self) -> None:
        """Have the model trace its steps again, since its graphs may hold the former job's size."""
        self.model.train_function = self.model.test_function = None
