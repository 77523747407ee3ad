"""What an optimizer's step exchanges, for a framework that hands over all gradients at once.

optax and Keras on JAX call this from inside their compiled step, and Keras on PyTorch directly.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .._job.generation import Generation
from .._job.state import job
from .._ops import named_tensors
from .._ops.calls import AnyCompressor, check_compressor, check_passes, trains_alone
from .._ops.codecs import Codec
from .._ops.collectives import Collectives
from .._ops.operations import Call, Kind, Op
from . import drift
from .step_counts import NOT_DUE, StepCounts


class Exceptions(NamedTuple):
    """The names of the gradients that are not simply summed.

    Attributes:
        absent: This rank has none, and gives zeros.
        local: Each rank has a variable of its own, so the gradient is not sent.
        ranges: Those of float8 layers, which are not gradients. Their maximum counts.
    """

    absent: Collection[str] = ()
    local: Collection[str] = ()
    ranges: Collection[str] = ()


class BlockingStep:
    """Accumulates one optimizer's gradients, and combines them over the ranks.

    Args:
        collectives: Those for the framework's tensors.
        call: The ranks, the op and the scale factors.
        compression: How gradients are encoded for sending.
        name: The prefix of the gradients' names.
        passes: How many backward passes make a step.
        averages_passes: Whether their gradients are averaged, or else summed.
        scales_local: Whether a local gradient is divided by the number of ranks.
        compares: Whether the ranks compare their weights.

    Attributes:
        counter: Its key among the `StepCounts`.
    """

    def __init__(
        self,
        collectives: Collectives[Any],
        call: Call,
        compression: AnyCompressor,
        name: str | None,
        *,
        passes: int = 1,
        averages_passes: bool = False,
        scales_local: bool = True,
        compares: bool = True,
    ) -> None:
        check_compressor(compression)
        check_passes(passes)
        self.ranks, self.compression = call.process_set, compression
        self.name, self.passes, self.compares = name or "Gradient", passes, compares
        self.counter = next(job.component(StepCounts).optimizer_ids)
        self._collectives, self._call = collectives, call
        self._averages_passes, self._scales_local = averages_passes, scales_local
        self._totals: dict[str, Any] = {}
        self._absent: set[str] = set()  # From every pass so far.
        self._passes_done = 0
        self._generation: weakref.ref[Generation] | None = None  # That of those passes.

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank to exchange with."""
        return trains_alone(self.ranks, self.compression)

    def count(self) -> int:
        """Count a pass. Return the number of the comparison that is due, or NOT_DUE."""
        if not self.compares or trains_alone(self.ranks):
            return NOT_DUE
        return job.component(StepCounts).count(self.counter)

    def compare(
        self, weights: Mapping[str, drift.Fingerprint], rates: Sequence[Any], how_to_broadcast: str
    ) -> None:
        """Make a comparison that is due. `rates` has the learning rate, if that is known."""
        named_rates = drift.name_rates([float(rate) for rate in rates])
        name = f"{self.name}: the comparison"
        drift.compare(weights, named_rates, self.ranks, name, how_to_broadcast)

    def combine(
        self,
        gradients: Mapping[str, Any],
        exceptions: Exceptions,
        lr_and_loss_scale: tuple[float, float],
    ) -> dict[str, Any] | None:
        """Take one pass's gradients. If it is a step's last, return those of all ranks' passes.

        The result lacks the gradients that were absent everywhere.
        """
        if self.passes > 1:
            if not self._accumulate(gradients, exceptions):
                return None
            gradients = self._take_totals(exceptions)
            exceptions = exceptions._replace(absent=self._absent)
        if self.is_alone:
            return {name: one for name, one in gradients.items() if name not in exceptions.absent}
        share = 1 / self.ranks.size() if self._scales_local else 1
        own = {n: gradients[n] * share for n in exceptions.local if n not in exceptions.absent}
        shared = {name: one for name, one in gradients.items() if name not in exceptions.local}
        sent = named_tensors.agree(self.name, self.ranks, shared, exceptions.absent)
        ranges = {name: shared[name] for name in sent if name in exceptions.ranges}
        sums = {name: shared[name] for name in sent if name not in ranges}
        return own | self._sum(sums, lr_and_loss_scale) | self._largest(ranges)

    def _accumulate(self, gradients: Mapping[str, Any], exceptions: Exceptions) -> bool:
        """Add a pass to the totals, and return whether it completes a step."""
        generation = weakref.ref(job.generation)
        if generation != self._generation:  # A newcomer has counted no pass.
            self._generation, self._passes_done = generation, 0
        if self._passes_done == 0:
            self._totals, self._absent = {}, set(exceptions.absent)
        self._absent.intersection_update(exceptions.absent)
        for name, gradient in gradients.items():
            total = self._totals.get(name, 0)  # Adding to 0 copies, and the caller reuses memory.
            if name in exceptions.ranges:
                self._totals[name] = gradient * (gradient > total) + total * (gradient <= total)
            else:
                self._totals[name] = total + gradient
        self._passes_done = (self._passes_done + 1) % self.passes
        return self._passes_done == 0

    def _take_totals(self, exceptions: Exceptions) -> dict[str, Any]:
        totals, self._totals = self._totals, {}
        if self._averages_passes:
            for name in totals.keys() - set(exceptions.ranges):
                totals[name] /= self.passes
        return totals

    def _sum(self, gradients: dict[str, Any], factors: tuple[float, float]) -> dict[str, Any]:
        prefix = f"{self.name}."
        if isinstance(self.compression, Codec):
            prefix += self.compression._prefix_for(self.counter)
        named = {prefix + name: gradient for name, gradient in gradients.items()}
        call = self._call._replace(lr_and_loss_scale=factors)
        sums = named_tensors.exchange(self._collectives, call, named, self.compression)
        return {name: sums[prefix + name] for name in gradients}

    def _largest(self, ranges: dict[str, Any]) -> dict[str, Any]:
        call = Call(Kind.ALLREDUCE, self.ranks, Op.MAX)
        return named_tensors.exchange(self._collectives, call, ranges) if ranges else {}
