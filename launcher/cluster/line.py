"""An agent's end of the channel to its launcher. fleet.py has the other."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from typing import Any

import zmq

from byteps_like import Error

Message = dict[str, Any]

BEAT_SECONDS = 0.5
_LIFELINE = 0


class Line:
    def __init__(self, invitation: Message, hello: Message) -> None:
        self.is_cut = False
        self.is_paused = False  # The user has stopped the launcher, so its silence is no loss.
        self._timeout, self._silence = invitation["timeout"], 0.0
        self._last_look = self._last_sent = time.monotonic()
        context, tries = zmq.Context(), zmq.Poller()
        for address in invitation["addresses"]:
            self._socket = context.socket(zmq.DEALER)
            self._socket.linger = self._socket.sndhwm = 0
            keys = (key.encode() for key in invitation["keys"])
            self._socket.curve_serverkey, self._socket.curve_publickey, secret = keys
            self._socket.curve_secretkey = secret
            self._socket.connect(f"tcp://{address}:{invitation['port']}")
            self.send("hello", launcher=address, **hello)
            tries.register(self._socket, zmq.POLLIN)
        sockets = [socket for socket, _ in tries.sockets]
        answered: list[zmq.Socket[bytes]] = []
        tries.register(_LIFELINE, zmq.POLLIN)
        deadline = time.monotonic() + invitation["patience"]
        while not answered and time.monotonic() < deadline:
            ready = dict(tries.poll(int(BEAT_SECONDS * 1000)))
            if _LIFELINE in ready and not os.read(_LIFELINE, 4096):
                raise Error("its launcher has ended.")
            answered = [socket for socket in sockets if socket in ready]
        for socket in sockets:
            if socket not in answered:
                socket.close()
        if not answered:
            raise Error(
                f"it cannot reach the launcher at port {invitation['port']} of "
                f"{', '.join(invitation['addresses']) or 'any address'}. If a firewall is between "
                "them, give open ports as --agent-port and --scheduler-port."
            )
        (self._socket,) = answered
        self._socket.recv()

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        if not self.is_cut:
            self._last_sent = time.monotonic()
            self._socket.send_multipart([json.dumps({"kind": kind, **fields}).encode(), data])

    def wait(self, seconds: float, others: Iterable[int] = ()) -> tuple[list[Message], set[int]]:
        """The launcher's messages, and those of the other descriptors that are readable."""
        poller, others = zmq.Poller(), set(others)
        for source in (*others, *([] if self.is_cut else [self._socket, _LIFELINE])):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(min(seconds, BEAT_SECONDS) * 1000)))
        now = time.monotonic()
        self._silence += 0 if self.is_paused else min(now - self._last_look, 1.0)
        self._last_look = now
        if _LIFELINE in ready:
            self._silence = 0 if os.read(_LIFELINE, 4096) else self._timeout
        self.is_cut |= self._silence >= self._timeout
        if now - self._last_sent >= BEAT_SECONDS:
            self.send("beat")
        messages = []
        while not self.is_cut and self._socket.poll(0):
            messages.append(json.loads(self._socket.recv()))
        return messages, others & ready.keys()
