"""Starts and stops a rank's recording, and writes the files that BytePS and Horovod would."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path

from .._config.settings import Settings, folder_beside
from .._errors import ConfigError, Error, UsageError
from .._log import logger
from .._native import core

_FOR_EVER = (1 << 64) - 1
_CONVERSION_TIMEOUT = 60.0
_MAX_BYTES_TO_MERGE = 16 << 20  # More would keep the job's end waiting.


def _make_folder(folder: Path, error: type[Error], source: str) -> bytes:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        problem = "" if os.access(folder, os.W_OK | os.X_OK) else "Permission denied"
    except (OSError, ValueError) as refusal:
        problem = getattr(refusal, "strerror", None) or str(refusal)
    if problem:
        raise error(f"{source} needs the folder {folder}, which cannot be written: {problem}.")
    return os.fsencode(folder.absolute())


def prepare(settings: Settings) -> None:
    """Make the folder for recordings before the rank enters, so that a bad one fails at once."""
    if settings.recordings is not None:
        source = "HOROVOD_TIMELINE" if settings.timeline_file else "BYTEPS_TRACE_DIR"
        _make_folder(settings.recordings, ConfigError, source)


def _warn_on_error(write: Callable[[], None], path: Path) -> None:
    try:
        write()
    except (Error, OSError) as error:
        logger.warning(f"{path} was not written: {error}")


class Timeline:
    """One rank's recording. A trace that was asked for goes on in the next generation."""

    def __init__(self) -> None:
        self._trace: Path | None = None  # The file of start_timeline() or HOROVOD_TIMELINE.
        # On rank 0, for each trace: this rank's own recording, and its generation.
        self._recordings: dict[Path, tuple[Path, int]] = {}
        self._converter: threading.Thread | None = None

    @property
    def is_recording(self) -> bool:
        """Whether the rank records, or will once the job has come to the first recorded step."""
        return self._trace is not None or bool(self._converter and self._converter.is_alive())

    def enter(self, node: core.Node, settings: Settings) -> None:
        """Start what the variables, or an earlier generation, have asked for."""
        if trace := self._trace or settings.timeline_file:
            self.start(node, trace)
        elif settings.trace_on:
            folder = Path(settings.trace_dir).absolute()
            steps = settings.trace_start, settings.trace_end
            recording = Path(os.fsdecode(node.record(os.fsencode(folder), *steps)))
            target = folder / str(settings.local_rank) / "comm.json"
            self._converter = threading.Thread(
                target=self._convert, args=[node, recording, target], name="bps-trace", daemon=True
            )
            self._converter.start()

    @staticmethod
    def _convert(node: core.Node, recording: Path, target: Path) -> None:
        """Write BytePS's comm.json as soon as the steps that it covers are recorded."""
        node.wait_recorded()
        from .._recording import comm_json

        _warn_on_error(lambda: comm_json.write(recording, target), target)

    def start(self, node: core.Node, trace: str | Path) -> None:
        """Record until further notice, for the file `trace`."""
        folder = _make_folder(folder_beside(trace), UsageError, "start_timeline()")
        self.stop(node)
        self._trace = Path(trace).absolute()
        recording = Path(os.fsdecode(node.record(folder, 0, _FOR_EVER)))
        if node.member.rank == 0:
            self._recordings[self._trace] = recording, node.generation

    def stop(self, node: core.Node) -> None:
        """End the recording. Rank 0 writes the trace from what all have recorded so far."""
        trace = self._trace
        self._end_recording(node)
        self._trace = None
        if trace is not None and trace in self._recordings:
            self._merge(trace)

    def leave(self, node: core.Node, comes_back: bool) -> None:
        """Write each trace again, since only now have all other roles ended their recordings."""
        self._end_recording(node)
        for trace in self._recordings:
            self._merge(trace)
        self._recordings.clear()
        self._trace = self._trace if comes_back else None

    def _end_recording(self, node: core.Node) -> None:
        node.stop_recording()
        if self._converter is not None:
            self._converter.join(_CONVERSION_TIMEOUT)
            self._converter = None

    def _merge(self, trace: Path) -> None:
        own, generation = self._recordings[trace]
        target = trace.with_stem(f"{trace.stem}.g{generation}") if generation else trace
        _warn_on_error(lambda: _write_trace(own, target), target)


def _write_trace(own: Path, trace: Path) -> None:
    from .._recording import perfetto, recordings

    job = own.name.partition("-")[0]
    # Jobs of one rank all have the id 0.
    files = list(own.parent.glob(f"{job}-{recordings.GLOB}")) if int(job, 16) else [own]
    if sum(file.stat().st_size for file in files) > _MAX_BYTES_TO_MERGE:
        raise Error(f"The recordings are long. Run `bps timeline {own.parent}`.")
    perfetto.write(recordings.read_all(files), trace)
