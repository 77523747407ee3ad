"""Tables in TensorFlow: a lookup, and a wrapped Keras optimizer's step on its gradient.

A *placeholder* is a variable of one row that stands for a table. Its gradient is an IndexedSlices
with the table's own ids. A wrapped optimizer pushes those rows to the table, and gives Keras a
*stand-in* that has the gradient's norm. Keras then unscales, checks and clips the stand-in as any
gradient. What has become of it when it reaches `update_step` is the factor for the table's step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from .._errors import UsageError
from .._job import basics
from .._job.process_sets import ProcessSet
from .._keras import _internals as keras_internals
from .._keras import optimizers
from .._keras.variables import innermost, notes_of
from .._tables import rules, stepping
from .._tables.layers import LayerTable
from .._tables.rules import Rule, RuleKind, Update
from . import _internals
from ._exchange import custom_gradient, unconverted
from ._step import DistributedStep


@unconverted
def look_up(table: LayerTable, placeholder: Any, ids: tf.Tensor) -> tf.Tensor:
    """Return the rows of integer ids, in float32."""
    if _internals.is_in_xla_function():
        raise UsageError(
            f'XLA cannot compile a lookup in table "{table.name}". Set jit_compile=False.'
        )

    def pull(wanted: NDArray[Any], stamps: NDArray[np.float32]) -> NDArray[np.float32]:
        table.check_stamp(int(stamps[0, 0]))
        return table.pull(wanted)

    def rows_of(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], tf.IndexedSlices]]:
        # The last step ends by writing the placeholder, so this comes after it.
        rows = tf.numpy_function(pull, [ids, value], tf.float32)
        rows.set_shape(ids.shape.concatenate([table.width]))

        def gradient(of_rows: Any) -> tf.IndexedSlices:
            values = tf.reshape(tf.convert_to_tensor(of_rows), [-1, table.width])
            flat_ids = tf.reshape(tf.cast(ids, tf.int64), [-1])
            return tf.IndexedSlices(values, flat_ids, tf.constant([1, table.width], tf.int64))

        return rows, gradient

    return custom_gradient(rows_of)(tf.convert_to_tensor(keras_internals.tf_variable(placeholder)))


def _rule_of(optimizer: Any, variable: Any) -> Callable[[float], Update]:
    """The table's update at each learning rate. Raises UsageError if the servers have none."""
    held, kind, known = _table_of(variable), type(optimizer), tf.keras.optimizers
    table = f'Table "{held.name}"'
    if kind not in (known.SGD, known.Adagrad, known.Ftrl, known.Adam, known.AdamW):
        raise UsageError(
            f"{table} cannot be trained by {kind.__name__}. Use SGD, Adagrad or Ftrl, or with "
            "lazy=True also Adam or AdamW."
        )
    for option in ("amsgrad", "clipvalue", "use_ema", "gradient_accumulation_steps"):
        if getattr(optimizer, option, None):
            other = " Use backward_passes_per_step." if option.endswith("steps") else ""
            raise UsageError(f"{table} cannot be trained with {option}.{other}")
    if getattr(optimizer, "learning_rate_power", -0.5) != -0.5:
        raise UsageError(f"{table} can be trained only with learning_rate_power=-0.5.")
    decay = keras_internals.weight_decay_of(optimizer, variable)
    momentum, is_adam = getattr(optimizer, "momentum", 0), issubclass(kind, known.Adam)
    if (decay or momentum or is_adam) and not held.is_lazy:
        what = (
            f"by {kind.__name__}"
            if is_adam
            else f"with {'momentum' if momentum else 'weight_decay'}"
        )
        raise UsageError(
            f"{table} cannot be trained {what}, which would move every row in every step. Use "
            "Adagrad, or give the layer lazy=True to move only the rows that have a gradient."
        )
    adagrad = held.adagrad_kind(kind is known.Adagrad, kind.__name__)

    def at(lr: float) -> Update:
        rule = Rule(RuleKind.SGD, lr, shrink=1 - lr * decay)
        if is_adam:
            rule = rule._replace(kind=RuleKind.ADAM, eps=optimizer.epsilon)
            return rules.adam(rule, optimizer.beta_1, optimizer.beta_2)
        if kind is known.Ftrl:
            return rules.ftrl(
                rule._replace(offset=optimizer.initial_accumulator_value),
                optimizer.l1_regularization_strength,
                optimizer.l2_regularization_strength,
                optimizer.l2_shrinkage_regularization_strength,
                optimizer.beta,
            )
        if kind is known.Adagrad:
            offset = optimizer.initial_accumulator_value + optimizer.epsilon
            rule = rule._replace(kind=adagrad, offset=offset)
        elif momentum:  # Keras keeps the rate inside the velocity.
            rule = rule._replace(kind=RuleKind.MOMENTUM, lr=1.0, gain=lr, momentum=momentum)
            rule = rule._replace(nesterov=optimizer.nesterov)
        return rules.constant(rule)

    return at


class TableStep:
    """The part of one call of a wrapped optimizer that concerns its tables.

    Args:
        optimizer: The optimizer, inside any LossScaleOptimizer.
        pairs: The placeholders' gradients with their variables. Other ranks may have a gradient
            where this one has None.
        ranks: The ranks that train together.
        factor: What the average of the ranks' gradients is to be multiplied by, given `size()`.
    """

    def __init__(
        self,
        optimizer: Any,
        pairs: Sequence[tuple[Any, Any]],
        ranks: ProcessSet,
        factor: Callable[[int], float],
    ) -> None:
        self._optimizer, self._factor = optimizer, factor
        self._placeholders = [variable for _, variable in pairs]
        self._tables = [_table_of(variable) for variable in self._placeholders]
        clips = optimizer.clipnorm or optimizer.global_clipnorm
        self._needs_norms = bool(clips) or optimizers.checks_for_overflow()
        self._tables[0].check_all_train(ranks)
        for table, (gradient, _) in zip(self._tables, pairs, strict=True):
            if gradient is None:
                continue
            if not isinstance(gradient, tf.IndexedSlices):
                raise UsageError(
                    f'The gradient of table "{table.name}" has lost its ids. TensorFlow drops them '
                    "in a dense sum, and on the way out of an inner tf.function, branch or loop."
                )
            tf.numpy_function(table.push, [gradient.indices, gradient.values], [])

    def stand_ins(self, is_due: Any) -> list[tf.Tensor]:
        """One gradient for each placeholder. It begins with the norm, or 1 if none is needed."""

        def measure(due: NDArray[np.bool_]) -> NDArray[np.float32]:
            norms = np.ones(len(self._tables), np.float32)
            for index, table in enumerate(self._tables):
                if due and self._needs_norms:
                    norm = stepping.gradient_norm(table._stored, 2)
                    norms[index] = norm * self._factor(basics.size())
            return norms

        self._norms = tf.numpy_function(measure, [is_due], tf.float32)
        return [
            self._norms[index] * tf.one_hot([0], table.width)
            for index, table in enumerate(self._tables)
        ]

    def update(self, is_due: Any, plain_update: Callable[[], Any]) -> Any:
        """Call `plain_update`, and step the tables where it would update their placeholders."""
        plain_step, waiting = self._optimizer.update_step, {}

        def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
            if (table := notes_of(variable).table) is None:
                plain_step(gradient, variable, learning_rate)
                return
            waiting[table.name] = gradient[0, 0]
            if len(waiting) == len(self._tables):
                stand_ins = tf.stack([waiting.pop(table.name) for table in self._tables])
                # Only by now is the optimizer sure to be built, and to say which variables decay.
                at_rate = [_rule_of(self._optimizer, one) for one in self._placeholders]
                step = functools.partial(self._step, at_rate)
                tf.numpy_function(step, [stand_ins, self._norms, learning_rate], [])

        for table in self._tables:
            table.is_in_wrapped_step = True
        vars(self._optimizer)["update_step"] = update_step
        try:
            outcome = plain_update()
        except Exception:
            self._drop_gradients(np.array(tf.executing_eagerly()))
            raise
        finally:
            del vars(self._optimizer)["update_step"]
            for table in self._tables:
                table.is_in_wrapped_step = False
        # The update may be in a branch, or the next step in a loop. TensorFlow orders those only by
        # the variables that they use.
        with tf.control_dependencies([tf.convert_to_tensor(self._optimizer.iterations)]):
            stamps = tf.numpy_function(self._end_step, [is_due], tf.float32)
        for index, variable in enumerate(self._placeholders):
            variable.assign(tf.fill(variable.shape, stamps[index]))
        return outcome

    def _step(
        self,
        at_rate: list[Callable[[float], Update]],
        stand_ins: NDArray[Any],
        norms: NDArray[Any],
        lr: NDArray[Any],
    ) -> None:
        updates = {}
        for table, rule, after, before in zip(self._tables, at_rate, stand_ins, norms, strict=True):
            is_known = before != 0 and math.isfinite(before)
            scale = float(after) / float(before) if is_known else 1.0
            table._stored.gradient.scale = scale * self._factor(basics.size())
            updates[table._stored] = rule(float(lr))
        stepping.step(updates)

    def _end_step(self, is_due: NDArray[np.bool_]) -> NDArray[np.float32]:
        self._drop_gradients(is_due)
        return np.array([table.stamp() for table in self._tables], np.float32)

    def _drop_gradients(self, is_due: NDArray[np.bool_]) -> None:
        """A step that was due may have been skipped or refused, and then left its gradients."""
        for table in self._tables if is_due else ():
            table._stored.gradient.clear()


def _table_of(variable: Any) -> LayerTable:
    """The table that a placeholder stands for."""
    table = notes_of(variable).table
    assert table is not None
    return table


class StepWithTables:
    """A wrapped Keras optimizer's step, which takes the tables' gradients out of the others.

    Args:
        others: The step for all other variables.
        optimizer: The optimizer.
    """

    def __init__(self, others: DistributedStep, optimizer: Any) -> None:
        self._others, self._optimizer = others, innermost(optimizer)
        self._tables: TableStep | None = None  # From `add_gradients` until `update`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._others, name)

    def add_gradients(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        """As in `DistributedStep`. A table's average is its stand-in."""
        indices = [index for index, one in enumerate(variables) if notes_of(one).table is not None]
        self._tables = None
        if not indices:
            return self._others.add_gradients(gradients, variables)
        pairs = [(gradients[index], variables[index]) for index in indices]
        self._tables = TableStep(self._optimizer, pairs, self.ranks, self._others.factor)
        rest = [None if index in indices else one for index, one in enumerate(gradients)]
        is_due, averages = self._others.add_gradients(rest, variables)
        for index, stand_in in zip(indices, self._tables.stand_ins(is_due), strict=True):
            averages[index] = stand_in
        return is_due, averages

    def update(
        self,
        is_due: Any,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        plain_update: Callable[[], Any],
    ) -> Any:
        """As in `DistributedStep`."""
        update = functools.partial(self._others.update, is_due, gradients, variables, plain_update)
        tables, self._tables = self._tables, None
        return update() if tables is None else tables.update(is_due, update)
