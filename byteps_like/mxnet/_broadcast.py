"""Gives every rank the root's parameters, even deferred ones, and its optimizer's state."""

from __future__ import annotations

import pickle
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx

from .._job.basics import rank
from .._job.process_sets import ProcessSet, global_process_set
from .._ops.names import by_name, without_serials
from .._ops.objects import broadcast_object
from .._ops.operations import Call, Kind
from . import _internals
from ._hooks import hooks_of
from ._ndarrays import copy, overwrite

_SERIAL = re.compile(r"(\d+)(?=_)")
# An optimizer's attributes that go by the parameters' indices, which may differ between ranks.
_BY_INDEX = {"param_dict", "idx2name", "lr_mult", "wd_mult", *_internals.UPDATE_COUNT_ATTRIBUTES}


class _OptimizerState(NamedTuple):
    """What the root sends of its optimizer."""

    settings: dict[str, Any]
    states: dict[str, Any]  # By the parameters' names.
    update_counts: dict[str, int]  # Likewise.


def stable_names(names: Sequence[str]) -> list[str]:
    """Names that all ranks agree on, even if one rank's `dense3` is another's `dense5`."""
    return without_serials(names, _SERIAL)


def names_by_index(optimizer: Any) -> dict[Any, str]:
    """The parameters' names. Gluon's indices follow the sorted names, and may differ by rank."""
    known = {index: one.name for index, one in optimizer.param_dict.items()} or optimizer.idx2name
    return dict(zip(known, stable_names(list(known.values())), strict=True))


def broadcast_states(updaters: Sequence[Any], name: str, call: Call) -> None:
    """Give every rank's optimizer the root's state, and its settings if it has any state."""
    optimizer, own = updaters[0].optimizer, None
    names = names_by_index(optimizer)
    if rank() == call.root_rank and updaters[0].states:
        counts = _internals.update_counts_of(optimizer)
        own = _OptimizerState(
            settings={key: value for key, value in vars(optimizer).items() if key not in _BY_INDEX},
            states={names[index]: state for index, state in updaters[0].states.items()},
            update_counts={names[index]: count for index, count in counts.items()},
        )
    of_root = broadcast_object(own, call.root_rank, name, call.process_set)
    if rank() == call.root_rank:
        return
    for counts in _internals.all_update_counts_of(optimizer):
        counts.clear()
    if of_root is None:
        optimizer.num_update = optimizer.begin_num_update
        for updater in updaters:
            updater.set_states(pickle.dumps({}))
        return
    indices = {stable_name: index for index, stable_name in names.items()}
    states = {indices[key]: state for key, state in of_root.states.items()}
    counts = {indices[key]: count for key, count in of_root.update_counts.items()}
    vars(optimizer).update(of_root.settings)
    for updater in updaters:
        updater.set_states(pickle.dumps(states))
    for context in next(iter(optimizer.param_dict.values())).list_ctx():
        _internals.update_counts_of(optimizer, context.device_id).update(counts)


def broadcast_parameter(call: Call, name: str, parameter: Any) -> None:
    """Broadcast an array or a parameter. A deferred one goes as soon as it has values."""
    if not isinstance(parameter, mx.gluon.Parameter):
        overwrite(call, name, parameter)
        return
    hooks = hooks_of(parameter)

    def send() -> None:
        first, *others = parameter.list_data()
        # The root sends a copy, so that it can run on alone, for example to print a summary.
        overwrite(call, name, copy(first, name) if rank() == call.root_rank else first)
        with mx.autograd.pause():
            for other in others:
                first.copyto(other)
        hooks.after_write()

    hooks.when_initialised(send)


def broadcast_parameters(
    params: Any,
    root_rank: int = 0,
    prefix: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite parameters with the root's values. It returns at once, as MXNet's operations do.

    A `DistributedTrainer` broadcasts by itself. Call this with a `DistributedOptimizer`, or after
    only the root has loaded weights. A deferred parameter is sent as soon as it has values.

        bps.broadcast_parameters(net.collect_params(), root_rank=0)

    Args:
        params: A dict of NDArrays or of Gluon's parameters. Ranks pair them by name.
        root_rank: The rank whose values count, by its number in the whole job.
        prefix: A prefix for the exchanges' names. It keeps the parameters of two networks apart.
        process_set: The ranks that take part.

    Raises:
        UsageError: An argument is invalid. Errors of the exchange come when the result is read.
    """
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    named = by_name(params, "")
    for name, parameter in zip(stable_names(list(named)), named.values(), strict=True):
        broadcast_parameter(call, f"{prefix or ''}Parameter.{name}", parameter)
