"""Training that goes on when workers die or join. The plugins' `elastic` modules build on this."""

from __future__ import annotations

import array
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from . import _basics, _resizing
from ._codecs import Codec
from ._errors import HostsUpdatedInterrupt, PeerLostError, UsageError
from ._objects import broadcast_object
from ._operations import Call, Exchange, Kind, start

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]

T = TypeVar("T")


class State:
    """What training needs to go on. A subclass gives `save`, `restore` and `sync`."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        """The arguments are for subclasses that were written for Horovod, which use them."""
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []

    def save(self) -> None:
        """Keep a copy in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """The job's ranks have changed."""

    def commit(self) -> None:
        """Save, and let new workers in. Every rank must call it at the same step."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise HostsUpdatedInterrupt on every rank if new workers wait."""
        if not _basics.is_elastic():
            return
        counts = array.array("i", [_basics.node().has_newcomers, 1])
        start(Call(Kind.ALLREDUCE), {"commit()": Exchange(counts)}).wait()
        have_heard, present = counts
        if have_heard and present == _basics.size():  # A rank in join() would not regroup.
            raise HostsUpdatedInterrupt("New workers wait to join, which needs @elastic.run.")

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """They run after each change of the ranks, before the sync, and not on a newcomer."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()


class ObjectState(State):
    """Each keyword becomes an attribute, whose value may be anything that can be pickled."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **values: Any) -> None:
        super().__init__(bcast_object, get_rank)
        for name, value in values.items():
            if hasattr(self, name):
                raise UsageError(f"A state cannot hold {name!r}, which is one of its own names.")
            if isinstance(value, Codec):
                raise UsageError(
                    f"{name!r} is a compressor, whose state starts from zero when the ranks "
                    "change. Leave it out."
                )
            setattr(self, name, value)
        self._saved = dict.fromkeys(values)
        self.save()

    def save(self) -> None:
        self._saved = {name: self._copy_of(getattr(self, name)) for name in self._saved}

    def restore(self) -> None:
        for name, saved in self._saved.items():
            setattr(self, name, self._reverted(getattr(self, name), saved))

    def sync(self) -> None:
        for name in sorted(self._saved):
            setattr(self, name, self._shared(getattr(self, name), f"State.{name}."))
        self.save()

    # For the plugins, whose models and optimizers change in place.
    def _copy_of(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def _reverted(self, value: Any, saved: Any) -> Any:
        return copy.deepcopy(saved)

    def _shared(self, value: Any, prefix: str) -> Any:
        return broadcast_object(value, 0, f"{prefix}value")


def _sync(state: State, was_first: bool) -> None:
    """Rank 0 is the oldest. Until the first sync, only the first one has the state."""
    with _basics.receiving_state() as had_state:
        if _basics.rank() == 0 and not had_state and not was_first:
            raise PeerLostError(
                "Every rank that had the job's state is lost. Start again from a checkpoint."
            )
        state.sync()


def run(function: Callable[..., T]) -> Callable[..., T]:
    """Sync the state, which is the first argument, and call the function.

    If a rank is lost, the others go back to the last commit and call it again. The same happens at
    a commit when new workers wait, without going back. That needs BYTEPS_MIN_RANKS.
    """

    @functools.wraps(function)
    def keep_going(state: State, *arguments: Any, **options: Any) -> T:
        if not isinstance(state, State):
            raise UsageError(f"The first argument must be a State, not {type(state).__name__}.")
        has_changed, was_first = False, _basics.rank() == 0 and not _basics.lacks_state()
        while True:
            node = _basics.node()
            try:
                if has_changed and not _basics.lacks_state():
                    state.on_reset()
                _sync(state, was_first)
                return function(state, *arguments, **options)
            except HostsUpdatedInterrupt:
                is_spoilt = False
            except Exception:  # A framework may have wrapped the error in one of its own.
                if not node.in_recess:
                    raise
                is_spoilt = True
            _resizing.regroup()
            has_changed = True
            if is_spoilt:
                state.restore()

    return keep_going
