"""Variables that each rank keeps to itself, such as its part of a table that is split by rank."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import UsageError
from ._internals import optimizer_state_of
from .library import is_tf_tensor, load_keras
from .variables import identity_of, innermost, is_variable, notes_of, path_of


def _mark_as_local(variable: Any) -> None:
    notes = notes_of(variable)
    if notes.table is not None:
        raise UsageError(
            f'Table "{notes.table.name}" cannot be a local variable, since all ranks share its '
            "rows. Use Keras's own Embedding for rows that each rank keeps to itself."
        )
    notes.is_local = True


class LocalVariables:
    """The local variables of one optimizer, tape or callback."""

    def __init__(self) -> None:
        self._registered: list[Any] = []
        self._layers: list[Any] = []
        self._traced: set[int] = set()  # The serials of variables whose gradients a graph sends.

    def add(self, variable: Any) -> None:
        """Keep this variable's gradient on this rank, and let its values differ between ranks.

        Raises:
            UsageError: It is no variable, it stands for a table, or a graph that sends its
                gradient has been traced.
        """
        if not is_variable(variable) and not is_tf_tensor(variable):
            raise UsageError(f"A local variable must be a variable, not {variable!r}.")
        if notes_of(variable).serial in self._traced:
            raise UsageError(
                f'A graph that sends the gradient of "{path_of(variable)}" has been traced. '
                "Register it as local before the first step."
            )
        _mark_as_local(variable)
        self._registered.append(variable)

    def add_layers(self, layers: Any) -> None:
        """Add the weights of one layer, of several or of None, also those that are made later."""
        for layer in layers if isinstance(layers, Iterable) else [layers] * (layers is not None):
            if not isinstance(layer, load_keras().layers.Layer):
                raise UsageError(f"local_layers must be Keras layers, and one is {layer!r}.")
            self._layers.append(layer)

    def mark(self) -> list[Any]:
        """Mark all as local in their notes, including the layers' new weights, and return them."""
        found = [*self._registered, *(one for layer in self._layers for one in layer.weights)]
        for variable in found:
            _mark_as_local(variable)
        return found

    def indices_in(self, variables: Sequence[Any], is_traced: bool) -> set[int]:
        """Return the indices of the local variables. The others' gradients are about to be sent."""
        own = {identity_of(variable) for variable in self.mark()}
        indices = {index for index, one in enumerate(variables) if own and identity_of(one) in own}
        if is_traced:
            sent = [one for i, one in enumerate(variables) if i not in indices and is_variable(one)]
            self._traced.update(notes_of(one).serial for one in sent)
        return indices


def _state_for(optimizer: Any, variable: Any) -> list[Any]:
    return list(filter(is_variable, optimizer_state_of(innermost(optimizer), variable)))


def without_local(variables: Sequence[Any], optimizers: Iterable[Any]) -> list[Any]:
    """Leave out the local variables, and what these optimizers keep for them."""
    local = [variable for variable in variables if notes_of(variable).is_local]
    state = [kept for one in optimizers for variable in local for kept in _state_for(one, variable)]
    left_out = {identity_of(variable) for variable in local + state}
    return [variable for variable in variables if identity_of(variable) not in left_out]
