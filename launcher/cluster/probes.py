"""Plain TCP between two agents, to learn whether an address is reached, and how fast.

A prober begins with the target's password. That tells the target apart from whatever else may
have its address: many hosts have 172.17.0.1.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .line import Message

_PASSWORD_BYTES = 16
_NUMBER = struct.Struct("!d")
_PATIENCE = 5.0
_STREAMS = 4  # One does not fill a fast link.
_WARM_UP = 0.3  # Of a measurement's time.
_BLOCK_BYTES = 1 << 18


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


class Target:
    def __init__(self) -> None:
        self._password = os.urandom(_PASSWORD_BYTES)
        self._listener = socket.create_server(("0.0.0.0", 0), backlog=512)
        self.description = {
            "port": self._listener.getsockname()[1],
            "password": self._password.hex(),
        }
        self._thread = threading.Thread(target=self._accept)
        self._thread.start()

    def __enter__(self) -> Target:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join(_PATIENCE)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(_PATIENCE)
            if _read(connection, _PASSWORD_BYTES) != self._password:
                return
            connection.sendall(self._password[::-1])
            (seconds,) = _NUMBER.unpack(_read(connection, _NUMBER.size))
            room, began, counted = bytearray(_BLOCK_BYTES), time.monotonic(), 0
            while (passed := time.monotonic() - began) < seconds:
                size = connection.recv_into(room)
                counted += size if passed >= _WARM_UP * seconds else 0
            connection.sendall(_NUMBER.pack(counted / (passed - _WARM_UP * seconds)))
            while connection.recv_into(room):  # A reset could overtake the answer.
                pass


def _connect(target: Message, seconds: float) -> socket.socket:
    password = bytes.fromhex(target["password"])
    connection = socket.socket()
    try:
        with suppress(OSError):  # As the TCP van does.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        connection.settimeout(seconds)
        connection.connect((target["address"], target["port"]))
        connection.sendall(password)
        if _read(connection, _PASSWORD_BYTES) != password[::-1]:
            raise ConnectionRefusedError
    except OSError:
        connection.close()
        raise
    return connection


def reach(targets: Sequence[Message], seconds: float) -> list[bool]:
    def is_reached(target: Message) -> bool:
        try:
            _connect(target, seconds).close()
        except OSError:
            return False
        return True

    with ThreadPoolExecutor(256) as threads:
        return list(threads.map(is_reached, targets))


def measure(target: Message, seconds: float) -> float:
    """The bytes each second that arrive there. Zero if none do."""

    def stream(_: int) -> float:
        block, deadline = bytes(_BLOCK_BYTES), time.monotonic() + seconds + 2 * _PATIENCE
        with suppress(OSError), _connect(target, _PATIENCE) as connection:
            # Closing then drops what is still queued, which would disturb the next measurement.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(_NUMBER.pack(seconds))
            while time.monotonic() < deadline:
                answered, writable, _errors = select.select(
                    [connection], [connection], [], _PATIENCE
                )
                if answered:
                    return float(_NUMBER.unpack(_read(connection, _NUMBER.size))[0])
                if writable:
                    connection.send(block)
        return 0.0

    with ThreadPoolExecutor(_STREAMS) as threads:
        return sum(threads.map(stream, range(_STREAMS)))
