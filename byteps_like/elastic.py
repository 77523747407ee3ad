"""Elastic training, which goes on when workers die or when new ones come.

Keep everything that training needs in a `State`, decorate the training function with `run`, and
call `commit()` now and then:

```python
@bps.elastic.run
def train(state):
    while state.step < 10_000:
        state.weights -= 0.1 * bps.allreduce(gradient(state.weights), name="gradient")
        state.step += 1
        if state.step % 50 == 0:
            state.commit()


bps.init()
train(bps.elastic.ObjectState(weights=weights, step=0))
```

A job is elastic if it is started with `bps run --min-np`, or with `BYTEPS_MIN_RANKS`. The plugins'
`elastic` modules add states for their models and optimizers. In any job, `State.store_commits`
sends commits to disk too, so that the job goes on when it is started again.
"""

from __future__ import annotations

import array
import copy
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ._compression import snapshots
from ._errors import HostsUpdatedInterrupt, PeerLostError, UsageError
from ._job import basics
from ._job.state import job
from ._ops.codecs import Codec
from ._ops.handles import void_handles
from ._ops.objects import broadcast_object
from ._ops.operations import Call, Exchange, Kind, start, whole_number
from ._tables.commits import commits
from ._tables.registry import drain
from ._text import listed
from ._training import resizing
from ._training.carried_compressors import carried
from ._training.stored_commits import StoredCommits, agree_on_storing

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]

T = TypeVar("T")


class State:
    """The base class for what training needs in order to go on after the ranks have changed.

    Most scripts use `ObjectState`, or their plugin's state. A subclass of your own must implement
    `save`, `restore` and `sync`. For `store_commits` it also needs `to_disk` and `from_disk`.

    Args:
        bcast_object: Kept as `self._bcast_object`, for subclasses that were written for Horovod.
        get_rank: Kept as `self._rank`, for the same reason.
    """

    _stored_commits: StoredCommits | None = None

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []

    def save(self) -> None:
        """Keep a copy of the state in this rank's memory. `commit` calls this."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the copy that `save` has kept. `run` calls this after a rank is lost."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the state of rank 0. `run` calls this before the training function."""
        raise NotImplementedError

    def reset(self) -> None:
        """React to a change of the ranks. This does nothing, and a subclass may override it."""

    def to_disk(self) -> Any:
        """Return the present state as something that can be pickled, for `store_commits`.

        Only rank 0 calls this, so it must exchange nothing.
        """
        raise NotImplementedError

    def from_disk(self, stored: Any) -> None:
        """Take a state that comes from the disk. `run` calls this on every rank, before `sync`.

        Args:
            stored: What `to_disk` has returned, perhaps in a job with another number of ranks.
        """
        raise NotImplementedError

    def store_commits(self, folder: str | os.PathLike[str], every: int = 1) -> None:
        """Have commits go to disk too, and have `run` begin with the newest one that is there.

        Call it on every rank, before the function of `run`. The job need not be elastic. A stored
        commit has rank 0's state, the job's tables and the compressors' state. It replaces the one
        before it only when it is whole, and a job of any size can go on from it.

        Example:
            ```python
            state = bps.elastic.ObjectState(weights=weights, step=0)
            state.store_commits("commits", every=10)
            train(state)
            ```

        Args:
            folder: A folder for this job alone, which is made if need be. Rank 0 writes to it, and
                one rank that has it is enough for reading. Its files are pickles, so use only a
                folder that you trust.
            every: One commit in so many goes to disk.

        Raises:
            UsageError: `every` is not a whole number of at least 1, training has begun, or the
                class has a `save` of its own without `to_disk` and `from_disk`.
        """
        if whole_number(every, "every", 64) < 1:
            raise UsageError(f"every must be at least 1, not {every!r}.")
        if job.is_in_elastic_function:
            raise UsageError("Call store_commits() before the function of elastic.run, not in it.")
        _check_hooks(type(self))
        self._stored_commits = StoredCommits(Path(folder).absolute(), int(every))

    def commit(self, store: bool = False) -> None:
        """Save the state, and let new workers in. Every rank must call this at the same step.

        If a rank is lost later, training goes back to this point. So do the job's tables and the
        compressors' state.

        Args:
            store: Write this commit to the folder of `store_commits`, even if it is not its turn.

        Raises:
            HostsUpdatedInterrupt: New workers are waiting. Let it through to `run`.
            UsageError: The commit is to be stored, but `run` has not been given a folder.
            Error: The commit cannot be written. Every rank raises it, and the folder still has
                the commit that it had.
        """
        disk = self._stored_commits
        if store and disk is None:
            raise UsageError("commit(store=True) needs a folder. Name one with store_commits().")
        job.settle_components()
        goes_to_disk = disk is not None and disk.count_commit(store)
        is_needed = job.is_elastic or goes_to_disk
        snapshot = snapshots.take() if is_needed and snapshots.are_needed() else {}
        with commits.committing():
            self.save()
            carried.commit(snapshot)
        if disk is not None and goes_to_disk:
            disk.write(self, snapshot)
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Let new workers in, without saving. Every rank must call this at the same step.

        In a job that is not elastic it does nothing.

        Raises:
            HostsUpdatedInterrupt: New workers are waiting. Every rank raises it, for `run`.
        """
        if not job.is_elastic:
            return
        drain()  # The job may regroup next, and every copy of a table must then be up to date.
        counts = array.array("i", [job.node.has_newcomers, 1])
        start(Call(Kind.ALLREDUCE), {"commit()": Exchange(counts)}).wait()
        ranks_that_know, ranks_present = counts
        # A rank that waits in join() is not present, and would not take part in the regrouping.
        if ranks_that_know and ranks_present == basics.size():
            job.settle_components()
            carried.before_regrouping()
            raise HostsUpdatedInterrupt("New workers wait to enter, which needs @elastic.run.")

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Add functions to call after each change of the ranks, as for scaling the learning rate.

        They run on the ranks that were there before, and ahead of `sync`.

        Args:
            callbacks: Functions that take no arguments.
        """
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        """Call `reset`, and then the registered callbacks. `run` calls this after a change."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()


def _check_hooks(kind: type[State]) -> None:
    """Raise UsageError if a class saves more in memory than its hooks for the disk know of."""

    def owner(method: str) -> type:
        return next(base for base in kind.__mro__ if method in vars(base))

    for hook in ("to_disk", "from_disk"):
        if owner(hook) is State or not issubclass(owner(hook), owner("save")):
            raise UsageError(
                f"{kind.__name__} cannot store its commits, because it has a save() of its own but "
                f"no {hook}(). Define to_disk() and from_disk() in it."
            )


class ObjectState(State):
    """A state that holds plain Python values as its attributes.

    Example:
        ```python
        state = bps.elastic.ObjectState(weights=np.zeros(10), step=0)
        state.step += 1
        ```

    Args:
        bcast_object: Accepted for Horovod's scripts. This class does not use it.
        get_rank: Accepted for Horovod's scripts. This class does not use it.
        **values: Each becomes an attribute. A value may be anything that can be pickled.
            Attributes that you add later are not part of the state. A compressor is only kept as
            an attribute, since every commit has its state in any case.

    Raises:
        UsageError: A name is already one of the state's own.
    """

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **values: Any) -> None:
        super().__init__(bcast_object, get_rank)
        for name, value in values.items():
            if hasattr(self, name):
                raise UsageError(f"A state cannot hold {name!r}, which is one of its own names.")
            setattr(self, name, value)
        self._saved = {name: None for name, value in values.items() if not isinstance(value, Codec)}
        self.save()

    def save(self) -> None:
        """Keep a deep copy of each value in this rank's memory."""
        commits.refuse_save_by_script()
        self._saved = {name: self._copy_of(getattr(self, name)) for name in self._saved}

    def restore(self) -> None:
        """Set each value back to what it was at the last `save`, `commit` or `sync`."""
        commits.refuse_restore_by_script()
        for name, saved in self._saved.items():
            setattr(self, name, self._reverted(getattr(self, name), saved))

    def sync(self) -> None:
        """Give every rank the values of rank 0, and save them. Every rank must call this."""
        for name in sorted(self._saved):
            setattr(self, name, self._shared(getattr(self, name), f"State.{name}."))
        self.save()

    def to_disk(self) -> Any:
        """Return a dict of the values, by their names."""
        return {name: self._storable(getattr(self, name)) for name in self._saved}

    def from_disk(self, stored: Any) -> None:
        """Take the values of a stored commit.

        Args:
            stored: What `to_disk` has returned.

        Raises:
            UsageError: It has other names than this state.
        """
        if stored.keys() != self._saved.keys():
            raise UsageError(
                f"Its values are {listed(sorted(stored), 20) or 'none'}, but this state "
                f"has {listed(sorted(self._saved), 20) or 'none'}."
            )
        for name in self._saved:
            setattr(self, name, self._reverted(getattr(self, name), stored[name]))

    # The plugins override the next four, because models and optimizers must change in place.

    def _storable(self, value: Any) -> Any:
        """Return what goes to disk of a value. `_reverted` must accept it."""
        return value

    def _copy_of(self, value: Any) -> Any:
        """Return what `save` keeps of a value."""
        return copy.deepcopy(value)

    def _reverted(self, value: Any, saved: Any) -> Any:
        """Return the attribute's value after `restore`, given the present and the saved one."""
        return copy.deepcopy(saved)

    def _shared(self, value: Any, prefix: str) -> Any:
        """Return rank 0's value. The names of the exchanges start with `prefix`."""
        return broadcast_object(value, 0, f"{prefix}value")


def _sync(state: State, was_first: bool) -> None:
    """Copy the state from rank 0, or raise PeerLostError if even that rank does not have it.

    Survivors come before newcomers, so rank 0 is always the oldest rank. Before the first sync,
    only the job's original rank 0 has the state. `was_first` says that this rank is that one.
    """
    with job.receiving_elastic_state() as had_state:
        if basics.rank() == 0 and not had_state and not was_first:
            raise PeerLostError(
                "Every rank that had the job's state is lost. Start again from a checkpoint."
            )
        carried.hand_over()  # This comes first, since resume() may be waiting in it.
        commits.align()
        disk = state._stored_commits
        agree_on_storing(disk)
        if disk is not None and not disk.has_begun:
            disk.resume(state)
        snapshot = snapshots.take() if job.is_elastic else {}
        with commits.committing():
            state.sync()
            carried.commit(snapshot)
            if disk is not None:
                disk.has_begun = True


def run(function: Callable[..., T]) -> Callable[..., T]:
    """Decorate a training function so that it goes on when the job's ranks change.

    The decorated function first gives every rank the state of rank 0, and then calls `function`.

    - If a rank is lost, the others go back to the last `commit()` and call `function` again.
    - If new workers are waiting, they enter at the next `commit()`. Then `function` is called
      again, and nothing is lost.
    - If the state has a folder from `store_commits`, training begins with the newest commit there.

    So `function` must take its progress from the state, and must read `rank()` and `size()` itself.
    Exchange no tensors before you call it, because the other ranks would not answer a newcomer. In
    a job that is not elastic, `function` runs once and any error passes through.

    Args:
        function: The training function. Its first argument is a `State`.

    Returns:
        A function with the same arguments and the same result. It raises `UsageError` if its first
        argument is not a `State`, or if a stored commit is damaged or does not fit it. It raises
        `PeerLostError` if the job cannot go on.
    """

    @functools.wraps(function)
    def run_until_done(state: State, *arguments: Any, **options: Any) -> T:
        if not isinstance(state, State):
            raise UsageError(f"The first argument must be a State, not {type(state).__name__}.")
        has_changed, was_first = False, basics.rank() == 0 and not job.lacks_elastic_state
        while True:
            node = job.node
            try:
                if has_changed and not job.lacks_elastic_state:
                    state.on_reset()
                _sync(state, was_first)
                job.is_in_elastic_function = True
                return function(state, *arguments, **options)
            except HostsUpdatedInterrupt:
                must_restore = False
            except Exception:  # A framework may have wrapped the error in one of its own.
                if not node.is_regrouping:
                    raise
                must_restore = True
            finally:
                job.is_in_elastic_function = False
            resizing.regroup()
            has_changed = True
            if must_restore:
                void_handles()
                carried.go_back()
                with commits.restoring():
                    state.restore()

    return run_until_done
