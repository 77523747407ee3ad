"""Makes a trainer's parameters equal to the root's before the network uses them.

They are sent twice. An early copy is sent when the trainer is made. It serves a network that first
runs outside of autograd.record(), as a GAN's generator does. The real broadcast comes with the
first recorded pass, so that the root may read a checkpoint until then.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from .._errors import MismatchError
from .._job import basics
from .._job.components import Component
from .._job.process_sets import GroupState, group_state
from .._job.state import job
from .._ops.arrays import arrays
from .._ops.calls import Sum, trains_alone
from .._ops.objects import broadcast_object
from .._ops.operations import Call, Operation
from .._training.drift import Fingerprint
from . import _internals
from ._broadcast import broadcast_parameter
from ._drift import fingerprints
from ._hooks import hooks_of
from ._ndarrays import assign


class _Generations(Component):
    """Numbers this process's generations, over all of its jobs, and the trainers within each."""

    def __init__(self) -> None:
        self.current = 0
        self.trainer_serials: defaultdict[GroupState, Iterator[int]] = defaultdict(itertools.count)

    def close(self) -> None:
        self.current += 1
        self.trainer_serials.clear()


def _generation() -> int:
    """The generation's number. Unlike the generation itself, it can be pickled with a trainer."""
    return job.component(_Generations).current


class _EarlyCopy(NamedTuple):
    operation: Operation
    values: NDArray[Any]


class Replica:
    """One rank's parameters of one trainer, by the names under which they are sent."""

    def __init__(self, parameters: Mapping[str, Any], broadcast: Call, prefix: str) -> None:
        self._parameters, self._broadcast, self._prefix = parameters, broadcast, prefix
        self._made_in = _generation()
        self._broadcast_in: int | None = None
        self._confirmed_in: int | None = None
        self._copies: dict[str, _EarlyCopy] = {}
        self._unused: set[str] = set()  # Parameters that their early copies may yet overwrite.
        self._is_changed = False  # Whether a parameter has been written since its copy was sent.
        self._has_run = False  # Whether the network has run with weights that others may lack.
        self._ran_with: dict[str, Fingerprint] = {}
        self._reads = self._writes = 0
        serials = job.component(_Generations).trainer_serials
        serial = next(serials[group_state(broadcast.process_set)])
        for name, parameter in parameters.items():
            hooks = hooks_of(parameter)
            hooks.before_read = functools.partial(self._before_read, name)
            hooks.after_write = functools.partial(self._after_write, name)
            if not trains_alone(broadcast.process_set):
                hooks.when_initialised(functools.partial(self._send_copy, serial, name))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the early copies. Copying a network copies its trainer, and so this object."""
        return vars(self) | {"_copies": {}, "_unused": set()}

    def _is_root(self) -> bool:
        return basics.rank() == self._broadcast.root_rank

    def _send_copy(self, serial: int, name: str) -> None:
        """Start the early copy. Nobody waits for it, so a rank may run a network alone and exit."""
        if self._made_in != _generation() or not job.can_exchange:
            return
        array = self._parameters[name].list_data()[0]
        values = array.asnumpy() if self._is_root() else np.empty(array.shape, array.dtype)
        label = f"{self._prefix}Parameter.{name}, as trainer {serial} found it"
        operation, _ = arrays.begin(self._broadcast, label, [values], in_place=True)
        operation.pendings[0].stall_only_if_awaited()
        self._copies[name] = _EarlyCopy(operation, values)
        self._unused.add(name)

    def take_accesses(self) -> tuple[int, int]:
        """How often parameters have been read, and how often written, since the last call."""
        accesses = self._reads, self._writes
        self._reads = self._writes = 0
        return accesses

    def _after_write(self, name: str) -> None:
        self._writes += 1
        self._is_changed |= name in self._copies
        self._unused.discard(name)

    def _before_read(self, name: str) -> None:
        self._reads += 1
        if self._broadcast_in == _generation() or not job.can_exchange:
            return
        if mx.autograd.is_recording():
            self._broadcast_all()
        elif self._is_root():
            self._has_run |= self._is_changed
        else:
            self._has_run = True
            if name in self._unused and self._made_in == _generation():
                self._use_copy(name)

    def _use_copy(self, name: str) -> None:
        operation, values = self._copies[name]
        if operation.pendings[0].wait_unless_deadlocked():
            operation.wait()
            assign(self._parameters[name].list_data(), values)
            self._unused.discard(name)
        else:  # Another rank waits for something else, so this one runs the network by itself.
            self._unused.clear()

    def _trained(self) -> dict[str, Any]:
        return {
            name: parameter.list_data()[0]
            for name, parameter in self._parameters.items()
            if parameter.grad_req != "null" and _internals.has_values(parameter)
        }

    def _broadcast_all(self) -> None:
        is_again, self._broadcast_in = self._broadcast_in is not None, _generation()
        if trains_alone(self._broadcast.process_set):
            return
        has_run, self._has_run = self._has_run or is_again, False
        self._ran_with = fingerprints(self._trained()) if has_run else {}
        for name, parameter in self._parameters.items():
            broadcast_parameter(self._broadcast, f"{self._prefix}Parameter.{name}", parameter)

    def drop_copies(self) -> None:
        """Free the early copies that have arrived. The core may still be writing the others."""
        for name, copy in list(self._copies.items()):
            if copy.operation.pendings[0].poll():
                del self._copies[name]
                self._unused.discard(name)

    def is_confirmed(self) -> bool:
        return self._confirmed_in == _generation()

    def confirm(self, steps: int) -> int:
        """Raise MismatchError on all ranks if the broadcast has come too late.

        The trainer calls this in a generation's first step. It takes the number of steps that this
        rank has taken, and returns the root's.
        """
        self._confirmed_in = _generation()
        if self._broadcast_in != _generation():  # The pass has used arrays that were taken earlier.
            self._has_run = True
            self._broadcast_all()
        root, ranks = self._broadcast.root_rank, self._broadcast.process_set
        name = f"{self._prefix}the first step"
        root_steps, root_ran_with = broadcast_object((steps, self._ran_with), root, name, ranks)
        differs = any(
            abs(own.value - root_ran_with[key].value) > own.tolerance
            for key, own in self._ran_with.items()
            if key in root_ran_with
        )
        own = np.array([steps > root_steps, differs], np.int32)
        ahead, differing = arrays.allreduce(own, name=name, op=Sum, process_set=ranks)
        if ahead:
            raise MismatchError(
                f"The trainer's root, rank {root}, has taken fewer steps than another rank, whose "
                "weights it has overwritten. In resume(), give that rank to a worker that has "
                "trained, or make a new trainer on every rank."
            )
        if differing:
            raise MismatchError(
                f"The network ran with other weights than rank {root}'s on {differing} of the "
                "ranks, before the trainer could broadcast them. Call broadcast_parameters() on "
                "every rank after loading or changing the weights, and before running the network. "
                "If the ranks are meant to differ, give the trainer ranks_may_differ=True."
            )
        return int(root_steps)
