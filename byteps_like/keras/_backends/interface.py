"""Backend: all that the Keras plugin asks of the framework under Keras."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from ..._job.process_sets import ProcessSet
from ..._tables.layers import LayerTable


class Backend(abc.ABC):
    """A back end of Keras. The methods that are not abstract do what suits most of them.

    Attributes:
        plugin: This package's plugin for the framework, which has the collectives.
        has_tables: Whether `look_up` works.
    """

    plugin: ModuleType
    has_tables = False

    @abc.abstractmethod
    def distribute(self, optimizer: Any, **options: Any) -> None:
        """Make an optimizer a DistributedOptimizer. The options are that function's."""

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def to_tensor(self, value: Any) -> Any: ...

    @abc.abstractmethod
    def to_numpy(self, value: Any) -> NDArray[Any]:
        """The present value of a variable, a tensor or a number."""

    @abc.abstractmethod
    def snapshot_of(self, variable: Any) -> Any:
        """The present value of a variable, as a tensor that later steps leave alone."""

    @abc.abstractmethod
    def learning_rate(self, optimizer: Any) -> Any: ...

    @abc.abstractmethod
    def broadcast_variables(
        self, variables: Iterable[Any], root_rank: int, scope: str, ranks: ProcessSet
    ) -> Any: ...

    @abc.abstractmethod
    def compare(
        self, weights: Sequence[Any], rates: Sequence[Any], ranks: ProcessSet, name: str, fix: str
    ) -> None:
        """Raise MismatchError on all of `ranks` if they differ. It ends with the text `fix`."""

    @abc.abstractmethod
    def trace_again(self, model: Any) -> None:
        """Replace the training step's trace, which would miss a change. fit() may be running."""

    def look_up(self, table: LayerTable, placeholder: Any, ids: Any) -> Any:
        """The rows of these ids, whose gradient goes to the variable that stands for the table."""
        raise NotImplementedError

    def evaluated(self, value: Any) -> Any:
        """Return the value, or in a v1 graph of TensorFlow what it evaluates to."""
        return value

    def before_fit(self, model: Any) -> None:  # noqa: B027
        """Adjust a model before Keras makes its training step."""

    def fetch_state(self, model: Any) -> None:  # noqa: B027
        """In the middle of fit(), bring the model's variables up to date."""

    def unlisted_variables(self, attribute: Any) -> list[Any]:
        """The variables in an attribute of a layer that Keras does not count among its weights."""
        return []

    def broadcast_buffers(self, model: Any, root_rank: int, ranks: ProcessSet) -> None:  # noqa: B027
        """Broadcast the model's state that is in no variable."""

    def has_own_metrics(self) -> bool:
        """Whether the results that Keras logs come from this rank's metric variables."""
        return True

    def synchronize_batch_norms(self, outer: Any, ranks: ProcessSet) -> bool:
        """Make layers with `synchronized=True` use all ranks. Return whether any has changed."""
        return False

    def builds_by_tracing(self, model: Any) -> bool:
        """Whether fit() may leave variables for the first step to make, and `trace` can do that."""
        return False

    def trace(self, model: Any, batches: Iterator[Any]) -> tuple[Iterator[Any], Any]:
        """Trace the step, which changes no value. Only where `builds_by_tracing`.

        Returns:
            All of the batches, and the first one if the step could not be traced, or else None.
        """
        raise NotImplementedError
