"""Chooses one writer among the ranks whose ModelCheckpoint or BackupAndRestore has the same file.

Equal paths may be different files, on hosts that share no disk. So each rank puts a marker beside
its path, and leaves the writing to a lower rank only if it sees that rank's marker.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import UsageError
from .._job.process_sets import ProcessSet
from .._keras import _internals
from .._keras.optimizers import Step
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


def _claim(path: Any, markers: ExitStack) -> _Claim:
    if "://" in str(path):
        return _Claim(str(path), None)
    resolved = Path(path).resolve()
    folder = next(one for one in (resolved, *resolved.parents) if one.is_dir())
    marker = markers.enter_context(tempfile.NamedTemporaryFile(prefix=".byteps_like-", dir=folder))  # noqa: SIM115
    return _Claim(str(resolved), marker.name)


def _set_writing(callback: Any, writes: bool) -> None:
    """A callback that does not write still restores a backup, and keeps track of the best value."""
    _internals.set_saving(callback, writes)
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        deletes = vars(callback).pop(_DELETED_BEFORE, callback.delete_checkpoint)
        callback.delete_checkpoint = deletes and writes
        if not writes:
            vars(callback)[_DELETED_BEFORE] = deletes


def choose_writers(callbacks: Sequence[Any], steps: Sequence[Step]) -> ProcessSet | None:
    """At the start of fit(), keep all but the lowest rank from writing each file.

    Args:
        callbacks: This rank's. Other ranks may have others.
        steps: Those of the model's wrapped optimizers.

    Returns:
        The ranks that train together, if several of them have the same path. Otherwise None.
    """
    savers = [callback for callback in callbacks if _path_of(callback)]
    for callback in savers:
        _set_writing(callback, True)
    # Asynchronous ranks wait for no other, and need not even call fit() equally often.
    if not steps or asynchronous.is_enabled() or trains_alone(ranks := steps[0].ranks):
        return None
    with ExitStack() as markers:
        own = [_claim(_path_of(callback), markers) for callback in savers]
        of_ranks = [one or [] for one in allgather_object(own, "the files of fit()", ranks)]
        paths = [path for claims in of_ranks for path in {claim.path for claim in claims}]
        if len(set(paths)) == len(paths):
            return None
        lower = [claim for claims in of_ranks[: ranks.rank()] for claim in claims]
        taken = [claim for claim in own if any(map(claim.is_same_file_as, lower))]
        # This also keeps the markers until every rank has looked for them.
        shared = allgather_object([claim.path for claim in taken], "the shared files", ranks)
    if (first := next(filter(None, shared), None)) and any(step.local.mark() for step in steps):
        raise UsageError(
            f"Several ranks would save to {first[0]}, but each has local variables of its own. "
            "Put the rank into the callback's path."
        )
    for callback, claim in zip(savers, own, strict=True):
        _set_writing(callback, claim not in taken)
    return ranks
