"""Gives every rank the root's variables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._collectives import Several
from .._errors import UsageError
from .._operations import Call, Kind
from .._process_sets import ProcessSet, global_process_set
from ._exchange import Request, accept, exchange, unconverted
from ._variables import path_of, plain

_OTHER_NUMBER = (
    "The second length is the number of variables. Build the model and the optimizer on every "
    "rank before the broadcast."
)


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    scope: str = "",
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Overwrite variables with the root's, by their order. In a graph, return the op that does."""
    variables = Several(variables)
    if strangers := [one for one in variables if not hasattr(one, "assign")]:
        raise UsageError(f"variables must be variables, and one is {type(strangers[0]).__name__}.")
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    requests = [
        Request(call, f"{scope}Parameter.{index}", accept(one, name), f'Here it is "{name}".')
        for index, (one, name) in enumerate(zip(variables, map(path_of, variables), strict=True))
    ]
    count = Request(call, f"{scope}Parameters", tf.zeros([0, len(variables)]), _OTHER_NUMBER)
    with tf.control_dependencies([exchange([count])[0].tensor]):
        replies = exchange(requests)
    assignments = [
        plain(variable).assign(reply.tensor)
        for variable, reply in zip(variables, replies, strict=True)
    ]
    return None if tf.executing_eagerly() else tf.group(assignments)


def broadcast_global_variables(root_rank: int) -> Any:
    """Return the op that broadcasts all global variables of a v1 graph."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise UsageError(
            "Only a v1 graph has global variables. Use broadcast_variables(model.weights + "
            "optimizer.variables, root_rank), or BroadcastGlobalVariablesCallback under fit()."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts all global variables once a session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank

    def begin(self) -> None:
        self._broadcast = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._broadcast)
