"""Chooses one writer among the ranks whose ModelCheckpoint or BackupAndRestore has the same file.

Equal paths may be different files, on hosts that share no disk. So each rank puts a marker beside
its path, and leaves the writing to a lower rank only if it sees that rank's marker.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import UsageError
from .._job.process_sets import ProcessSet
from .._keras import _internals
from .._keras.variables import notes_of
from .._ops.calls import trains_alone
from .._ops.objects import allgather_object
from .._training import asynchronous
from ._backends import keras

_DELETED_BEFORE = "_byteps_like_delete_checkpoint"


class _Claim(NamedTuple):
    """A path that a rank's callback would write."""

    path: str
    marker: str | None  # None for a URL, which is the same file everywhere.

    def is_same_file_as(self, other: _Claim) -> bool:
        return self.path == other.path and (other.marker is None or os.path.exists(other.marker))


def _path_of(callback: Any) -> Any:
    if not _internals.can_keep_from_saving(callback):
        return None
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return callback.filepath
    return callback.backup_dir if isinstance(callback, keras.callbacks.BackupAndRestore) else None


def _resolved(path: Any) -> str:
    return str(path) if "://" in str(path) else str(Path(path).resolve())


def _marker_for(path: str, markers: ExitStack) -> str | None:
    if "://" in path:
        return None
    folder = next(one for one in (Path(path), *Path(path).parents) if one.is_dir())
    return markers.enter_context(
        tempfile.NamedTemporaryFile(prefix=".byteps_like-", dir=folder)
    ).name


def _set_writing(callback: Any, writes: bool) -> None:
    """A callback that does not write still restores a backup, and keeps track of the best value."""
    _internals.set_saving(callback, writes)
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        deletes = vars(callback).pop(_DELETED_BEFORE, callback.delete_checkpoint)
        callback.delete_checkpoint = deletes and writes
        if not writes:
            vars(callback)[_DELETED_BEFORE] = deletes


class Sharing(NamedTuple):
    """The outcome of `choose_writers`.

    Attributes:
        ranks: The ranks that train together.
        written_for_others: The paths that this rank writes, and higher ranks do not.
    """

    ranks: ProcessSet
    written_for_others: list[str]

    def check_can_end_early(self) -> None:
        """Raise UsageError if the ranks that train on would be left without a writer."""
        if self.written_for_others:
            raise UsageError(
                f"This rank has ended fit() before the others, but it saves to "
                f"{self.written_for_others[0]} for them too. Give the lowest rank the most steps, "
                "or put the rank into the callback's path."
            )


def choose_writers(
    callbacks: Sequence[Any], model: Any, ranks: ProcessSet | None
) -> Sharing | None:
    """At the start of fit(), keep all but the lowest of `ranks` from writing each file.

    The ranks may have different callbacks. Returns None if no two of them have the same path.
    """
    savers = [callback for callback in callbacks if _path_of(callback)]
    for callback in savers:
        _set_writing(callback, True)
    # Asynchronous ranks wait for no other, and need not even call fit() equally often.
    if ranks is None or asynchronous.is_enabled() or trains_alone(ranks):
        return None
    # This also waits for a writer that is still deleting the last fit()'s backup.
    paths = [_resolved(_path_of(callback)) for callback in savers]
    everybodys = [path for own in _gather(set(paths), "paths", ranks) for path in own]
    if len(set(everybodys)) == len(everybodys):
        return None
    with ExitStack() as markers:
        own = [_Claim(path, _marker_for(path, markers)) for path in paths]
        lower = [one for claims in _gather(own, "markers", ranks)[: ranks.rank()] for one in claims]
        left = [claim.path for claim in own if any(map(claim.is_same_file_as, lower))]
        # This also keeps the markers until every rank has looked for them.
        shared = [path for theirs in _gather(left, "shared files", ranks) for path in theirs]
    if shared and any(notes_of(weight).is_local for weight in model.weights):
        raise UsageError(
            f"Several ranks would save to {shared[0]}, but each has local variables of its own. "
            "Put the rank into the callback's path."
        )
    for callback, path in zip(savers, paths, strict=True):
        _set_writing(callback, path not in left)
    return Sharing(ranks, [path for path in paths if path in shared and path not in left])


def _gather(items: Collection[Any], what: str, ranks: ProcessSet) -> list[Collection[Any]]:
    """A rank that waits in join() has none."""
    return [one or () for one in allgather_object(items, f"the {what} of fit()", ranks)]
