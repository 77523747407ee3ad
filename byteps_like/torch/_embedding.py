"""`Embedding` and `EmbeddingBag`: PyTorch's layers, with their rows in a table.

A forward pass fetches the rows of the distinct ids, and runs PyTorch's own function on them. So
autograd returns one gradient for each distinct id, on any device.
"""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .._errors import UsageError
from .._tables.gradient import Rows
from .._tables.layers import LayerTable
from .._tables.options import Init
from . import _table_steps
from ._internals import EXTRA_STATE_SUFFIX, not_compiled_lazily, version_of, will_accumulate
from ._placeholder import VALUE, Placeholder, refusal

Layer = TypeVar("Layer", bound="_TableLayer")


class _Fetched(torch.autograd.Function):
    """Turns fetched rows into a tensor, whose gradient goes to the table."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, table: LayerTable, rows: Rows) -> torch.Tensor:
        ctx.table, ctx.batch = table, rows.batch
        return torch.from_numpy(rows.values).to(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if not will_accumulate(ctx.next_functions[0][0]):
            raise refusal(ctx.table, "be returned by autograd.grad()")
        values = gradient.to("cpu", torch.float32).contiguous().numpy()
        ctx.table._add_gradient(Rows(ctx.batch, values))
        return gradient.new_zeros(1), None, None  # Stock DDP waits for a gradient of each weight.


class _RowsOf:
    """A matrix as `LayerTable.fill` reads it, without a copy of the whole."""

    def __init__(self, matrix: torch.Tensor) -> None:
        self._matrix = matrix.detach()

    def __len__(self) -> int:
        return len(self._matrix)

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        return self._matrix[rows].to("cpu", torch.float32).numpy()


def _refuse_unsupported(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None or scale_grad_by_freq:
        option = "max_norm" if max_norm is not None else "scale_grad_by_freq"
        raise UsageError(f"A layer with a table cannot have {option}.")


class _TableLayer(torch.nn.Module):
    table: LayerTable
    weight: Placeholder

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        device: Any,
        dtype: torch.dtype | None,
        *,
        init: Init = ("normal", 0.0, 1.0),
        **options: Any,
    ) -> None:
        super().__init__()
        if num_embeddings is not None and padding_idx is not None and padding_idx < 0:
            padding_idx += num_embeddings
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.table = LayerTable(
            embedding_dim, num_embeddings, padding_idx, init, dtype or "float32", **options
        )
        self.weight = Placeholder(torch.full((1,), VALUE, device=device, dtype=dtype))
        self.weight.table = self.table
        self.weight.register_hook(self.weight.refuse_own_gradient)  # type: ignore[no-untyped-call]
        self._checked_version = -1
        self.register_load_state_dict_pre_hook(_take_plain_weight)  # type: ignore[no-untyped-call]
        _table_steps.install()

    @classmethod
    def from_pretrained(
        cls: type[Layer], embeddings: torch.Tensor, freeze: bool = True, **options: Any
    ) -> Layer:
        """Make a layer that starts with the rows that rank 0 gives. Every rank must call it.

        Args:
            embeddings: A matrix with one row for each id.
            freeze: Whether the rows stay as they are.
            **options: The layer's other arguments.
        """
        if not isinstance(embeddings, torch.Tensor) or embeddings.dim() != 2:
            raise UsageError("embeddings must be a tensor with two dimensions.")
        layer = cls(*embeddings.shape, **options)
        layer.table.fill(_RowsOf(embeddings))
        layer.weight.requires_grad_(not freeze)
        return layer.to(embeddings.device)

    def prefetch(self, input: torch.Tensor) -> None:
        """Start to fetch the rows that a later call with exactly these ids will need.

        This changes no result: a row that a step changes meanwhile is fetched again.
        """
        self.table.prefetch(self._ids_of(input))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.table.name!r}"

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.table.note_model_saved())

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.table.note_model_loaded(int(state))

    def _ids_of(self, input: torch.Tensor) -> NDArray[np.int64]:
        if not isinstance(input, torch.Tensor) or input.is_floating_point():
            what = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
            raise UsageError(
                f'The ids of table "{self.table.name}" must be a tensor of integers, not {what}.'
            )
        return self.table._options.checked_ids(input.cpu().numpy())

    def _fetch(self, input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Return the distinct ids' rows, each id's index there, and that of `padding_idx`."""
        self._check_weight()
        rows = self.table._look_up(self._ids_of(input))
        indices = torch.from_numpy(rows.batch.positions).view(input.shape).to(input.device)
        fetched = _Fetched.apply(self.weight, self.table, rows)  # type: ignore[no-untyped-call]
        return fetched, indices, self.table.padding_position(rows.batch)

    def _check_weight(self) -> None:
        weight = self.weight
        if type(weight) is Placeholder and weight.table is not self.table:
            raise UsageError(
                f'The layer of table "{self.table.name}" has been given the weight of table '
                f'"{weight.table.name}". To share rows, use one layer in both places.'
            )
        if type(weight) is Placeholder and version_of(weight) == self._checked_version:
            weight.is_in_step = False  # An optimizer's step may have raised.
        elif type(weight) is Placeholder and weight.item() == VALUE:
            self._checked_version = version_of(weight)
        else:
            raise UsageError(
                f'The script has changed the weight of table "{self.table.name}", which only '
                "stands for its rows. Set first values with init=, or rows with table.assign()."
            )

    def _all_rows(self) -> torch.Tensor:
        if self.num_embeddings is None:
            raise UsageError(
                f'Table "{self.table.name}" has no size, so no plain layer can have its rows. '
                "Use table.export()."
            )
        return torch.from_numpy(self.table.as_matrix()).to(self.weight.dtype)


def _take_plain_weight(layer: _TableLayer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load the weight of a plain layer into the table."""
    weight = state.get(f"{prefix}weight")
    if weight is None or weight.dim() != 2:
        return
    if weight.shape[1] != layer.embedding_dim or layer.num_embeddings not in (None, len(weight)):
        raise UsageError(
            f'{prefix}weight has the shape {tuple(weight.shape)}, but table "{layer.table.name}" '
            f"has {(layer.num_embeddings, layer.embedding_dim)}."
        )
    layer.table.fill(_RowsOf(weight))
    state[f"{prefix}weight"] = layer.weight.detach()
    state[prefix + EXTRA_STATE_SUFFIX] = torch.tensor(layer.table.steps)


class Embedding(_TableLayer):
    """`torch.nn.Embedding`, whose rows the job's servers hold and update.

    It trains as `nn.Embedding(sparse=True)` would in one process, on the mean of the ranks' losses.
    The optimizer that has its `weight` states the rule. That weight only stands for the rows, which
    `save_tables` saves and `state_dict()` does not.

    ```python
    self.items = bps.Embedding(None, 64, name="items")
    ```

    Args:
        num_embeddings: The number of ids. With None, any int64 is an id.
        embedding_dim: The number of values in a row.
        padding_idx: An id whose row starts as zeros, and is never updated.
        max_norm: Must be None.
        norm_type: Has no effect.
        scale_grad_by_freq: Must be False.
        sparse: Has no effect, since only the rows of a batch are ever sent.
        device: Where the rows arrive.
        dtype: `torch.float32` or `torch.bfloat16`, for the stored rows and the result. Converting
            the layer, as with `float()`, changes only the result's type.
        **options: `name`, `seed`, `init`, `copies`, `staleness`, `admit_after` and `expire_after`,
            as for `Table`. The default names are "embedding0", "embedding1" and so on, and first
            values are standard normal. `lazy=True` allows Adam, momentum and weight decay, for the
            rows that have a gradient. `rowwise=True` makes Adagrad keep one sum for each row.

    Attributes:
        table: Its `Table`, for `len()`, `export()`, `assign()` and `remove()`.

    Raises:
        UsageError: An argument is invalid.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        _refuse_unsupported(max_norm, scale_grad_by_freq)
        super().__init__(num_embeddings, embedding_dim, padding_idx, device, dtype, **options)

    @not_compiled_lazily
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Return the rows of a tensor of ids."""
        rows, indices, _ = self._fetch(input)
        return functional.embedding(indices, rows)

    def to_plain(self) -> torch.nn.Embedding:
        """Return an `nn.Embedding` with all rows, on the CPU. One rank can do this alone."""
        plain: torch.nn.Embedding = torch.nn.Embedding.from_pretrained(
            self._all_rows(), not self.weight.requires_grad, self.padding_idx
        )
        return plain


class EmbeddingBag(_TableLayer):
    """`torch.nn.EmbeddingBag`, whose rows the job's servers hold and update.

    It takes `mode` and `include_last_offset` as PyTorch's layer does, and all else as `Embedding`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f'mode must be "sum", "mean" or "max", not {mode!r}.')
        _refuse_unsupported(max_norm, scale_grad_by_freq)
        super().__init__(num_embeddings, embedding_dim, padding_idx, device, dtype, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @not_compiled_lazily
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return each bag's sum, mean or maximum. The arguments are those of PyTorch's layer."""
        rows, indices, padding = self._fetch(input)
        return functional.embedding_bag(
            indices,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def to_plain(self) -> torch.nn.EmbeddingBag:
        """Return an `nn.EmbeddingBag` with all rows, on the CPU. One rank can do this alone."""
        return torch.nn.EmbeddingBag.from_pretrained(
            self._all_rows(),
            not self.weight.requires_grad,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
