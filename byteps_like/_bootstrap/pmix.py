"""A client for the name service of Open MPI's mpirun, through the PMIx library alone.

It publishes and looks up names. A fence would be simpler, but would mix with what MPI_Init
exchanges in the same process.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from .._errors import PeerLostError

_LIBRARY = "libpmix.so.2"
_STRING, _NOT_FOUND = 3, -46


# These follow pmix_common.h. Their layout is part of the ABI that the 2 in _LIBRARY stands for.
class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint16),
        ("string", ctypes.c_char_p),
        ("rest_of_union", ctypes.c_char * 16),
    )


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


class _Published(ctypes.Structure):
    _fields_ = (("process", _Process), ("key", ctypes.c_char * 512), ("value", _Value))


def _libraries() -> Iterator[str]:
    """Yield paths to try: the copy that MPI here has loaded, then mpirun's own, then any."""
    for process in (psutil.Process(), *psutil.Process().parents()):
        with suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            yield from re.findall(r"/.*/libpmix\.so\.2[.0-9]*$", maps, re.MULTILINE)[:1]
    if mpirun := shutil.which("mpirun"):
        yield str(Path(mpirun).resolve().parent.parent / "lib" / _LIBRARY)
    yield _LIBRARY


class _Client:
    def __init__(self, library: ctypes.CDLL, timeout: float) -> None:
        self._library, self._timeout, self._pid = library, timeout, os.getpid()
        library.PMIx_Error_string.restype = ctypes.c_char_p
        process = _Process()
        self._call("Init", ctypes.byref(process))
        self._prefix = process.namespace + b"."
        # The library counts its users. It cannot always start again once the last has gone.
        atexit.register(self._finalize)

    def publish(self, key: str, text: str) -> None:
        info = _Info(self._prefix + key.encode(), 0, _Value(_STRING, text.encode()))
        self._call("Publish", ctypes.byref(info), ctypes.c_size_t(1), takes_options=False)

    def look_up(self, key: str) -> str | None:
        entry = _Published(key=self._prefix + key.encode())
        self._call("Lookup", ctypes.byref(entry), ctypes.c_size_t(1), harmless=_NOT_FOUND)
        return str(entry.value.string.decode()) if entry.value.type == _STRING else None

    def withdraw(self, key: str) -> None:
        self._call("Unpublish", (ctypes.c_char_p * 2)(self._prefix + key.encode(), None))

    def _finalize(self) -> None:
        """Say goodbye, or mpirun takes the exit for a crash. The library bounds this wait."""
        if os.getpid() == self._pid:
            self._library.PMIx_Finalize(None, ctypes.c_size_t(0))

    def _call(
        self, name: str, *arguments: object, takes_options: bool = True, harmless: int = 0
    ) -> None:
        """Call PMIx_`name` on a thread, since its waits have no bound and ignore Ctrl-C."""
        function, statuses = self._library[f"PMIx_{name}"], []
        arguments += (None, ctypes.c_size_t(0)) * takes_options
        caller = threading.Thread(target=lambda: statuses.append(function(*arguments)), daemon=True)
        caller.start()
        caller.join(self._timeout)
        if not statuses:
            raise PeerLostError(f"mpirun did not answer PMIx_{name} within BYTEPS_START_TIMEOUT.")
        if statuses[0] not in (0, harmless):
            cause = self._library.PMIx_Error_string(statuses[0]).decode()
            raise PeerLostError(
                f"mpirun answered PMIx_{name} with {cause}. To meet without PMIx, set MASTER_ADDR "
                "to rank 0's host."
            )


_client: _Client | None = None  # The library is started once in a process's life.


def open_name_service(timeout: float) -> _Client | None:
    """Return the name service, or None if there is no library or MASTER_ADDR replaces it."""
    global _client
    if os.environ.get("MASTER_ADDR", "").strip():
        return None
    for path in _libraries() if _client is None else ():
        with suppress(OSError):
            _client = _Client(ctypes.CDLL(path, ctypes.RTLD_GLOBAL), timeout)
            break
    return _client
