"""One parameter's gradient, and what the other ranks know of it.

The gradient of the whole batch is at all times the average of the ranks' `grad`, with None as zero.
An exchange replaces each rank's with that average. So one more exchange is never wrong.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._calls import check_compressor, with_compression
from .._errors import UsageError
from .._operations import Call, Kind, Op, Operation, start
from .._process_sets import ProcessSet
from . import _backward, _sparse, _tensors, _traps
from .compression import Compressor

SPARSE, DENSE = 1, 2  # If ranks differ, the larger counts.
KEPT, DROPPED, CHANGED = range(3)  # What the user has done with an average.


@dataclass(frozen=True)
class Policy:
    process_set: ProcessSet
    compression: Compressor
    sums: bool = False  # Each contribution then counts as often as there are ranks.
    predivide: float = 1.0
    sparse_as_dense: bool = False
    factors: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0)  # As a Call has them.

    def __post_init__(self) -> None:
        check_compressor(self.compression)


class _State:
    """A tensor as it was, as far as autograd's count of changes shows."""

    def __init__(self, tensor: torch.Tensor | None) -> None:
        self._tensor = None if tensor is None else weakref.ref(tensor)
        self._version = 0 if tensor is None else tensor._version

    def is_of(self, tensor: torch.Tensor | None) -> bool:
        return tensor is (self._tensor and self._tensor())

    def describes(self, tensor: torch.Tensor | None) -> bool:
        if tensor is None:
            return self._tensor is None
        return self.is_of(tensor) and tensor._version == self._version


@dataclass
class Flight:
    operation: Operation
    land: Callable[[], torch.Tensor]  # Waits, and returns the gradient.


class Gradient:
    """It lives as long as its parameter, so that it can serve ranks that still train that."""

    def __init__(self, parameter: torch.Tensor, serial: int, name: str, policy: Policy) -> None:
        self._parameter = weakref.ref(parameter)
        self.serial, self.name, self.policy = serial, name, policy
        self.priority = 0
        self.local = False  # It holds contributions that have not been sent.
        self.sent = False  # In the round that is open. Each gradient goes once in a round.
        self.current = False  # The ranks have agreed on it since the last step.
        self.late = False  # It came when this rank was past the place where others may edit it.
        self.attempt = 0  # That in which it was sent.
        self._sent_as = _State(None)
        self._flight: Flight | None = None
        self._agreed = _State(None)
        self._edit_before = KEPT
        self._guarded: _State | None = None
        self._added: torch.Tensor | None = None

    @property
    def parameter(self) -> torch.Tensor:
        parameter = self._parameter()
        if parameter is None:
            raise UsageError(f'Other ranks still train "{self.name}", but this one has deleted it.')
        return parameter

    @property
    def tensor(self) -> torch.Tensor | None:
        return _traps.own_gradient(self.parameter)

    @property
    def form(self) -> int:
        tensor = self.tensor
        is_sparse = tensor is not None and tensor.is_sparse and not self.policy.sparse_as_dense
        return SPARSE if is_sparse and not self.sent else DENSE

    @property
    def edit(self) -> int:
        """Of what the ranks agreed on in this step."""
        if self.local or self.sent:
            return self._edit_before
        if not self.current or self._parameter() is None:
            return KEPT
        if self._agreed.describes(tensor := self.tensor):
            return KEPT
        return CHANGED if tensor is not None and tensor.any() else DROPPED

    @property
    def suspect(self) -> bool:
        """Whether the user may have given it values of this rank's own."""
        if self.local or self.sent:
            return False
        return not self._agreed.describes(self.tensor) if self.current else self.tensor is not None

    @property
    def replaced(self) -> bool:
        """Whether the tensor that was sent is no longer the parameter's."""
        return self.sent and not self._sent_as.is_of(self.tensor)

    def before_adding(self, added: torch.Tensor) -> torch.Tensor | None:
        """Returns what autograd should add instead, if anything."""
        self._check_guard()
        self._edit_before = self.edit
        is_first = self.tensor is None
        self._added = added if self.policy.sums and not is_first else None
        if is_first and added.layout == torch.strided and _backward.shares_memory(added):
            return added.clone()
        return None

    def after_adding(self) -> None:
        self.local = True
        if self.policy.sums:
            self._count_for_all(self._added)
            self._added = None

    def _count_for_all(self, added: torch.Tensor | None) -> None:
        tensor, ranks = self.tensor, self.policy.process_set.size()
        with torch.no_grad():
            if tensor is not None and added is not None:
                tensor.add_(added, alpha=ranks - 1)
            elif tensor is not None:
                tensor.mul_(ranks)

    def review(self) -> None:
        """Catch up with what the user has done since the last backward pass."""
        tensor = self.tensor
        if tensor is None:
            self.local = False
        elif self.policy.sums and not (self.local or self.sent or self.current):
            self.local = not self._agreed.describes(tensor)
            if self.local:
                self._count_for_all(None)

    def guard(self) -> None:
        """From now on, a change would give another result than it would in one process."""
        self._guarded = _State(self.tensor)

    def _check_guard(self, zeroing_is_safe: bool = True) -> None:
        guarded, self._guarded, tensor = self._guarded, None, self.tensor
        if guarded is None or tensor is None or not guarded.is_of(tensor):
            return
        # Views of one buffer share their count of changes.
        if guarded.describes(tensor) or tensor._base is not None:
            return
        if zeroing_is_safe and not tensor.any():
            return
        raise UsageError(
            f'"{self.name}" was changed before it had been averaged, which had to wait for a rank '
            "that was in another operation, or for a backward pass that failed. Call the "
            "optimizer's synchronize() on every rank before you change gradients, and its "
            "zero_grad() to drop them."
        )

    def send(self, form: int, root_rank: int | None, attempt: int) -> None:
        """Start to average it, or to replace it with the root's."""
        parameter = self.parameter
        _traps.spring_values(parameter)
        self._check_guard()
        tensor = self.tensor
        name = f"{self.name}, attempt {attempt + 1}" if attempt else self.name
        if form == SPARSE:
            self._flight = self._send_sparse(tensor, name, root_rank)
        else:
            if tensor is None or tensor.layout != torch.strided:
                tensor = torch.zeros_like(parameter) if tensor is None else tensor.to_dense()
                parameter.grad = tensor
            self._flight = self._send_dense(tensor, name, root_rank)
        self.local, self.sent, self.attempt = False, True, attempt
        self._sent_as = _State(tensor)
        self.guard()

    def _send_dense(self, tensor: torch.Tensor, name: str, root_rank: int | None) -> Flight:
        policy, values = self.policy, tensor.data
        values = torch.view_as_real(values) if values.is_complex() else values
        call = Call(Kind.ALLREDUCE, policy.process_set, Op.AVERAGE, priority=self.priority)
        call, outer = with_compression(call, policy.compression)
        packed, context = outer.compress(values)
        if root_rank is not None:
            call = call._replace(kind=Kind.BROADCAST, root_rank=root_rank, codec=None)
        elif policy.predivide != 1:
            call = call._replace(prescale=1 / policy.predivide, postscale=policy.predivide)
        if call.codec is not None:
            call = call._replace(factors=policy.factors())
        operation = start(call, {name: _tensors.in_place(packed, name)})

        def land() -> torch.Tensor:
            result = outer.decompress(operation.wait()[0], context)
            if result is not values:
                _tensors.overwrite(values, result)
            return tensor

        return Flight(operation, land)

    def _send_sparse(self, tensor: torch.Tensor | None, name: str, root_rank: int | None) -> Flight:
        ranks = self.policy.process_set
        if tensor is None or root_rank not in (None, ranks.ranks[ranks.rank()]):
            rows = self.parameter.detach()[:0]
            indices = torch.empty(1, 0, dtype=torch.int64, device=rows.device)
            tensor = torch.sparse_coo_tensor(
                indices, rows, self.parameter.shape, check_invariants=False
            )
        op = Op.AVERAGE if root_rank is None else Op.SUM
        operation = _sparse.begin(tensor, name, op, ranks)
        return Flight(operation, lambda: operation.wait()[0])

    def receive(self) -> None:
        flight, self._flight, self.sent = self._flight, None, False
        if flight is not None:
            self._land(flight)
        if not self.local:
            self.agree()

    def _land(self, flight: Flight) -> None:
        still_wanted = self._sent_as.is_of(self.tensor)
        result = flight.land()
        self._check_guard(zeroing_is_safe=False)
        if still_wanted and result is not self.tensor:
            self.parameter.grad = result

    def recall(self) -> None:
        """Get the tensor back without waiting for any other rank to call anything."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        if flight.operation.withdraw():
            self.local, self.sent = True, False
        else:
            self._land(flight)

    def hand_over(self) -> Callable[[], torch.Tensor | None]:
        """Take the gradient off its parameter. Returns what waits for it."""
        flight, tensor = self._flight, self.tensor
        self._flight = self._guarded = self.parameter.grad = None
        self.sent = False
        return flight.land if flight is not None else lambda: tensor

    def agree(self) -> None:
        self.current, self._edit_before = True, KEPT
        self._agreed = _State(self.tensor)

    def expire(self) -> None:
        """A step has used it."""
        self.current, self.late, self._edit_before = False, False, KEPT
        self._agreed = _State(self.tensor)
