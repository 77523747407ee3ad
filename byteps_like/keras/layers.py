"""The layer whose rows the job's servers hold."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from .._errors import UsageError
from .._keras.variables import notes_of
from .._tables.layers import LayerTable
from .._tables.options import Init
from ._backends import backend, keras

__all__ = ["Embedding"]

_TABLE_OPTIONS = {"seed", "init", "copies", "staleness", "admit_after", "expire_after", "lazy"}
_TABLE_OPTIONS |= {"rowwise"}


def _init_like(initializer: Any) -> Init:
    """The first values that one of Keras's initializers draws."""
    initializer, known = keras.initializers.get(initializer), keras.initializers
    match type(initializer):
        case known.RandomUniform:
            return "uniform", initializer.minval, initializer.maxval
        case known.RandomNormal:
            return "normal", initializer.mean, initializer.stddev
        case known.Zeros | known.Ones | known.Constant:
            return float(np.asarray(initializer(())))
    raise UsageError(
        f"A layer with a table cannot start from {type(initializer).__name__}. Use RandomUniform, "
        "RandomNormal or a constant."
    )


@keras.utils.register_keras_serializable("byteps_like")
class Embedding(keras.layers.Layer):
    """Keras's `Embedding`, whose rows the job's servers hold and update.

    It needs Keras 3 on TensorFlow. The `DistributedOptimizer` that `compile()` gets states the
    rule. The layer's one weight only stands for the rows, which `save_tables` saves and the model's
    own files do not.

    ```python
    ids = keras.Input((), dtype="int64")
    rows = bps.layers.Embedding(None, 64, name="items")(ids)
    ```

    Args:
        input_dim: The number of ids. With None, any int64 is an id.
        output_dim: The number of values in a row.
        embeddings_initializer: A uniform, normal or constant one, for the first values.
        embeddings_regularizer: Must be None.
        embeddings_constraint: Must be None.
        mask_zero: Whether the id 0 is padding, which later layers mask out.
        weights: A matrix with the first rows. Every rank must give one, and rank 0's counts.
        **options: Those of any layer. `name` also names the table, and a `dtype` of "bfloat16" is
            that of the stored rows. `seed`, `init`, `copies`, `staleness`, `admit_after` and
            `expire_after` are as for `Table`. `lazy=True` allows Adam, momentum and weight decay,
            for the rows that have a gradient. `rowwise=True` makes Adagrad keep one sum for each
            row.

    Attributes:
        table: Its `Table`, for `len()`, `export()`, `assign()`, `remove()` and `prefetch()`.

    Raises:
        UsageError: An argument is invalid, or this is not Keras 3 on TensorFlow.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: None = None,
        embeddings_constraint: None = None,
        mask_zero: bool = False,
        weights: Any = None,
        **options: Any,
    ) -> None:
        if not backend.has_tables:
            raise UsageError(
                "A layer with a table needs Keras 3 on TensorFlow. With Keras 2, or on PyTorch or "
                "JAX, use Keras's own Embedding."
            )
        if embeddings_regularizer is not None or embeddings_constraint is not None:
            raise UsageError("A layer with a table can have no regularizer and no constraint.")
        of_table = {name: options.pop(name) for name in _TABLE_OPTIONS & options.keys()}
        if "init" not in of_table:
            of_table["init"] = _init_like(embeddings_initializer)
        super().__init__(**options)
        self.input_dim, self.output_dim, self.mask_zero = input_dim, output_dim, mask_zero
        self.supports_masking, self.supports_jit, self.autocast = mask_zero, False, False
        self.table = LayerTable(
            output_dim, input_dim, None, dtype=self.variable_dtype, name=self.name, **of_table
        )
        self._table_config = of_table.copy  # Keras would track the dict, and change its type.
        if weights is not None:
            self.table.fill(np.asarray(weights[0] if isinstance(weights, list) else weights))

    def build(self, input_shape: Any = None) -> None:
        """Make the weight that stands for the rows."""
        self.placeholder = self.add_weight(
            (1, self.output_dim),
            "zeros",
            "float32",
            autocast=False,
            constraint=self._check_step,
            name="placeholder",
        )
        notes_of(self.placeholder).table = self.table

    def _check_step(self, placeholder: Any) -> Any:
        """Every optimizer calls a constraint, so this notices one that leaves the table out."""
        if not self.table.is_in_wrapped_step:
            self.table.refuse_plain_step()
        return placeholder

    def call(self, inputs: Any) -> Any:
        """Return the rows of a tensor of ids."""
        if not keras.backend.is_int_dtype(inputs.dtype):
            raise UsageError(
                f'The ids of table "{self.name}" must be integers, not '
                f'{keras.backend.standardize_dtype(inputs.dtype)}. Give its Input dtype="int64".'
            )
        rows = backend.look_up(self.table, self.placeholder, inputs)
        return keras.ops.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """Return where the ids are not padding, or None without `mask_zero`."""
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        """Return the ids' shape, with one more axis."""
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that make this layer again."""
        own = {name: getattr(self, name) for name in ("input_dim", "output_dim", "mask_zero")}
        return {**super().get_config(), **own, **self._table_config()}

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Save the table's count of steps, by which a load notices that the rows are missing."""
        store["steps"] = np.int64(self.table.note_model_saved())

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Have lookups fail until `load_tables` has brought the rows of the saved model."""
        if "steps" in store:
            self.table.note_model_loaded(int(store["steps"][()]))
        else:  # The file is of a plain Embedding.
            self.table.fill(store["0"])
