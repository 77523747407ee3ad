"""Brings a timeline's files from the hosts to the launcher, unless it sees them anyway."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from byteps_like._diagnosis.recordings import GLOB

from .line import BEAT_SECONDS, Line, Message

_PIECE_BYTES = 1 << 20


def _answer(line: Line, kind: str) -> Message | None:
    while not line.is_cut:
        for message in line.wait(BEAT_SECONDS)[0]:
            if message["kind"] == kind:
                return message
    return None


def _pieces(path: Path) -> Iterator[bytes]:
    with suppress(OSError), path.open("rb") as file:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")


class Sender:
    """In an agent. It is made before its role starts, so as to know the files of earlier jobs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._earlier = folder, set(folder.glob(GLOB))

    def send(self, line: Line) -> None:
        new = set(self._folder.glob(GLOB)) - self._earlier
        line.send("recordings", sizes={path.name: path.stat().st_size for path in new})
        for name in (_answer(line, "wanted") or {}).get("names", ()):
            offset = 0
            for piece in _pieces(self._folder / name):
                line.send("recording", piece, name=name, offset=offset)
                offset += len(piece)
                if _answer(line, "stored") is None:
                    return


class Receiver:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problem = ""
        self.sizes: dict[str, int] = {}  # Of the files that are copies.

    def wanted(self, sizes: Mapping[str, int]) -> Sequence[str]:
        """Hosts that share a disk offer each other's files too, and some before they are whole."""
        names = [
            name
            for name, size in sizes.items()
            if (
                size > self.sizes[name] if name in self.sizes else not (self.folder / name).exists()
            )
        ]
        self.sizes |= {name: sizes[name] for name in names}
        return names

    def store(self, piece: Message) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(
                self.folder / Path(piece["name"]).name, os.O_WRONLY | os.O_CREAT, 0o666
            )
            with open(descriptor, "wb") as file:
                file.seek(piece["offset"])
                file.write(piece["data"])
        except OSError as error:
            self.problem = error.strerror or str(error)
