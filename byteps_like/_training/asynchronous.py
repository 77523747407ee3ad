"""Asynchronous training: servers hold the weights, and ranks add their changes without waiting.

Each optimizer has a `SharedWeights`. The first rank to step seeds the servers with its weights.
After each local step a rank adds its change there, and gets the servers' weights back.
`finish_async` gives every rank the final weights, and clears the servers.
"""

from __future__ import annotations

import itertools
import math
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._config.settings import setting
from .._errors import MismatchError, StallError, UsageError
from .._job import basics
from .._job.components import Component, Layer
from .._job.process_sets import ProcessSet, global_process_set, group_state
from .._job.state import job
from .._log import logger
from .._ops import barriers
from .._ops.calls import UNCHANGED, AnyCompressor, trains_alone
from .._ops.codecs import Codec
from .._ops.objects import allgather_object
from .._tables.arrays import SharedArrays
from .._tables.holders import Holders, holders
from .._tables.registry import drain

Arrays = Mapping[str, NDArray[Any]]

# Beside the weights, the servers keep two arrays under these names.
_STEPS, _NAMES = "the ranks' steps", "the weights' names"
_DONE = 1 << 40  # A rank adds this to its count of steps, so that nobody waits for it any more.
# The most seconds that one poll adds to a wait. If a poll takes longer, the whole job may have been
# stopped meanwhile, which must not count as a stall.
_MAX_POLL_SECONDS = 0.25


class _Round(Component):
    """The time until the next `finish_async`, in which the servers keep one set of tables.

    Attributes:
        number: How many rounds this generation has had before.
        news_count: What all ranks had heard of the holders when it began. None is the first list.
    """

    layer = Layer.TRAINING

    def __init__(self) -> None:
        self.number = 0
        self.news_count: int | None = None
        self._arrays: dict[str, SharedArrays] = {}

    def arrays(self, name: str) -> SharedArrays:
        if name not in self._arrays:
            known = holders()
            count = known.client.first_news_count if self.news_count is None else self.news_count
            made = SharedArrays(name, self.number, known.processes(count))
            self._arrays.setdefault(name, made)
        return self._arrays[name]

    def end(self, news_counts: list[int]) -> None:
        """Delete the round's tables, which no rank uses any more. -1 is a rank without news."""
        for arrays in self._arrays.values():
            arrays.drop()
        self._arrays, self.number = {}, self.number + 1
        if min(news_counts) >= 0:
            self.news_count = min(news_counts)


def _on_servers(name: str) -> SharedArrays:
    return job.generation.component(_Round).arrays(name)


class _AsyncTraining(Component):
    """This process's asynchronous training. Optimizers outlive a generation, and so does this.

    Attributes:
        serials: Numbers for the shared weights.
        counters: All step counters ever made. Other ranks may wait on one whose optimizer this
            rank has already dropped.
        seeded: The shared weights that the servers hold at present, by their serials.
        holders: For each parameter's id, the shared weights that train it and the parameter itself,
            which keeps the id from being reused.
    """

    layer = Layer.TRAINING

    def __init__(self) -> None:
        self.serials = itertools.count(1)
        self.counters: list[_StepCounter] = []
        self.seeded: dict[int, SharedWeights] = {}
        self.holders: dict[int, tuple[SharedWeights, object]] = {}

    def finish(self) -> None:
        for counter in self.counters:
            if counter.is_in_use or counter.staleness is not None:
                counter.release_the_others()

    def close(self) -> None:
        for shared in list(self.seeded.values()):
            shared.forget()
        for counter in self.counters:
            counter.forget()
        self.holders.clear()


def is_enabled() -> bool:
    """Return whether BYTEPS_ENABLE_ASYNC is set."""
    return bool(setting("is_async"))


def refuse(what: str) -> None:
    """Raise UsageError about the feature `what` if BYTEPS_ENABLE_ASYNC is set."""
    if is_enabled():
        raise UsageError(
            f"{what} does not work with BYTEPS_ENABLE_ASYNC=1, which needs a DistributedOptimizer "
            "or DistributedTrainer with no compression."
        )


def applies(ranks: ProcessSet, compression: AnyCompressor) -> bool:
    """Return whether such an optimizer trains asynchronously. Raises UsageError if it cannot."""
    does_nothing = isinstance(compression, Codec) and not (
        compression._options or compression._wire
    )
    if compression is not UNCHANGED and not does_nothing:
        refuse("Compression")
    return is_enabled() and not trains_alone(ranks)


def _digest(value: object) -> NDArray[Any]:
    return np.array([zlib.crc32(repr(value).encode(errors="replace"))], np.int64)


class _StepCounter:
    """Each rank's number of steps, kept on the servers. It also shows which ranks have finished.

    Attributes:
        staleness: How many steps this rank may be ahead of the slowest. With None there is no
            bound, and steps are not counted.
        is_in_use: Whether other ranks may be training the weights that this counter belongs to.
    """

    def __init__(self, name: str, ranks: ProcessSet, staleness: int | None) -> None:
        self.staleness = staleness
        self.is_in_use = True
        self._name, self._ranks = name, ranks
        self._seen: NDArray[Any] | None = None  # Each rank's steps, as this rank last saw them.

    def count(self, steps: int) -> NDArray[Any]:
        """Add to this rank's count, and return all ranks' counts."""
        counts = np.zeros(self._ranks.size(), np.int64)
        counts[self._ranks.rank()] = steps
        _on_servers(self._name).add({_STEPS: counts})
        self._seen = counts
        return counts

    def wait_for_slowest(self, staleness: int) -> None:
        if self._seen is not None:
            self._wait_for(
                self._seen[self._ranks.rank()] - staleness,
                lambda seconds: (
                    f"has taken no step for {seconds:.0f} s, and BYTEPS_ASYNC_STALENESS="
                    f"{staleness} keeps rank {basics.rank()} waiting for it. A rank that has no "
                    "more steps must call finish_async()."
                ),
            )

    def wait_until_all_have_left(self) -> None:
        self._wait_for(
            _DONE,
            lambda seconds: (
                f"has neither suspended nor ended, {seconds:.0f} s after this rank did."
            ),
        )

    def _wait_for(self, steps: int, describe: Callable[[float], str]) -> None:
        """Poll until every rank has `steps`. `describe` says what the slowest has failed to do."""
        seen, waited = self.count(0) if self._seen is None else self._seen, 0.0
        next_warning = job.generation.settings.stall_warning or math.inf
        while seen.min() < steps:
            text = f"Rank {self._ranks.ranks[seen.argmin()]} {describe(waited)}"
            if 0 < job.generation.settings.stall_timeout < waited:
                raise StallError(text)
            if waited > next_warning:
                next_warning *= 2
                logger.warning(text)
            began = time.monotonic()
            time.sleep(min(waited / 8, 0.02))
            seen = self.count(0)
            waited += min(time.monotonic() - began, _MAX_POLL_SECONDS)

    def release_the_others(self) -> None:
        """Mark this rank as finished, unless the job has shrunk and lacks some of the set."""
        if self._ranks.included() and max(self._ranks.ranks) < basics.size():
            drain()  # Whoever sees the mark must find all of this rank's changes in every copy.
            self.count(_DONE)

    def forget(self) -> None:
        self._seen = None


class _Format(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class SharedWeights:
    """One optimizer's weights on the servers. Every rank must make these in the same order.

    Args:
        ranks: The ranks that train the weights.
        assign: Takes a weight's name and its final values, and writes them into the model.
    """

    def __init__(self, ranks: ProcessSet, assign: Callable[[str, NDArray[Any]], None]) -> None:
        group_state(ranks)  # Checks the set.
        self.ranks = ranks
        self._assign = assign
        self._training = job.component(_AsyncTraining)
        self._serial = next(self._training.serials)
        self._weights = f"asynchronous weights {self._serial}"
        # The counts of steps, and digests of the weights' names, shapes and types.
        self._progress = f"asynchronous progress {self._serial}"
        self._counter = _StepCounter(self._progress, ranks, setting("staleness"))
        self._training.counters.append(self._counter)
        self._formats: dict[str, _Format] = {}  # Of the weights that have been seeded.

    @property
    def names(self) -> list[str]:
        """The names of the weights that the servers hold, sorted."""
        return sorted(self._formats)

    def hold(self, parameters: Mapping[str, object]) -> None:
        """Claim these parameters, or raise UsageError if another optimizer trains one of them.

        The servers would have two copies of it, and each would overwrite the other's changes.
        """
        for name, parameter in parameters.items():
            holder, _ = self._training.holders.setdefault(id(parameter), (self, parameter))
            if holder is not self:
                raise UsageError(
                    f'Two optimizers train "{name}" asynchronously. Call finish_async() between '
                    "them, or give it to only one."
                )

    def seed(self, weights: Arrays, are_all: bool = True) -> None:
        """Give the servers starting values, where no rank has done so yet.

        Args:
            weights: This rank's values. Those that it has already seeded are skipped.
            are_all: Whether these are all of the weights, so that ranks can compare their names.

        Raises:
            MismatchError: An earlier rank had other names, shapes or types.
        """
        new = {name: array for name, array in weights.items() if name not in self._formats}
        if not new:
            return
        formats = {name: _Format(array.shape, array.dtype) for name, array in new.items()}
        own = {name: _digest(one) for name, one in formats.items()}
        own |= {_NAMES: _digest(sorted(new))} if are_all and not self._formats else {}
        first = {name: digest.copy() for name, digest in own.items()}
        _on_servers(self._progress).seed(first)
        if differing := [name for name in own if own[name] != first[name]]:
            what = _NAMES if _NAMES in differing else f'the shape or type of "{differing[0]}"'
            raise MismatchError(f"Rank {basics.rank()} disagrees with another on {what}.")
        _on_servers(self._weights).seed({name: array.copy() for name, array in new.items()})
        self._formats |= formats
        self._training.seeded[self._serial] = self
        self._counter.is_in_use = True

    def add(self, changes: Arrays, is_step: bool = True) -> None:
        """Add the changes to the servers' weights, and overwrite `changes` with the new weights.

        If `is_step`, this counts as a step, and first waits if the rank is too far ahead.
        """
        for name, change in changes.items():
            if (change.shape, change.dtype) != self._formats.get(name):
                raise UsageError(
                    f'"{name}" is not among the weights, or has another shape or type.'
                )
        staleness = self._counter.staleness if is_step else None
        if staleness is not None:
            self._counter.wait_for_slowest(staleness)
        _on_servers(self._weights).add(changes)
        if staleness is not None:
            self._counter.count(1)

    def exchange(self, before: Arrays, after: Arrays, are_all: bool = True) -> Arrays:
        """Take the weights before and after a local step, and return the servers' new weights.

        Without `are_all`, a step comes in several calls. Only the one with the first weight counts.
        """
        self.seed(before, are_all)
        # An infinite weight that has not changed must add 0, and not inf - inf.
        changes = {
            name: np.subtract(after[name], old, out=np.zeros_like(old), where=after[name] != old)
            for name, old in before.items()
        }
        self.add(changes, is_step=are_all or next(iter(self._formats)) in changes)
        return changes

    def fetch_when_all_have_left(self) -> None:
        """Wait until no rank takes steps any more, and write the final weights into the model."""
        self._counter.wait_until_all_have_left()
        self._fetch()

    def conclude(self) -> None:
        """Write the final weights into the model. A later step seeds the servers again."""
        self._fetch()
        self.forget()

    def forget(self) -> None:
        """Note that the servers no longer hold these weights."""
        self._training.seeded.pop(self._serial, None)
        self._formats = {}

    def _fetch(self) -> None:
        weights = {name: np.empty(one.shape, one.dtype) for name, one in self._formats.items()}
        _on_servers(self._weights).read(weights)
        for name, values in weights.items():
            self._assign(name, values)


def finish_async() -> None:
    """Wait until every rank has ended its asynchronous steps, and give all the same weights.

    Call it on every rank, after the last step with `BYTEPS_ENABLE_ASYNC=1` and before you evaluate
    or save the model. Training may go on afterwards. After synchronous training it does only what
    `join()` does, so one script can serve both ways.

    Example:
        ```python
        for batch in own_batches:
            train_on(batch)
        bps.finish_async()
        ```

    Raises:
        MismatchError: The ranks have not trained the same weights, or one has taken no step.
        Error: The job has failed. The subclass and the message name the cause.
    """
    training = job.component(_AsyncTraining)
    for counter in training.counters:
        counter.is_in_use = False
    training.finish()
    drain()
    barriers.join()
    held = {serial: (one.ranks.ranks, one.names) for serial, one in training.seeded.items()}
    everybody = allgather_object(held, "finish_async()")
    for one in everybody:
        for serial, (ranks, names) in one.items():
            if others := [rank for rank in ranks if everybody[rank].get(serial) != (ranks, names)]:
                raise MismatchError(
                    f"Rank {others[0]} has not trained the same weights as the others. Every rank "
                    "must wrap the same optimizers in the same order, and take at least one step."
                )
    for serial in sorted(training.seeded):
        training.seeded[serial].conclude()
    news_count = job.generation.component(Holders).news_count
    job.generation.component(_Round).end(allgather_object(news_count, "finish_async()"))
    for counter in training.counters:
        counter.forget()
    training.holders.clear()


def fetch_final_weights() -> None:
    """Wait for the other ranks' last steps, and take the weights before `suspend()` loses them."""
    training = job.component(_AsyncTraining)
    for counter in training.counters:
        counter.release_the_others()
    for shared in training.seeded.values():
        shared.fetch_when_all_have_left()


class AsyncWeights:
    """NumPy arrays that the ranks train together, without waiting for each other.

    The servers hold the weights, and start from the values of the first rank to come. This needs no
    `BYTEPS_ENABLE_ASYNC`. Every rank must make its `AsyncWeights` in the same order.

    Example:
        ```python
        shared = bps.AsyncWeights({"w": w})
        for batch in own_batches:
            shared.add({"w": -0.1 * gradient(w, batch)})  # Updates w in place.
        bps.finish_async()  # Now w is the same on every rank.
        ```

    Args:
        weights: The arrays by their names. `add` and `finish_async` overwrite them.
        process_set: The ranks that train them. By default they are all of the job's.

    Raises:
        UsageError: `weights` is not a dict of arrays, or `init()` has not been called.
        MismatchError: Another rank has given other names, shapes or types.
    """

    def __init__(self, weights: Arrays, process_set: ProcessSet = global_process_set) -> None:
        is_dict = isinstance(weights, Mapping)
        if not is_dict or not all(isinstance(one, np.ndarray) for one in weights.values()):
            raise UsageError("weights must be a dict of arrays.")
        self._weights = dict(weights)
        self._shared = SharedWeights(process_set, self._assign)
        self._shared.seed(self._weights)

    def _assign(self, name: str, values: NDArray[Any]) -> None:
        self._weights[name][...] = values

    def add(self, changes: Mapping[str, Any]) -> None:
        """Add changes to the servers' weights, and overwrite this rank's arrays with the result.

        This is one step. It waits for other ranks only if `BYTEPS_ASYNC_STALENESS` is set and this
        rank is too far ahead.

        Args:
            changes: What to add, by the weights' names. Weights that are left out stay as they are.

        Raises:
            UsageError: A name is not among the weights, or a change has another shape.
            StallError: The slowest rank has taken no step within `BYTEPS_STALL_TIMEOUT`.
        """
        self._shared.seed(self._weights)
        copies = {
            name: np.array(change, getattr(self._weights.get(name), "dtype", None))
            for name, change in changes.items()
        }
        self._shared.add(copies)
        for name, values in copies.items():
            self._assign(name, values)
