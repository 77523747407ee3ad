"""A process group whose calls the core carries out."""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from ..._errors import Error, MismatchError, UsageError
from ..._job.components import Component
from ..._job.process_sets import in_this_order
from ..._job.state import job
from ..._native import core
from ..._ops.operations import Call, Exchange, Kind, Operation, start
from .. import _internals
from .._local_stage import routing
from .._local_stage.routing import Submitted
from .._transfer import dense, sparse
from . import BACKEND, lifetime, monitored_barrier
from .guard import Guard
from .messages import Messages, QueuedReceive, Tag
from .operands import (
    check_lengths,
    check_multiple,
    check_same_dtype,
    concatenated,
    flat,
    only_item,
    reduction,
    summable,
)
from .trainers import leave_if_in_ray_train
from .work import InFlight, Work, allow_to_wait, not_compiled

Tensor = torch.Tensor
Finish = Callable[[list[Any]], None]
_ProcessGroup: Any = dist.ProcessGroup  # Its stubs describe the callers' side, with many overloads.

_Begun = TypeVar("_Begun")


class _Purpose(enum.Enum):
    COLLECTIVE = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()


class _Groups(Component):
    """What all groups of this process share."""

    def __init__(self) -> None:
        self.living: weakref.WeakSet[Group] = weakref.WeakSet()
        self._last_pass = _internals.NO_PASS

    def announce_new_pass(self) -> None:
        """Tell the core of a new step, at the first call from each backward pass.

        DDP's buckets have no names and often equal shapes, so the core cannot count steps itself.
        """
        if (number := _internals.current_pass()) not in (_internals.NO_PASS, self._last_pass):
            self._last_pass = number
            job.node.announce_step()


def _seconds(timeout: timedelta | None) -> float | None:
    """PyTorch writes 0 for no timeout, and a negative one for one that is not set."""
    return None if timeout is None or timeout <= timedelta() else timeout.total_seconds()


def _conclude_all(works: list[Work]) -> None:
    for work in works:
        with suppress(MismatchError):  # That is for its own wait() to raise.
            work.conclude()


@_internals.with_private_names(_internals.GROUP_MEMBERS)
class Group(_ProcessGroup):
    """A process group of this backend. Its public methods are those that PyTorch calls.

    Collectives are matched by their order, and messages by their ranks, tag and order. A rank in
    an argument is a number within the group.

    Args:
        rank: This process's number in the group.
        ranks: The members' numbers in the job, in the group's order.
        name: PyTorch's name for the group, which is the same on all members.
        timeout: How long a call waits for the other ranks to make theirs.
    """

    def __init__(self, rank: int, ranks: list[int], name: str, timeout: timedelta) -> None:
        super().__init__(rank, len(ranks))
        self._ranks, self._set = ranks, in_this_order(ranks)
        self._name, self._description = name, ""
        # A script that has not chosen a timeout gets this package's own limits.
        self._timeout = None if timeout == default_pg_timeout else _seconds(timeout)
        self._messages = Messages(name, ranks, rank)
        self._lock = threading.Lock()
        self._calls = 0
        self._buckets = 0  # Those of the script's present backward pass.
        self._unfinished: dict[Work, _Purpose] = {}
        self._sweep_at = 1  # With this many unfinished calls, the next looks for ended ones.
        self._failure: Error | None = None
        self._all_groups = job.component(_Groups)
        self._all_groups.living.add(self)

    # PyTorch asks a group's C++ backend for these, and this one has none.
    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    @property
    def device_types(self) -> list[torch.device]:
        """PyTorch's compiler takes only a group of one type of device, and that must be a GPU."""
        on_gpu = [torch.device("cuda")]
        return on_gpu if _internals.current_compilation() else [torch.device("cpu"), *on_gpu]

    def backend_for(self, device: torch.device) -> Any:
        return SimpleNamespace(
            name=self.getBackendName, supports_splitting=False, supports_coalescing=False
        )

    def set_timeout(self, timeout: timedelta) -> None:
        """Change the timeout of the calls that are made from now on."""
        self._timeout = _seconds(timeout)

    def shutdown(self) -> None:
        """Cancel the posted receives, which would take messages of a later group of this name."""
        self._cancel(self._unfinished_for(_Purpose.RECEIVE), "destroyed")
        if self is dist.group.WORLD:
            leave_if_in_ray_train()

    def abort(self) -> None:
        """Cancel all calls that the other ranks have not matched yet."""
        self._cancel(list(self._unfinished), "aborted")

    def _cancel(self, works: list[Work], what_happened: str) -> None:
        self._failure = UsageError(f"Process group {self._name} was {what_happened}.")
        for work in works:
            work.cancel(self._failure)

    def _unfinished_for(self, purpose: _Purpose) -> list[Work]:
        return [work for work, each in list(self._unfinished.items()) if each is purpose]

    def _timeout_of(self, opts: Any) -> float | None:
        """The call's own timeout in seconds, or else the group's."""
        own = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None)
        return _seconds(own) or self._timeout

    def _check_usable(self) -> None:
        """Once a call has been given up, the ranks' later calls might not belong together."""
        if self._failure is not None:
            raise UsageError(
                f"Process group {self._name} takes no more calls, so make a new group. "
                f"The cause: {self._failure}"
            )

    def _track(
        self,
        purpose: _Purpose,
        operation: InFlight,
        outputs: Sequence[Tensor],
        finish: Finish | None,
        timeout: float | None,
    ) -> Work:
        """Make a call's Work. A Work that nobody waits for is finished here, some calls later."""
        if len(self._unfinished) >= self._sweep_at:
            for earlier in list(self._unfinished):
                earlier.is_completed()
            self._sweep_at = 2 * len(self._unfinished) + 1
        work = Work(self._on_ended, operation, outputs, finish, timeout)
        self._unfinished[work] = purpose
        return work

    def _on_ended(self, work: Work, cancellation: Error | None) -> None:
        self._failure = self._failure or cancellation
        if not lifetime.is_needed_by_cpp(work):
            self._unfinished.pop(work, None)

    def _work(
        self,
        operation: Submitted,
        opts: Any,
        outputs: Sequence[Tensor],
        finish: Finish | None = None,
    ) -> Work:
        """Make the Work of a collective, whose timeout counts from now."""
        timeout = self._timeout_of(opts)
        allow_to_wait(operation, timeout)
        work = self._track(_Purpose.COLLECTIVE, operation, outputs, finish, timeout)
        work.start_timer()
        return work

    def _start_numbered(self, begin: Callable[[str], _Begun]) -> _Begun:
        """Call `begin` with the name of the group's next call. A refused call takes no number."""
        self._check_usable()
        self._all_groups.announce_new_pass()
        with self._lock:
            name = f"call {self._calls} of process group {self._name}"
            operation = self._in_order(lambda: begin(name))
            self._calls += 1
        return operation

    def _label_if_bucket(self, tensor: Tensor) -> str:
        """A name for reports, if the tensor holds gradients. DDP sends its buckets in order."""
        # DDP's map of the parameters that were used holds integers.
        if not _internals.is_accumulating_gradient() or not tensor.is_floating_point():
            return ""
        index, self._buckets = self._buckets, self._buckets + 1
        _internals.at_end_of_pass(self._forget_buckets)
        return f"gradient bucket {index}" + f" in process group {self._name}" * (self._name != "0")

    def _forget_buckets(self) -> None:
        self._buckets = 0

    def _in_order(self, begin: Callable[[], _Begun]) -> _Begun:
        """Call `begin`. If the core refuses, finish the earlier calls and try once more.

        An earlier call that nobody has waited for may still hold this call's memory, as happens in
        DDP's join(). The two then take effect in their order. Any other refusal comes again.
        """
        try:
            return begin()
        except UsageError:
            _conclude_all(self._unfinished_for(_Purpose.COLLECTIVE))
            for group in list(self._all_groups.living):
                group._conclude_ended()
            return begin()

    def _conclude_ended(self) -> None:
        for work in list(self._unfinished):
            work.exception()

    def _start(
        self,
        kind: Kind,
        exchange: Callable[..., Exchange],
        operands: Sequence[tuple[Any, ...]],
        **details: Any,
    ) -> Operation:
        """Start a collective. An operand is a tensor and what `exchange` takes after the name."""

        def begin(name: str) -> Operation:
            names = [name, *(f"{name}, tensor {i}" for i in range(1, len(operands)))]
            pairs = zip(names, operands, strict=False)
            exchanges = {name: exchange(first, name, *rest) for name, (first, *rest) in pairs}
            return start(self._call(kind, details), exchanges)

        return self._start_numbered(begin)

    def _start_in_place(self, kind: Kind, tensor: Tensor, **details: Any) -> Submitted:
        """Start a collective that overwrites one tensor. It may pass the local stage."""
        call = self._call(kind, details)
        return self._start_numbered(lambda name: routing.start_in_place(call, name, tensor))

    def _call(self, kind: Kind, details: dict[str, Any]) -> Call:
        return Call(kind, self._set, has_numbered_name=True, **details)

    def _into_tensors(
        self,
        kind: Kind,
        pairs: Sequence[tuple[Tensor, Tensor]],
        lengths: Any,
        opts: Any,
        **details: Any,
    ) -> Work:
        """Start a collective on pairs of an input and its output.

        `lengths(output)` gives the number of elements that each rank must contribute to an output.
        """
        for pair in pairs:
            check_same_dtype(pair)
        operands = [(flat(summable(source)), summable(target)) for source, target in pairs]
        operands = [
            (self._without_overlap(kind, source, target), target) for source, target in operands
        ]

        def exchange(source: Tensor, name: str, target: Tensor) -> Exchange:
            unchecked = dense.reshaped(source, name, target)

            def result(pending: core.Pending) -> Any:
                check_lengths(pending.received, lengths(target))
                return unchecked.result(pending)

            return unchecked._replace(result=result)

        operation: Submitted
        if len(operands) > 1:
            operation = self._start(kind, exchange, operands, **details)
        else:
            ((source, target),) = operands
            call = self._call(kind, details)
            operation = self._start_numbered(
                lambda name: routing.start(call, name, source, target, exchange)
            )
        return self._work(operation, opts, [target for _, target in pairs])

    def _without_overlap(self, kind: Kind, source: Tensor, target: Tensor) -> Tensor:
        """The input, or a copy if the output would overwrite parts that are still to be sent."""
        part, whole = sorted((source, target), key=Tensor.numel)
        offset = part.data_ptr() - whole.data_ptr()
        is_own_part = (
            part.nbytes * self.size() == whole.nbytes and offset == self.rank() * part.nbytes
        )
        if not -part.nbytes < offset < whole.nbytes or (is_own_part and kind != Kind.ALLTOALL):
            return source
        return source.clone()

    def _into_lists(
        self,
        kind: Kind,
        source: Tensor,
        outputs: Sequence[Sequence[Tensor]],
        opts: Any,
        **details: Any,
    ) -> Work:
        """Start a collective whose result from rank i is divided among `outputs[i]`."""
        wanted = [output for of_rank in outputs for output in of_rank]
        check_same_dtype([source, *wanted])
        self._check_count(outputs)
        operation = self._start(kind, dense.reshaped, [(flat(source),)], **details)

        def finish(results: list[Tensor]) -> None:
            lengths = [sum(output.numel() for output in of_rank) for of_rank in outputs]
            check_lengths(operation.pendings[0].received, lengths)
            parts = results[0].split([output.numel() for output in wanted]) if wanted else ()
            for output, part in zip(wanted, parts, strict=True):
                dense.overwrite(dense.check(output, "output"), part.view(output.shape))

        return self._work(operation, opts, wanted, finish)

    def _check_count(self, items: Sequence[Any]) -> None:
        if len(items) != self.size():
            raise UsageError(f"The list has {len(items)} tensors for {self.size()} ranks.")

    def _rank_in_job(self, rank: int) -> int:
        if not 0 <= rank < self.size():
            raise UsageError(f"There is no rank {rank}: this group has {self.size()}.")
        return self._ranks[rank]

    def _for_one_rank(self, rank: int, value: Any, otherwise: Any) -> list[Any]:
        """A list with an item for each member: `value` for `rank`, `otherwise` for the rest."""
        self._rank_in_job(rank)
        return [value if member == rank else otherwise for member in range(self.size())]

    @not_compiled
    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, op: Any = None
    ) -> Work:
        opts = op if opts is None else opts
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        tensor = only_item(tensors)
        details = reduction(opts, tensor.dtype)
        if not tensor.is_sparse:
            values, label = summable(tensor), self._label_if_bucket(tensor)
            operation = self._start_in_place(Kind.ALLREDUCE, values, label=label, **details)
            return self._work(operation, timeout or opts, tensors)
        operation = self._start_numbered(
            lambda name: sparse.begin(
                tensor, name, details["op"], self._set, has_numbered_name=True
            )
        )
        return self._work(operation, timeout or opts, tensors, lambda sums: tensor.copy_(sums[0]))

    @not_compiled
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        check_same_dtype(tensors)
        operands = [(summable(tensor),) for tensor in tensors]
        details = reduction(opts, tensors[0].dtype)
        operation = self._start(Kind.ALLREDUCE, dense.in_place, operands, **details)
        return self._work(operation, opts, tensors)

    @not_compiled
    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, root: int = 0
    ) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root = self._rank_in_job(getattr(opts, "rootRank", opts or root))
        operation = self._start_in_place(Kind.BROADCAST, only_item(tensors), root_rank=root)
        return self._work(operation, timeout or opts, tensors)

    @not_compiled
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        """A barrier that also finishes the group's earlier collectives."""
        earlier = self._unfinished_for(_Purpose.COLLECTIVE)
        nothing = torch.empty(0, dtype=torch.int32, device="cpu")
        operation = self._start(Kind.ALLREDUCE, dense.in_place, [(nothing,)])
        job.component(Guard).idle_calls += 1
        return self._work(operation, timeout or opts, [], lambda _: _conclude_all(earlier))

    @not_compiled
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """`timeout` counts from when rank 0 arrives. The wait for that has the group's timeout."""
        self._check_usable()
        of_group = default_pg_timeout.total_seconds() if self._timeout is None else self._timeout
        seconds = of_group if timeout is None else timeout.total_seconds()
        if self.rank() == 0:
            monitored_barrier.lead(self._send, self._receive, self.size(), seconds, wait_all_ranks)
        else:
            monitored_barrier.follow(
                self._send, self._receive, self.rank(), self.size(), max(seconds, of_group)
            )

    @not_compiled
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        lists = [[output] for output in only_item(outputs)]
        return self._into_lists(Kind.ALLGATHER, only_item(inputs), lists, opts)

    @not_compiled
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        check_same_dtype(inputs)
        return self._into_lists(Kind.ALLGATHER, concatenated(inputs)[0], outputs, opts)

    @not_compiled
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs, size = list(zip(inputs, outputs, strict=True)), self.size()
        for source, target in pairs:
            check_multiple(target, source, size)
        return self._into_tensors(
            Kind.ALLGATHER, pairs, lambda target: [target.numel() // size] * size, opts
        )

    @not_compiled
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @not_compiled
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = list(zip(inputs, outputs, strict=True))
        for source, target in pairs:
            check_multiple(source, target, self.size())
        details = reduction(opts, inputs[0].dtype)
        return self._into_tensors(
            Kind.REDUCESCATTER, pairs, lambda target: [target.numel()], opts, **details
        )

    @not_compiled
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def _reduce_parts(self, output: Tensor, source: Tensor, splits: list[int], opts: Any) -> Work:
        """Start a reduce-scatter. The splits count elements of `source`, even complex ones."""
        splits = [split * (1 + source.is_complex()) for split in splits]
        details = {"splits": splits, **reduction(opts, source.dtype)}
        return self._into_tensors(
            Kind.REDUCESCATTER, [(source, output)], lambda t: [t.numel()], opts, **details
        )

    @not_compiled
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        self._check_count(only_item(inputs))
        return self._reduce_parts(only_item(outputs), *concatenated(inputs[0]), opts)

    @not_compiled
    def reduce(self, tensors: Any, opts: Any) -> Work:
        tensor = only_item(tensors)
        output = tensor if opts.rootRank == self.rank() else tensor.new_empty(0)
        return self._reduce_parts(
            output, tensor, self._for_one_rank(opts.rootRank, tensor.numel(), 0), opts
        )

    def _send_one_to_each(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Any, opts: Any
    ) -> Work:
        """Send one input to each rank."""
        self._check_count(inputs)
        source, splits = concatenated(inputs)
        return self._into_lists(Kind.ALLTOALL, source, outputs, opts, splits=splits)

    @not_compiled
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._send_one_to_each([[output] for output in outputs], inputs, opts)

    @not_compiled
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        received = self._splits_in_elements(summable(output), output_splits)
        splits = self._splits_in_elements(summable(input), input_splits)
        return self._into_tensors(
            Kind.ALLTOALL, [(input, output)], lambda _: received, opts, splits=splits
        )

    def _splits_in_elements(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Convert splits in rows, or an empty list for equal splits, to numbers of elements."""
        rows = len(tensor) if tensor.dim() else 0
        splits = splits or [rows // self.size()] * self.size()
        if len(splits) != self.size() or sum(splits) != rows or min(splits) < 0 or not tensor.dim():
            raise UsageError(
                f"The splits {list(splits)} do not share {rows} rows among {self.size()} ranks."
            )
        return [split * tensor.shape[1:].numel() for split in splits]

    @not_compiled
    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        source = only_item(inputs)
        is_root = opts.rootRank == self.rank()
        lists = [[output] for output in only_item(outputs)] if is_root else [[]] * self.size()
        splits = self._for_one_rank(opts.rootRank, source.numel(), 0)
        return self._into_lists(Kind.ALLTOALL, source, lists, opts, splits=splits)

    @not_compiled
    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        target = only_item(outputs)
        is_root = opts.rootRank == self.rank()
        parts = only_item(inputs) if is_root else [target.new_empty(0)] * self.size()
        return self._send_one_to_each(self._for_one_rank(opts.rootRank, [target], []), parts, opts)

    def _check_peer(self, rank: int) -> None:
        self._rank_in_job(rank)
        if rank == self.rank():
            raise UsageError(f"Rank {rank} cannot send to itself.")

    def _send(self, tensor: Tensor, receiver: int, tag: Tag, timeout: float | None) -> Work:
        operation = self._in_order(
            lambda: self._messages.send(flat(tensor), receiver, tag, timeout)
        )
        return self._track(_Purpose.SEND, operation, [tensor], None, timeout)

    def _receive(self, tensor: Tensor, sender: int | None, tag: Tag, timeout: float | None) -> Work:
        target = dense.check(tensor, "tensor")
        operation = self._in_order(
            lambda: self._messages.receive(flat(target), sender, tag, timeout)
        )
        if sender is None and timeout is None:  # The core cannot know which rank it waits for.
            timeout = job.generation.settings.stall_timeout or None

        def finish(results: list[Tensor]) -> None:
            if results[0].data_ptr() != target.data_ptr():
                dense.overwrite(target, results[0].view(target.shape))

        def find_sender() -> Any:
            if isinstance(operation, QueuedReceive):
                return operation.message.result().sender
            return sender

        work = self._track(_Purpose.RECEIVE, operation, [tensor], finish, timeout)
        work.find_sender = find_sender
        return work

    @not_compiled
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        self._check_usable()
        self._check_peer(dstRank)
        self._all_groups.announce_new_pass()
        return self._send(only_item(tensors), dstRank, tag, self._timeout)

    @not_compiled
    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        self._check_usable()
        self._check_peer(srcRank)
        self._all_groups.announce_new_pass()
        return self._receive(only_item(tensors), srcRank, tag, self._timeout)

    @not_compiled
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        if self.size() <= 2:  # There is no choice of sender.
            return self.recv(tensors, self.size() - 1 - self.rank(), tag)
        self._check_usable()
        return self._receive(only_item(tensors), None, tag, self._timeout)

    # The names of earlier versions of PyTorch.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
