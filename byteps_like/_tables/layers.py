"""What the frameworks' embedding layers need of a table, beyond what `Table` has."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, UsageError
from .._job import basics
from .._job.process_sets import ProcessSet
from .._job.state import job
from .._native import core
from .._ops.objects import allgather_object
from .gradient import Rows, merged
from .options import Init, read_options
from .registry import registry
from .rules import RuleKind
from .table import Table

_PART_BYTES = 32 << 20  # A whole matrix moves in parts of this size.
_ONLY_ASSIGNED = -1  # A model saves this for a table that has rows, but has taken no step.
_STAMPS = 1 << 24  # A float32 holds every integer below this.


class Matrix(Protocol):
    """Anything that gives slices of its rows as arrays."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


class LayerTable(Table):
    """The table of a layer. The model's optimizer states its rule, and takes its steps.

    A model's own files lack the rows. So this also notices when a model is saved or loaded without
    its tables, and tells the user what to call.

    Attributes:
        is_lazy: Whether rules that would move untouched rows may leave them alone.
        is_summed: Whether PyTorch's optimizer steps on the sum of the ranks' gradients.
        is_in_wrapped_step: Whether an optimizer that knows of tables is taking or tracing a step.
    """

    def __init__(
        self,
        width: int,
        size: int | None,
        padding_id: int | None,
        init: Init,
        dtype: Any,
        name: str | None = None,
        lazy: bool = False,
        rowwise: bool = False,
        **given: Any,
    ) -> None:
        if name is None:
            names = (f"embedding{number}" for number in range(len(registry.tables) + 1))
            name = next(free for free in names if free not in registry.tables)
        options = read_options(name, width, init, size=size, dtype=dtype, **given)
        if padding_id is not None:
            options = dataclasses.replace(options, padding_id=int(options.checked_ids(padding_id)))
        self._register(options)
        self.is_lazy, self._is_rowwise = lazy, rowwise
        self.is_summed = self.is_in_wrapped_step = self._is_assigned = False
        self._steps_of_model: int | None = None
        self._last_stamp = 0

    def step(self, **options: Any) -> NoReturn:
        """Raise UsageError, since the model's optimizer takes the steps of a layer's table."""
        raise UsageError(f'Table "{self.name}" belongs to a layer, so its optimizer steps it.')

    def assign(self, ids: Any, rows: Any) -> None:
        """As for any table."""
        super().assign(ids, rows)
        self._is_assigned = True

    def adagrad_kind(self, is_adagrad: bool, optimizer: str) -> RuleKind:
        """Which Adagrad the layer wants. Raises UsageError if it has asked for one in vain."""
        if self._is_rowwise and not is_adagrad:
            raise UsageError(
                f'Table "{self.name}" has rowwise=True, which needs Adagrad and not {optimizer}.'
            )
        return RuleKind.ROWWISE_ADAGRAD if self._is_rowwise else RuleKind.ADAGRAD

    def check_all_train(self, ranks: ProcessSet) -> None:
        """Raise UsageError unless an optimizer of these ranks can train the table."""
        if ranks.size() != basics.size():
            raise UsageError(
                f'All ranks must train table "{self.name}" together, so not with a process set or '
                "BYTEPS_ENABLE_ASYNC. With staleness=, they wait less for each other."
            )

    def refuse_plain_step(self) -> NoReturn:
        """Raise UsageError, since Keras's gradient of the table has gone elsewhere than it must."""
        raise UsageError(
            f'The gradient of table "{self.name}" must go from a plain tf.GradientTape to a '
            "DistributedOptimizer."
        )

    def padding_position(self, batch: core.IdBatch) -> int | None:
        """Where the padding id is among a batch's distinct ids, if it is."""
        if self._options.padding_id is None:
            return None
        (positions,) = np.nonzero(batch.ids == self._options.padding_id)
        return int(positions[0]) if len(positions) else None

    def fill(self, matrix: Matrix, ids: NDArray[np.int64] | None = None) -> None:
        """Give `ids`, or those from 0 on, the rows of rank 0's matrix. Every rank must call it.

        A rank that has come to a running elastic job does nothing, since the table has its rows.
        """
        if job.lacks_elastic_state:
            return
        self._ready()
        name, problem = f'the rows of table "{self.name}"', ""
        allgather_object(True, name)  # Until then, other ranks may still read the old rows.
        try:
            for part in self._parts(len(matrix) if basics.rank() == 0 else 0):
                self.assign(
                    np.arange(part.start, part.stop) if ids is None else ids[part], matrix[part]
                )
        except Error as error:
            problem = str(error)
        if problem := allgather_object(problem, name)[0]:
            raise Error(problem)
        self._is_assigned = True

    def as_matrix(self) -> NDArray[np.float32]:
        """All rows of a table that has a size."""
        matrix = np.empty((self._options.size or 0, self.width), np.float32)
        for part in self._parts(len(matrix)):
            matrix[part] = self.pull(np.arange(part.start, part.stop))
        return matrix

    def note_model_saved(self) -> int:
        """Return the steps, which the model saves in place of the rows."""
        if self.steps and not job.is_elastic:
            self._stored.is_left_out = True
        return self.steps or (_ONLY_ASSIGNED if self._has_given_rows() else 0)

    def note_model_loaded(self, steps: int) -> None:
        """Refuse lookups until the table is at the step at which the model was saved."""
        self._steps_of_model = None if steps == self.steps else steps

    def stamp(self) -> int:
        """Return a number for this step, which a Keras layer keeps among the model's weights."""
        self._last_stamp = self.steps % _STAMPS
        return self._last_stamp

    def check_stamp(self, stamp: int) -> None:
        """Raise UsageError if the model's weights have been set to those of another step."""
        if stamp not in (self._last_stamp, self.steps % _STAMPS) and not job.is_elastic:
            self._refuse_weights_of(stamp)

    def _has_given_rows(self) -> bool:
        return self._is_assigned or self._stored.position.incarnation > 0

    def _check_loaded_model(self, steps: int) -> None:
        if max(steps, 0) != self.steps:
            self._refuse_weights_of(max(steps, 0))
        if steps == _ONLY_ASSIGNED and not self._has_given_rows() and len(self) == 0:
            raise UsageError(
                f'Table "{self.name}" had rows when the model was saved, and has none now. A '
                "model's own weights lack the rows. Assign them again, or call load_tables()."
            )

    def _refuse_weights_of(self, steps: int) -> NoReturn:
        raise UsageError(
            f"The model was loaded as it was after {steps} steps, but its table "
            f'"{self.name}" has taken {self.steps}. A model\'s own weights lack the rows. Call '
            "load_tables() with the folder that save_tables() has written at that step."
        )

    def _parts(self, rows: int) -> list[slice]:
        count = max(_PART_BYTES // (4 * self.width), 1)
        return [slice(first, min(first + count, rows)) for first in range(0, rows, count)]

    def _look_up(self, ids: NDArray[np.int64]) -> Rows:
        self._ready().warn_if_left_out()
        if self._steps_of_model is not None:
            self._check_loaded_model(self._steps_of_model)
        self._steps_of_model = None
        return super()._look_up(ids)

    def _add_gradient(self, rows: Rows) -> None:
        if (padding := self.padding_position(rows.batch)) is not None:
            rows = merged(np.delete(rows.batch.ids, padding), np.delete(rows.values, padding, 0))
        super()._add_gradient(rows)
