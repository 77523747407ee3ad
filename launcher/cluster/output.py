"""Shows what the roles write, line by line behind their labels, and keeps their log files."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from pathlib import Path

from byteps_like import ConfigError

from .terminal import Terminal

_LONGEST_LINE = 1 << 20
_LAST_LINES = 15
_STREAMS = ("stdout", "stderr")


class Output:
    def __init__(self, folder: Path | None, timestamps: bool) -> None:
        self._folder, self._timestamps = folder, timestamps
        self.terminal = Terminal()
        self._unfinished: dict[tuple[str, str], bytes] = {}
        self._last: dict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))
        self._last_writer = ""
        self._logs: set[Path] = set()
        if folder is not None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"Cannot make the folder {folder}: {error.strerror}.") from None

    def begin(self, label: str) -> None:
        """So that no log of an earlier job is left under that name."""
        for stream in _STREAMS:
            self._log(label, stream, b"")

    def write(self, label: str, stream: str, data: bytes) -> None:
        self._log(label, stream, data)
        # A carriage return ends a line too, or a progress bar would show only when it is full.
        lines = (self._unfinished.pop((label, stream), b"") + data).splitlines(keepends=True)
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            if len(lines[-1]) < _LONGEST_LINE:
                self._unfinished[label, stream] = lines.pop()
            else:
                lines[-1] += b"\n"
        self._show(label, stream, lines)

    def finish(self, label: str) -> None:
        for stream in _STREAMS:
            if rest := self._unfinished.pop((label, stream), b""):
                self._show(label, stream, [rest + b"\n"])

    def repeat_last_words(self, label: str) -> None:
        """A traceback is otherwise buried under those of the ranks that have lost this one."""
        if (lines := self._last.get(label)) and self._last_writer != label:
            self.terminal.tell(f"The last that [{label}] wrote to stderr:")
            self._show(label, "stderr", [line.rstrip(b"\r\n") + b"\n" for line in lines])

    def _show(self, label: str, stream: str, lines: list[bytes]) -> None:
        if not lines:
            return
        stamp = time.strftime("%Y-%m-%d %H:%M:%S ") if self._timestamps else ""
        prefix = f"{stamp}[{label}] ".encode()
        self.terminal.write(stream, b"".join(prefix + line for line in lines))
        self._last_writer = label
        if stream == "stderr":
            self._last[label].extend(lines)

    def _log(self, label: str, stream: str, data: bytes) -> None:
        if self._folder is None:
            return
        path = self._folder / (f"rank.{label}/{stream}" if label.isdigit() else f"{label}.{stream}")
        try:
            if path not in self._logs:
                path.parent.mkdir(exist_ok=True)
            with path.open("ab" if path in self._logs else "wb") as file:
                file.write(data)
            self._logs.add(path)
        except OSError as error:  # A full disk is no reason to stop the training.
            self.terminal.tell(f"Cannot write {path}: {error.strerror}. The logs end here.")
            self._folder = None
