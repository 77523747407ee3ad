"""Broadcasts of variables: directly, as an op of a v1 graph, and as a session's hook."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._errors import UsageError
from .._job.process_sets import ProcessSet, global_process_set
from .._keras._internals import tf_variable
from .._keras.local_variables import without_local
from .._keras.variables import path_of
from .._ops.adapter import TensorGroup
from .._ops.operations import Call, Kind
from ._exchange import accept, exchange, unconverted
from ._requests import Request

_COUNT_HINT = (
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
    """Overwrite variables with the root's values. Ranks pair them by their order.

    Build the model and the optimizer on every rank first, and broadcast before the first step:

        optimizer.build(model.trainable_variables)
        bps.broadcast_variables(model.weights + optimizer.variables, root_rank=0)

    Args:
        variables: Variables of TensorFlow or Keras.
        root_rank: The rank whose values count, by its number in the whole job.
        scope: A prefix for the exchanges' names. It keeps concurrent broadcasts apart.
        process_set: The ranks that take part.

    Returns:
        In a graph, the op that broadcasts. Eagerly, None.

    Raises:
        UsageError: An item is not a variable, or the root is not in the process set.
        MismatchError: The ranks differ in the number of variables, or in a shape or a type.
    """
    variables = TensorGroup(variables)
    if wrong := [one for one in variables if not hasattr(one, "assign")]:
        raise UsageError(f"variables must be variables, and one is {type(wrong[0]).__name__}.")
    call = Call(Kind.BROADCAST, process_set, root_rank=root_rank)
    requests = [
        Request(call, f"{scope}Parameter.{index}", accept(one, name), f'Here it is "{name}".')
        for index, (one, name) in enumerate(zip(variables, map(path_of, variables), strict=True))
    ]
    count = Request(call, f"{scope}Parameters", tf.zeros([0, len(variables)]), _COUNT_HINT)
    with tf.control_dependencies([exchange([count])[0].tensor]):
        replies = exchange(requests)
    assignments = [
        tf_variable(variable).assign(reply.tensor)
        for variable, reply in zip(variables, replies, strict=True)
    ]
    return None if tf.executing_eagerly() else tf.group(assignments)


def broadcast_global_variables(root_rank: int) -> Any:
    """Return the op that broadcasts all global variables of a v1 graph, except local ones.

    Args:
        root_rank: The rank whose values count.

    Raises:
        UsageError: Eager execution is on, so there are no global variables.
    """
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise UsageError(
            "Only a v1 graph has global variables. Use broadcast_variables(model.weights + "
            "optimizer.variables, root_rank), or BroadcastGlobalVariablesCallback under fit()."
        )
    return broadcast_variables(without_local(tf.compat.v1.global_variables(), []), root_rank)


class _BeforeAllHooks:
    """Runs an op before any hook. It is a hack: a monitored session starts queue runners first."""

    def __init__(self, op: Any) -> None:
        self._op = op
        self._runners = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.QUEUE_RUNNERS)
        self._runners.append(self)

    def create_threads(self, session: Any, **_: Any) -> list[Any]:
        self.withdraw()
        session.run(self._op)
        return []

    def withdraw(self) -> None:
        """Leave the graph's collection, which could not be saved with this object in it."""
        if self in self._runners:
            self._runners.remove(self)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """A v1 session's hook that broadcasts all global variables once they have their values.

    It broadcasts before any other hook can read the global step. It does so again in its own turn,
    since an earlier hook may restore variables. So it may stand anywhere in the list of hooks.

    Args:
        root_rank: The rank whose values count.
        device: Has no effect.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank

    def begin(self) -> None:
        """Add the broadcast to the graph. The session calls this."""
        self._broadcast = broadcast_global_variables(self.root_rank)
        self._early = _BeforeAllHooks(self._broadcast)

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Run the broadcast. The session calls this."""
        self._early.withdraw()
        session.run(self._broadcast)
