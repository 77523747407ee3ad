"""What Keras on PyTorch and on JAX share: a step that exchanges all gradients in one call."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from ..._errors import UsageError
from ..._job.process_sets import ProcessSet
from ..._keras import optimizers
from ..._keras.local_variables import LocalVariables
from ..._keras.variables import is_variable, names_of, notes_of
from ..._ops import named_tensors
from ..._ops.adapter import TensorGroup
from ..._ops.arrays import arrays
from ..._ops.calls import gradient_call, is_lossy
from ..._ops.collectives import Collectives
from ..._ops.operations import Call, Kind
from ..._training import asynchronous, drift
from ..._training.blocking_step import BlockingStep, Exceptions
from .interface import Backend

HOW_TO_BROADCAST = (
    "fit() needs BroadcastGlobalVariablesCallback(0). In a loop of your own, build the model and "
    "the optimizer, and call broadcast_variables(model.weights + optimizer.variables, 0) before "
    "the first step. After that, every rank must change its weights and its learning rate alike."
)


class _Step:
    """A wrapped optimizer's step. `optimizers.Step` describes its members."""

    def __init__(
        self, backend: BlockingBackend, optimizer: Any, new_step: Callable[[], BlockingStep]
    ) -> None:
        first = new_step()  # It checks the arguments.
        self.ranks, self.compares_ranks = first.ranks, first.compares
        self.local, self.is_used = LocalVariables(), False
        self._backend, self._optimizer, self._new_step = backend, optimizer, new_step
        # Each list of variables has its own names, totals and counts. The key has their serials.
        self._lists: dict[tuple[int, ...], tuple[list[str], BlockingStep]] = {}

    def _names_and_step(self, variables: Sequence[Any]) -> tuple[list[str], BlockingStep]:
        if (serials := tuple(notes_of(one).serial for one in variables)) not in self._lists:
            self._lists[serials] = names_of(variables), self._new_step()
        return self._lists[serials]

    def add_gradients(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        self.is_used, backend = True, self._backend
        local = self.local.indices_in(variables, is_traced=backend.is_tracing())
        names, step = self._names_and_step(variables)
        named = dict(zip(names, variables, strict=True))
        own = dict(zip(names, gradients, strict=True))
        exceptions = Exceptions(
            absent={name for name, gradient in own.items() if gradient is None},
            local={names[index] for index in local},
            ranges={name for name, variable in named.items() if variable.overwrite_with_gradient},
        )
        # A script may list all of a model's variables, though moving statistics differ by rank.
        shared = {
            name: variable
            for name, variable in named.items()
            if name not in exceptions.local and (variable.trainable or own[name] is not None)
        }
        for variable in shared.values():
            notes_of(variable).last_check = step.counter, self.ranks
        backend.compare_if_due(step, shared, self._optimizer)
        factors = (0.0, 0.0)
        if is_lossy(step.compression):
            factors = backend.learning_rate(self._optimizer), optimizers.loss_scale()
        is_due, combined = backend.combine(step, own, named, exceptions, factors)
        return is_due, [combined.get(name) for name in names]

    def update(
        self,
        is_due: Any,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        plain_update: Callable[[], Any],
    ) -> Any:
        return plain_update() if is_due else None


class BlockingBackend(Backend):
    """A back end whose variables are all Keras's own, and whose fit() builds them all at first."""

    collectives: Collectives[Any]  # For the tensors that `combine` gives to a BlockingStep.

    @staticmethod
    @abc.abstractmethod
    def hide_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
        """Keep the framework's compiler from rewriting a function."""

    @abc.abstractmethod
    def is_tracing(self) -> bool:
        """Whether the step is being recorded, and will later run without Python."""

    @abc.abstractmethod
    def compare_if_due(self, step: BlockingStep, weights: dict[str, Any], optimizer: Any) -> None:
        """Count a step, and now and then compare these variables and the learning rate."""

    @abc.abstractmethod
    def combine(
        self,
        step: BlockingStep,
        gradients: dict[str, Any],
        variables: dict[str, Any],
        exceptions: Exceptions,
        lr_and_loss_scale: tuple[Any, Any],
    ) -> tuple[Any, dict[str, Any]]:
        """Return whether an update is due, and if so those combined gradients that exist."""

    def distribute(self, optimizer: Any, **options: Any) -> None:
        asynchronous.refuse(f"Keras on {keras.backend.backend()}")
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise UsageError(f"optimizer must be a Keras optimizer, not {optimizer!r}.")
        ranks = options["process_set"]
        call = gradient_call(options["op"], options["gradient_predivide_factor"], ranks)
        options["process_set"] = repr(ranks)
        if optimizers.is_wrapped_with(optimizer, options):
            return
        new_step = functools.partial(
            BlockingStep,
            self.collectives,
            call,
            options["compression"],
            options["name"],
            passes=options["backward_passes_per_step"],
            averages_passes=options["average_aggregated_gradients"],
            scales_local=options["scale_local_gradients"],
            compares=not options["ranks_may_differ"],
        )
        step = _Step(self, optimizer, new_step)
        optimizers.distribute(optimizer, step, self.hide_from_compiler)
        optimizers.mark_as_wrapped(optimizer, options, step.local.add)

    def is_tensor(self, value: Any) -> bool:
        return bool(keras.ops.is_tensor(value)) or isinstance(value, keras.Variable)

    def to_tensor(self, value: Any) -> Any:
        return keras.ops.convert_to_tensor(value)

    def to_numpy(self, value: Any) -> NDArray[Any]:
        return np.array(keras.ops.convert_to_numpy(self.to_tensor(value)))

    def snapshot_of(self, variable: Any) -> Any:
        return keras.ops.copy(keras.ops.stop_gradient(self.to_tensor(variable)))

    def learning_rate(self, optimizer: Any) -> Any:
        return self.to_tensor(optimizer.learning_rate)

    def broadcast_variables(
        self, variables: Iterable[Any], root_rank: int, scope: str, ranks: ProcessSet
    ) -> None:
        named = {f"{scope}Parameter.{i}": one for i, one in enumerate(TensorGroup(variables))}
        if wrong := [one for one in named.values() if not is_variable(one)]:
            raise UsageError(f"variables must be variables, and one is {type(wrong[0]).__name__}.")
        values = {name: self.to_numpy(variable) for name, variable in named.items()}
        named_tensors.agree(f"{scope}Parameters", ranks, values)
        call = Call(Kind.BROADCAST, ranks, root_rank=root_rank)
        for name, value in named_tensors.exchange(arrays, call, values).items():
            named[name].assign(value)

    def compare(
        self, weights: Sequence[Any], rates: Sequence[Any], ranks: ProcessSet, name: str, fix: str
    ) -> None:
        shared = [weight for weight in weights if not notes_of(weight).is_local]
        values = dict(zip(names_of(shared), map(self.to_numpy, shared), strict=True))
        named_rates = drift.name_rates([float(self.to_numpy(rate)) for rate in rates])
        if values:
            drift.compare(drift.fingerprints_of(values, 0), named_rates, ranks, name, fix)
