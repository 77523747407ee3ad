"""Turns this rank's gradients into those of all ranks' batches together."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ..._errors import UsageError
from ..._job.components import Component
from ..._job.process_sets import GroupState, group_state
from ..._job.state import job
from ..._keras.local_variables import LocalVariables
from ..._keras.variables import is_variable, names_of, notes_of, path_of
from ..._ops.calls import check_compressor, is_elementwise
from ..._ops.codecs import Codec
from ..._ops.operations import Call, Kind, Op
from .. import _internals
from .._exchange import accept, exchange
from .._graph import graphs
from .._requests import Gate, Request
from .._sums import Term, combine
from ..compression import Compressor
from .agreement import Layout, add_agreement, agree_eagerly, agree_in_xla, layout_of
from .buckets import combine_in_buckets
from .readiness import Readiness, readiness_of

# An attribute of a combined gradient. It tells over which ranks and by which op it was combined.
_COMBINED = "_byteps_like_combined"


def _accepted(gradient: Any, name: str) -> Any:
    """A script may hand an optimizer anything that converts to a tensor."""
    is_dense = gradient is not None and not isinstance(gradient, tf.IndexedSlices)
    return accept(gradient, name) if is_dense else gradient


def _marked_tensor(gradient: Any) -> Any:
    """The tensor that carries `_COMBINED`. For rows it is the indices, which clipping keeps."""
    return gradient.indices if isinstance(gradient, tf.IndexedSlices) else gradient


class _Senders(Component):
    """For each gradient's name, the thread that sends it and the serial of its variable."""

    def __init__(self) -> None:
        self._by_name: dict[tuple[GroupState, str], tuple[threading.Thread, int]] = {}
        self._lock = threading.Lock()

    def claim(self, group: GroupState, names: Sequence[str], variables: Sequence[Any]) -> None:
        """Raise UsageError if another thread has sent another variable under one of the names.

        Threads run in a different order on each rank, so only names can pair their gradients.
        """
        if tf.distribute.has_strategy():  # A strategy starts a thread for each call, and waits.
            return
        thread = threading.current_thread()
        with self._lock:
            for name, variable in zip(names, variables, strict=True):
                serial = notes_of(variable).serial
                former_thread, former_serial = self._by_name.get((group, name), (thread, serial))
                if former_thread is not thread and (
                    former_serial != serial or not is_variable(variable)
                ):
                    raise UsageError(
                        f'Two threads send the gradients of different variables as "{name}", so '
                        "the ranks could pair them up wrongly. Give each DistributedOptimizer or "
                        "DistributedGradientTape a name=... of its own."
                    )
                self._by_name[group, name] = thread, serial


@dataclass(frozen=True, kw_only=True)
class Averager:
    """Combines the gradients of one optimizer or tape over the ranks.

    Attributes:
        call: The ranks, the op and the scale factors.
        name: The prefix of the gradients' names.
        merges_rows: Whether rows with the same id are added up, or else all rows are gathered.
        scales_local: Whether a local variable's gradient is divided by the number of ranks.
        factors: Returns the learning rate and the loss scale for a compressor. 0 means unknown.
        differentiable: Whether the results have gradients in turn.
        local: The variables whose gradients are not sent.
    """

    call: Call
    compression: Compressor
    sparse_as_dense: bool
    name: str | None
    merges_rows: bool
    scales_local: bool
    factors: Callable[[], Any] = lambda: (0.0, 0.0)
    differentiable: bool = False
    local: LocalVariables = field(default_factory=LocalVariables)

    def __post_init__(self) -> None:
        check_compressor(self.compression)

    def __call__(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Return the combined gradients. One that another wrapper has combined is not sent."""
        for gradient, variable in zip(gradients, variables, strict=True):
            if isinstance(gradient, tf.IndexedSlices) and (table := notes_of(variable).table):
                table.refuse_plain_step()
        results = self.densify_if_asked(gradients, variables)
        local = self._local_indices(variables)
        if graphs.trains_alone(self.call.process_set, self.compression):
            return results
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise UsageError(
                "A tf.distribute strategy with several replicas is active. Drop it, and start one "
                "rank for each device."
            )
        group = group_state(self.call.process_set)
        fresh = [index for index, one in enumerate(results) if not self._is_combined(one, group)]
        sent = [index for index in fresh if index not in local]
        averages = self._average([results[i] for i in sent], [variables[i] for i in sent])
        for index, average in zip(sent, averages, strict=True):
            results[index] = average
        for index in fresh:
            if results[index] is not None:
                if index in local:
                    results[index] = self._local_share(results[index])
                setattr(_marked_tensor(results[index]), _COMBINED, (group, self.call.op))
        return results

    def densify_if_asked(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Under XLA, rows that are sent become whole tensors too, if that changes no result."""
        chosen = {i for i, one in enumerate(gradients) if isinstance(one, tf.IndexedSlices)}
        if chosen and not self.sparse_as_dense:
            is_alone = graphs.trains_alone(self.call.process_set, self.compression)
            if is_alone or not _internals.is_in_xla_function():
                return list(gradients)
            chosen -= self._local_indices(variables)
            if chosen and not self.merges_rows:
                raise UsageError(
                    "XLA cannot know the shape of a gradient that is an IndexedSlices, since each "
                    "rank has rows of its own. Give the wrapper sparse_as_dense=True, or set "
                    "jit_compile=False."
                )
        return [
            tf.convert_to_tensor(one) if i in chosen else one for i, one in enumerate(gradients)
        ]

    def refuse_to_combine_twice(
        self, gradients: Sequence[Any], variables: Sequence[Any], are_accumulated: bool
    ) -> None:
        """Raise UsageError if an optimizer would spoil gradients that a tape has combined.

        If the script has changed such gradients, the optimizer must send them again. Averaging an
        average changes nothing. But a sum would grow, gathered rows would be repeated, and a local
        gradient would shrink.
        """
        if graphs.trains_alone(self.call.process_set, self.compression):
            return
        group = group_state(self.call.process_set)
        local = self._local_indices(variables) if self.scales_local else set()
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            notes = notes_of(variable)
            is_from_tape, notes.combined_by_tape = notes.combined_by_tape is group, None
            if not is_from_tape or gradient is None:
                continue
            if self._is_combined(gradient, group) and not are_accumulated:
                continue
            repeats_rows = isinstance(gradient, tf.IndexedSlices) and not self.merges_rows
            if self.call.op == Op.SUM or repeats_rows or index in local:
                raise UsageError(
                    f'A DistributedGradientTape has combined the gradient of "{path_of(variable)}" '
                    "already, and this DistributedOptimizer would change it by doing so again. "
                    "Wrap only the tape, or only the optimizer."
                )

    def _local_indices(self, variables: Sequence[Any]) -> set[int]:
        return self.local.indices_in(variables, is_traced=not tf.executing_eagerly())

    def _is_combined(self, gradient: Any, group: GroupState) -> bool:
        over, op = getattr(_marked_tensor(gradient), _COMBINED, (None, None))
        return over is group and self.call.op in (op, Op.AVERAGE)

    def _local_share(self, gradient: Any) -> Any:
        """Scale a local gradient, since one rank's loss counts 1 / size in the mean loss.

        The result is always a new tensor, so that marking it leaves the script's tensor unmarked.
        """
        if not self.scales_local:
            return tf.identity(gradient)
        ranks = self.call.process_set
        size = ranks.size()
        if not tf.executing_eagerly() and graphs.may_change_size(ranks):
            size = graphs.number_from_python(ranks.size)
        if isinstance(gradient, tf.IndexedSlices):
            values = gradient.values / tf.cast(size, gradient.dtype)
            return tf.IndexedSlices(values, tf.identity(gradient.indices), gradient.dense_shape)
        return gradient / tf.cast(size, gradient.dtype)

    def _average(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        if not variables:
            return []
        prefix, names = f"{self.name or 'Gradient'}.", names_of(variables)
        group = group_state(self.call.process_set)
        senders = job.generation.component(_Senders)
        senders.claim(group, [prefix + name for name in names], variables)
        if isinstance(self.compression, Codec):
            owner = frozenset(notes_of(one).serial for one in variables if is_variable(one))
            prefix += self.compression._prefix_for(owner)
        names = [prefix + name for name in names]
        gradients = list(map(_accepted, gradients, names))
        may_join = is_elementwise(self.compression)
        layouts = [
            layout_of(gradient, variable, name, may_join)
            for gradient, variable, name in zip(gradients, variables, names, strict=True)
        ]
        ranks, gate, readiness = self.call.process_set, None, [Readiness()] * len(gradients)
        if tf.executing_eagerly():
            gradients = agree_eagerly(gradients, variables, layouts, ranks, self.merges_rows)
        elif _internals.is_in_xla_function():
            agree_in_xla(gradients, layouts, ranks)
        else:
            readiness = readiness_of(gradients)
            gate = add_agreement(gradients, layouts, readiness, ranks, self.merges_rows)
        return self._exchange(gradients, variables, layouts, readiness, gate)

    def _exchange(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        layouts: Sequence[Layout],
        readiness: Sequence[Readiness],
        gate: Gate | None,
    ) -> list[Any]:
        """Combine the gradients that are not None. In a graph they wait behind the `gate`."""
        common = self.call
        if isinstance(self.compression, Codec):
            common = common._replace(lr_and_loss_scale=self.factors())
        terms = {}
        for index, gradient in enumerate(gradients):
            call = common._replace(priority=-index)
            if getattr(variables[index], "overwrite_with_gradient", False):  # A float8 range.
                call = Call(Kind.ALLREDUCE, call.process_set, Op.MAX)
            if gradient is not None:
                terms[index] = Term(call, layouts[index].name, gradient)
        if gate is not None and not terms:  # Something must wait, or an error would go unnoticed.
            exchange([Request(self.call, min(layouts).name, tf.zeros([0]), gate=gate)])

        def send(buckets: list[Term]) -> list[Any]:
            return combine(buckets, self.compression, self.differentiable, self.merges_rows, gate)

        shapes = [layouts[index].shape for index in terms]
        depths = [readiness[index].depth for index in terms]
        combined = combine_in_buckets(list(terms.values()), shapes, depths, send)
        results = dict(zip(terms, combined, strict=True))
        return [results.get(index) for index in range(len(gradients))]
