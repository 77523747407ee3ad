"""A client for the name service of MPICH's mpirun: PMI 1, in lines on an inherited socket."""

from __future__ import annotations

import atexit
import functools
import os
import select
import socket
import struct
from contextlib import suppress
from pathlib import Path

from .._config.settings import read_variable, whole_number
from .._errors import ConfigError, Error, PeerLostError

_MAX_LINE_BYTES = 4096


def _connection() -> socket.socket:
    number = read_variable(os.environ, "PMI_FD", whole_number(0, 1 << 30), -1)
    try:
        return socket.fromfd(number, socket.AF_UNIX, socket.SOCK_STREAM)
    except OSError:
        raise ConfigError(
            f"PMI_FD is {number}, but that is no open socket. A program between mpirun and this "
            "one has closed it. Let it through, or set BYTEPS_LOCAL_SIZE=1 for a job of one rank."
        ) from None


@functools.cache
def proxy() -> int:
    """Return the id of the mpirun process that serves this job on this host."""
    with _connection() as connection:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", peer)[0])


class _Client:
    def __init__(self, timeout: float) -> None:
        self._connection, self._timeout, self._pid = _connection(), timeout, os.getpid()
        self._ask("cmd=init pmi_version=1 pmi_subversion=1")
        self._prefix = self._ask("cmd=get_my_kvsname")["kvsname"]
        atexit.register(self._finalize)

    def publish(self, key: str, text: str) -> None:
        answer = self._ask(f"cmd=publish_name service={self._prefix}.{key} port={text}")
        if answer.get("rc", "0") != "0":
            raise PeerLostError(f"mpirun did not publish rank 0's address: {answer.get('msg')}.")

    def look_up(self, key: str) -> str | None:
        return self._ask(f"cmd=lookup_name service={self._prefix}.{key}").get("port")

    def withdraw(self, key: str) -> None:
        self._ask(f"cmd=unpublish_name service={self._prefix}.{key}")

    def _finalize(self) -> None:
        """Say goodbye, or mpirun takes the exit for a crash. An MPI library does so itself."""
        if os.getpid() == self._pid and b"/libmpi" not in Path("/proc/self/maps").read_bytes():
            with suppress(Error):
                self._ask("cmd=finalize")

    def _ask(self, request: str) -> dict[str, str]:
        line = b""
        try:
            self._connection.sendall(f"{request}\n".encode())
            while not line.endswith(b"\n"):
                line += self._receive()
        except OSError as error:
            command = request.split()[0]
            raise PeerLostError(f"mpirun did not answer {command} on PMI_FD: {error}.") from None
        return dict(word.partition("=")[::2] for word in line.decode().split())

    def _receive(self) -> bytes:
        """Wait with poll(). A timeout on the socket would make it non-blocking for MPI too."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if not poller.poll(min(self._timeout * 1000, (1 << 31) - 1)):
            raise TimeoutError("BYTEPS_START_TIMEOUT has passed")
        if not (received := self._connection.recv(_MAX_LINE_BYTES)):
            raise ConnectionError("it has closed the socket")
        return received


_client: _Client | None = None  # PMI allows one `init` in a process's life, whatever its jobs.


def open_name_service(timeout: float) -> _Client:
    """Return the name service, whose calls wait for at most `timeout` seconds."""
    global _client
    _client = _client or _Client(timeout)
    return _client
