"""Gives every rank the root's model and optimizer."""

from __future__ import annotations

import copy
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import MismatchError
from .._job.basics import rank
from .._job.process_sets import ProcessSet, global_process_set
from .._ops.objects import allgather_object, broadcast_object
from ._grad_sync import patches
from ._internals import EXTRA_STATE_SUFFIX, tree_flatten, tree_leaves
from ._transfer.collectives import collectives
from ._transfer.flattening import split_by_size

# A GPU's tensor takes host memory while it travels, of which only some is pinned. So an optimizer's
# state travels in batches of this size, or of one larger tensor.
_BATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class _Placeholder:
    """Stands for a tensor, which travels outside the pickle."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Fused optimizers need state that is laid out as its parameter is.
    dtype: torch.dtype
    is_cpu: bool


def substitute(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with each instance of `kind` replaced."""
    if isinstance(value, kind):
        return replacement(value)
    if isinstance(value, dict):
        replaced = copy.copy(value)
        replaced.update((key, substitute(item, kind, replacement)) for key, item in value.items())
        return replaced
    if type(value) in (list, tuple):
        return type(value)(substitute(item, kind, replacement) for item in value)
    return value


def _is_dense(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def _with_known_type(tensor: torch.Tensor) -> torch.Tensor:
    """An older PyTorch cannot hand over 8-bit floats. Their bytes serve as well."""
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.detach().view(torch.uint8) if is_float8 else tensor


def _broadcast_nested(
    value: Any, root_rank: int, name: str, ranks: ProcessSet, device: torch.device | str
) -> Any:
    """Return the root's value. Tensors that the root has on an accelerator come to `device`."""
    tensors: list[torch.Tensor] = []

    def take_out(tensor: torch.Tensor) -> _Placeholder | torch.Tensor:
        if not _is_dense(tensor):  # Such as the momentum of a sparse gradient.
            return tensor.cpu()
        tensors.append(tensor)
        strides = torch.empty_like(tensor, device="meta").stride()
        return _Placeholder(tuple(tensor.shape), strides, tensor.dtype, tensor.is_cpu)

    def allocate(placeholder: _Placeholder) -> torch.Tensor:
        where = "cpu" if placeholder.is_cpu else device
        tensor = torch.empty_strided(
            placeholder.shape, placeholder.strides, dtype=placeholder.dtype, device=where
        )
        tensors.append(tensor)
        return tensor

    if rank() == root_rank:
        broadcast_object(substitute(value, torch.Tensor, take_out), root_rank, name, ranks)
    else:
        value = substitute(broadcast_object(None, root_rank, name, ranks), _Placeholder, allocate)
    first = 0
    for batch in split_by_size(tensors, _BATCH_BYTES):  # Not by device, in which ranks may differ.
        by_index = dict(enumerate(batch, first))
        collectives.broadcast_parameters(by_index, root_rank, f"{name}.", ranks)
        first += len(batch)
    return value


def _are_equal(own: Any, roots: Any) -> bool:
    """Whether two entries of a state dict have the same structure and values."""

    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return pickle.dumps(leaf)
        if leaf.is_sparse:
            return leaf.shape, plain(leaf.coalesce().indices()), plain(leaf.coalesce().values())
        return (leaf.dequantize() if leaf.is_quantized else leaf.to_dense()).tolist()

    (own, own_layout), (roots, roots_layout) = tree_flatten(own), tree_flatten(roots)
    return own_layout == roots_layout and list(map(plain, own)) == list(map(plain, roots))


def _refuse_differences(
    own: Mapping[Any, Any], roots: Mapping[Any, Any], name: str, ranks: ProcessSet
) -> None:
    """Raise MismatchError on every rank if an entry of `own` differs from the root's on any."""
    differing = [key for key in own if not _are_equal(own[key], roots.get(key))]
    for other, keys in zip(ranks.ranks, allgather_object(differing, name, ranks), strict=True):
        if keys:
            raise MismatchError(
                f"{keys[0]!r} on rank {other} differs from the root's, and cannot be overwritten "
                "in place. Pass the module's state_dict() unchanged, so that the module can load "
                "it, or use broadcast_object()."
            )


def _holds_copies(state: Mapping[Any, Any], module: torch.nn.Module) -> bool:
    """Whether a hook of `state_dict()` has put converted tensors in place of the module's own."""
    own = {t.data_ptr() for t in (*module.parameters(), *module.buffers()) if _is_dense(t)}
    return any(tensor.data_ptr() not in own for tensor in state.values())


def broadcast_parameters(
    params: Mapping[Any, Any] | Iterable[Any],
    root_rank: int,
    prefix: str = "Parameter.",
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite every rank's tensors with the root's. Call it before the first step.

    ```python
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    ```

    Given a module's `state_dict()` unchanged, the module gets all of the root's state. That
    includes extra state, sparse and quantized tensors, and what a hook has put there. In any other
    dict such entries cannot be overwritten, so they must be equal already.

    Args:
        params: A dict of tensors, or a list of tensors or of (name, tensor) pairs.
        root_rank: The rank whose values count, by its number in the job.
        prefix: Goes before each tensor's name, to keep it apart from other operations.
        process_set: The ranks that take part.

    Raises:
        MismatchError: The ranks' tensors differ in shape or type, or an entry that cannot be
            overwritten differs from the root's.
        UsageError: `params` is of another kind or has a name twice, or a lazy parameter has no data
            yet.
    """
    if not isinstance(params, Mapping):
        return collectives.broadcast_parameters(params, root_rank, prefix, process_set)
    module = patches.module_of(params)
    dense = {
        key: _with_known_type(value)
        for key, value in params.items()
        if _is_dense(value) and not str(key).endswith(EXTRA_STATE_SUFFIX)
    }
    others = {key: value for key, value in params.items() if key not in dense}
    collectives.broadcast_parameters(dense, root_rank, prefix, process_set)
    if others:
        name = f"{prefix}{min(map(str, others))}"
        device = next((tensor.device for tensor in dense.values()), "cpu")
        roots = _broadcast_nested(others, root_rank, name, process_set, device)
        # All ranks take part, though some may have a module and others only a dict.
        _refuse_differences(others if module is None else {}, roots, name, process_set)
        if module is not None and isinstance(params, MutableMapping):
            params.update(roots)
    if module is not None and (others or _holds_copies(dense, module)):
        module.load_state_dict(params, strict=False)
    return None


def _is_on_accelerator(option: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in tree_leaves(option))


def _move_options(group: dict[str, Any], keys: list[str]) -> None:
    """Put these options of a group on its parameters' device. `load_state_dict` moves no option."""
    for key in keys if group["params"] else ():
        group[key] = substitute(group[key], torch.Tensor, lambda t: t.to(group["params"][0].device))


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    prefix: str = "Parameter.",
    process_set: ProcessSet = global_process_set,
    model: torch.nn.Module | None = None,
) -> None:
    """Give every rank's optimizer the root's state and options, such as its learning rate.

    It also works if only the root has any state yet, as when it alone has loaded a checkpoint. An
    option that is a tensor on the root's GPU arrives on the device of its group's parameters.

    Args:
        optimizer: This rank's optimizer, wrapped or plain.
        root_rank: The rank whose state counts, by its number in the job.
        prefix: Goes before each tensor's name, to keep it apart from other operations.
        process_set: The ranks that take part.
        model: Accepted for Horovod's scripts, and not needed.

    Raises:
        MismatchError: The ranks' optimizers differ in the number or the shapes of their
            parameters. Every rank raises it.
    """
    if isinstance(prefix, torch.nn.Module):  # Horovod's third argument is the model.
        prefix = "Parameter."
    name = f"{prefix}optimizer"
    own = [[tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]
    digests = allgather_object(zlib.crc32(repr(own).encode()), name, process_set)
    digests_by_rank = dict(zip(process_set.ranks, digests, strict=True))
    for other, digest in digests_by_rank.items():
        if digest is not None and digest != digests_by_rank.get(root_rank, digest):
            raise MismatchError(
                f"The optimizer of rank {other} has other parameters than that of rank "
                f"{root_rank}. Build it alike on every rank."
            )
    if rank() == root_rank:
        on_accelerator = [
            [key for key in group if key != "params" and _is_on_accelerator(group[key])]
            for group in optimizer.param_groups
        ]
        message = optimizer.state_dict(), on_accelerator
        _broadcast_nested(message, root_rank, name, process_set, "cpu")
        return
    state, on_accelerator = _broadcast_nested(None, root_rank, name, process_set, "cpu")
    optimizer.load_state_dict(state)
    for group, keys in zip(optimizer.param_groups, on_accelerator, strict=True):
        _move_options(group, keys)
