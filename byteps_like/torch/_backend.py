"""The "byteps" backend of torch.distributed."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .. import _basics
from .._engines import Store
from .._errors import MismatchError, UsageError
from .._operations import Call, Exchange, Kind, Op, Operation, start
from .._process_sets import ProcessSet, in_this_order
from .._torch_plugin import BACKEND
from . import _backward, _sparse, _tensors
from ._store import check_place
from ._work import Work

Tensor = torch.Tensor
_ProcessGroup: Any = dist.ProcessGroup  # Its stubs describe the callers' side, with many overloads.

_OPS = {"SUM": Op.SUM, "AVG": Op.AVERAGE, "MIN": Op.MIN, "MAX": Op.MAX, "PRODUCT": Op.PRODUCT}
_LOGICAL_OPS = {
    **dict.fromkeys(("SUM", "MAX", "BOR"), Op.MAX),
    **dict.fromkeys(("PRODUCT", "MIN", "BAND"), Op.MIN),
}
_last_pass = -1


def create_group(options: Any) -> Group:
    ranks = list(options.global_ranks_in_group)
    if not ranks:  # The default group.
        _basics.enter(Store(options.store, options.group_rank, options.group_size))
        check_place(options.group_rank, options.group_size)
        ranks = list(range(options.group_size))
    else:  # The default group may be another backend's.
        is_whole = len(ranks) == dist.get_world_size()
        _basics.enter(Store(options.store, dist.get_rank(), len(ranks)) if is_whole else None)
        check_place(dist.get_rank(), dist.get_world_size())
    return Group(options.group_rank, ranks, options.group_id)


def _reduction(options: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The fields of a Call."""
    reduce_op = getattr(options, "reduceOp", options)
    name = "SUM" if reduce_op is None else getattr(reduce_op, "op", reduce_op).name
    if name == "PREMUL_SUM":
        return {"op": Op.SUM, "prescale": float(reduce_op.__getstate__()[1])}
    op = (_LOGICAL_OPS if dtype == torch.bool else _OPS).get(name)
    if op is None or (dtype.is_complex and op not in (Op.SUM, Op.AVERAGE)):
        raise UsageError(f'The backend "{BACKEND}" has no ReduceOp.{name} for {dtype}.')
    return {"op": op}


def _numbers(tensor: Tensor) -> Tensor:
    tensor = _tensors.check(tensor, "tensor")
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def _flat(tensor: Tensor) -> Tensor:
    return _tensors.check(tensor, "tensor").detach().reshape(-1)


def _joined(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    return torch.cat([_flat(tensor) for tensor in tensors]), [t.numel() for t in tensors]


def _the_one(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise UsageError(f'The backend "{BACKEND}" takes one tensor for each rank.')
    return tensors[0]


def _announce_new_pass() -> None:
    """DDP's buckets have no names and often equal shapes, so the core cannot count the steps."""
    global _last_pass
    if (number := _backward.current_pass()) not in (-1, _last_pass):
        _last_pass = number
        _basics.node().announce_step()


class Group(_ProcessGroup):
    """Calls are matched by their order, and messages by their ranks, tag and order."""

    def __init__(self, rank: int, ranks: list[int], name: str) -> None:
        super().__init__(rank, len(ranks))
        self._ranks, self._set = ranks, in_this_order(ranks)
        self._name, self._description = name, ""
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._unfinished: dict[Work, bool] = {}  # True for messages.
        self._sweep_at = 1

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
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(
            name=self.getBackendName, supports_splitting=False, supports_coalescing=False
        )

    def _work(self, *arguments: Any, is_message: bool = False) -> Work:
        """Those that nobody waits for are finished here, some calls later."""
        if len(self._unfinished) >= self._sweep_at:
            for work in list(self._unfinished):
                work.is_completed()
            self._sweep_at = 2 * len(self._unfinished) + 1
        work = Work(lambda done: self._unfinished.pop(done, None), *arguments)
        self._unfinished[work] = is_message
        return work

    def _next(self, begin: Callable[[str], Any], series: str = "call") -> Any:
        """A call that is refused does not count."""
        _announce_new_pass()
        with self._lock:
            begun = begin(f"{series} {self._counts[series]} of process group {self._name}")
            self._counts[series] += 1
        return begun

    def _start(
        self,
        kind: Kind,
        stage: Callable[..., Exchange],
        operands: Sequence[tuple[Any, ...]],
        **details: Any,
    ) -> Operation:
        """An operand is a tensor, and whatever else `stage` takes after the name."""

        def begin(name: str) -> Operation:
            names = [name, *(f"{name}, tensor {i}" for i in range(1, len(operands)))]
            pairs = zip(names, operands, strict=False)
            exchanges = {name: stage(first, name, *rest) for name, (first, *rest) in pairs}
            return start(Call(kind, self._set, **details), exchanges)

        operation: Operation = self._next(begin)
        return operation

    def _into(
        self, kind: Kind, pairs: Sequence[tuple[Tensor, Tensor]], lengths: Any, **details: Any
    ) -> Work:
        """For inputs with their outputs, which `lengths(output)` says how the ranks fill."""
        for pair in pairs:
            _check_alike(pair)
        operands = [(_flat(_numbers(source)), _numbers(target)) for source, target in pairs]
        operands = [(self._apart(kind, source, target), target) for source, target in operands]
        operation = self._start(kind, _tensors.reshaped, operands, **details)

        def finish(_: list[Any]) -> None:
            for pending, (_source, target) in zip(operation.pendings, operands, strict=True):
                _check_lengths(pending.received, lengths(target))

        return self._work(operation, [target for _, target in pairs], finish)

    def _apart(self, kind: Kind, source: Tensor, target: Tensor) -> Tensor:
        """The input, or a copy if the output would overwrite parts that are still to be sent."""
        part, whole = sorted((source, target), key=Tensor.numel)
        offset = part.data_ptr() - whole.data_ptr()
        is_own_part = (
            part.nbytes * self.size() == whole.nbytes and offset == self.rank() * part.nbytes
        )
        if not -part.nbytes < offset < whole.nbytes or (is_own_part and kind != Kind.ALLTOALL):
            return source
        return source.clone()

    def _into_list(
        self, kind: Kind, source: Tensor, outputs: Sequence[Tensor | None], **details: Any
    ) -> Work:
        """There is an output, or None, for each rank."""
        wanted = [output for output in outputs if output is not None]
        _check_alike([source, *wanted])
        self._check_count(outputs)
        operation = self._start(kind, _tensors.reshaped, [(_flat(source),)], **details)

        def finish(results: list[Tensor]) -> None:
            lengths = [0 if output is None else output.numel() for output in outputs]
            _check_lengths(operation.pendings[0].received, lengths)
            for output, part in zip(outputs, results[0].split(lengths), strict=True):
                if output is not None:
                    _tensors.overwrite(_tensors.check(output, "output"), part.view(output.shape))

        return self._work(operation, wanted, finish)

    def _check_count(self, items: Sequence[Any]) -> None:
        if len(items) != self.size():
            raise UsageError(f"The list has {len(items)} tensors for {self.size()} ranks.")

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size():
            raise UsageError(f"There is no rank {rank}: this group has {self.size()}.")
        return self._ranks[rank]

    def _only(self, rank: int, value: Any, otherwise: Any) -> list[Any]:
        self._member(rank)
        return [value if member == rank else otherwise for member in range(self.size())]

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        opts = op if opts is None else opts
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if not _the_one(tensors).is_sparse:
            return self.allreduce_coalesced(tensors, opts)
        op = _reduction(opts, tensors[0].dtype)["op"]
        operation = self._next(lambda name: _sparse.begin(tensors[0], name, op, self._set))
        return self._work(operation, tensors, lambda results: tensors[0].copy_(results[0]))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        _check_alike(tensors)
        operands = [(_numbers(tensor),) for tensor in tensors]
        reduction = _reduction(opts, tensors[0].dtype)
        return self._work(
            self._start(Kind.ALLREDUCE, _tensors.in_place, operands, **reduction), tensors
        )

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root = self._member(getattr(opts, "rootRank", opts or root))
        operands = [(_the_one(tensors),)]
        return self._work(
            self._start(Kind.BROADCAST, _tensors.in_place, operands, root_rank=root), tensors
        )

    def barrier(self, opts: Any = None) -> Work:
        """It also ends the group's earlier collectives."""
        earlier = [work for work, is_message in list(self._unfinished.items()) if not is_message]

        def finish(_: list[Any]) -> None:
            for work in earlier:
                with suppress(MismatchError):  # That is for its own wait() to raise.
                    work.wait()

        nothing = torch.empty(0, dtype=torch.int32, device="cpu")
        return self._work(self._start(Kind.ALLREDUCE, _tensors.in_place, [(nothing,)]), [], finish)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._into_list(Kind.ALLGATHER, _the_one(inputs), _the_one(outputs))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs, size = list(zip(inputs, outputs, strict=True)), self.size()
        for source, target in pairs:
            _check_multiple(target, source, size)
        return self._into(Kind.ALLGATHER, pairs, lambda target: [target.numel() // size] * size)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = list(zip(inputs, outputs, strict=True))
        for source, target in pairs:
            _check_multiple(source, target, self.size())
        reduction = _reduction(opts, inputs[0].dtype)
        return self._into(Kind.REDUCESCATTER, pairs, lambda target: [target.numel()], **reduction)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def _reduce_parts(self, output: Tensor, source: Tensor, splits: list[int], opts: Any) -> Work:
        """The splits count the source's own elements."""
        splits = [split * (1 + source.is_complex()) for split in splits]
        details = {"splits": splits, **_reduction(opts, source.dtype)}
        return self._into(Kind.REDUCESCATTER, [(source, output)], lambda t: [t.numel()], **details)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        self._check_count(_the_one(inputs))
        return self._reduce_parts(_the_one(outputs), *_joined(inputs[0]), opts)

    def reduce(self, tensors: Any, opts: Any) -> Work:
        tensor = _the_one(tensors)
        output = tensor if opts.rootRank == self.rank() else tensor.new_empty(0)
        return self._reduce_parts(
            output, tensor, self._only(opts.rootRank, tensor.numel(), 0), opts
        )

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        self._check_count(inputs)
        source, splits = _joined(inputs)
        return self._into_list(Kind.ALLTOALL, source, outputs, splits=splits)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        received = self._elements(_numbers(output), output_splits)
        splits = self._elements(_numbers(input), input_splits)
        return self._into(Kind.ALLTOALL, [(input, output)], lambda _: received, splits=splits)

    def _elements(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        rows = len(tensor) if tensor.dim() else 0
        splits = splits or [rows // self.size()] * self.size()
        if len(splits) != self.size() or sum(splits) != rows or min(splits) < 0 or not tensor.dim():
            raise UsageError(
                f"The splits {list(splits)} do not share {rows} rows among {self.size()} ranks."
            )
        return [split * tensor.shape[1:].numel() for split in splits]

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        source = _the_one(inputs)
        targets = _the_one(outputs) if opts.rootRank == self.rank() else [None] * self.size()
        splits = self._only(opts.rootRank, source.numel(), 0)
        return self._into_list(Kind.ALLTOALL, source, targets, splits=splits)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:
        target = _the_one(outputs)
        parts = (
            _the_one(inputs)
            if opts.rootRank == self.rank()
            else [target.new_empty(0)] * self.size()
        )
        return self.alltoall(self._only(opts.rootRank, target, None), parts)

    def _message(self, tensors: list[Tensor], sender: int, receiver: int, tag: int) -> Work:
        if sender == receiver:
            raise UsageError(f"Rank {sender} cannot send to itself.")
        root = self._member(sender)
        call = Call(Kind.BROADCAST, ProcessSet([root, self._member(receiver)]), root_rank=root)
        target = _tensors.check(_the_one(tensors), "tensor")
        flat = _flat(target)

        def finish(_: list[Any]) -> None:
            if receiver == self.rank() and flat.data_ptr() != target.data_ptr():
                _tensors.overwrite(target, flat.view(target.shape))

        def begin(name: str) -> Operation:
            return start(call, {name: _tensors.in_place(flat, name)})

        series = f"message from {sender} to {receiver} with tag {tag}, number"
        operation = self._next(begin, series)
        operation.pendings[0].be_patient()  # It may be posted long before it is needed.
        return self._work(operation, tensors, finish, is_message=True)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._message(tensors, self.rank(), dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._message(tensors, srcRank, self.rank(), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise UsageError(f'The backend "{BACKEND}" needs to know the source of a message.')

    # The names of earlier versions of PyTorch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _check_alike(tensors: Sequence[Tensor]) -> None:
    if len(types := {tensor.dtype for tensor in tensors}) != 1:
        raise UsageError(
            f"The tensors of one call must have one type, not {sorted(map(str, types))}."
        )


def _check_multiple(whole: Tensor, part: Tensor, ranks: int) -> None:
    if whole.numel() != part.numel() * ranks:
        raise UsageError(
            f"A tensor of {whole.numel()} elements does not hold {ranks} of {part.numel()}."
        )


def _check_lengths(received: list[int], expected: list[int]) -> None:
    if received != expected:
        raise MismatchError(
            f"Rank {_basics.rank()} had room for {expected} elements, but got {received}."
        )
