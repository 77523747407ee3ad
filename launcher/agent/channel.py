"""The agent's end of its channel to the launcher.

cluster/agent_pool.py has the other end, and explains how each side notices the loss of the other.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from byteps_like import Error

from .delivery import Delivery, Message

HEARTBEAT_SECONDS = 0.5
# When ssh has ended, each side waits this long to hear that the other is still alive.
ECHO_SECONDS = 3.0
# TCP's own retries would long outlast an outage. So a connection, or an attempt at one, that gets
# no answer for this long is given up for a new one.
_RECONNECT_MS = 1500
_STDIN = 0  # The launcher's heartbeats come in here, through ssh.


class Invitation(NamedTuple):
    """What a launcher writes to a new agent's standard input, as one line of JSON.

    An agent of another release must be able to read it, so that the launcher can report the
    difference in versions. Do not rename the fields.

    Attributes:
        keys: The launcher's public key, and the agent's public and secret keys.
        addresses: The launcher's addresses. The agent tries all of them at once.
        port: The launcher's port.
        connect_timeout: The seconds for which the agent tries to connect.
        timeout: The seconds of silence after which the launcher counts as lost.
    """

    keys: list[str]
    addresses: list[str]
    port: int
    connect_timeout: float
    timeout: float


def _connect(invitation: Invitation, hello: Message) -> zmq.Socket[bytes]:
    """Say hello at each of the launcher's addresses, and keep the socket that it answers."""
    context, poller, sockets = zmq.Context(), zmq.Poller(), []
    for address in invitation.addresses:
        socket = context.socket(zmq.DEALER)
        socket.linger = socket.sndhwm = 0
        keys = (key.encode() for key in invitation.keys)
        socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = keys
        socket.tcp_maxrt = socket.connect_timeout = _RECONNECT_MS
        socket.ipv6 = ":" in address
        host = f"[{address}]" if socket.ipv6 else address
        socket.connect(f"tcp://{host}:{invitation.port}")
        socket.send_json({"kind": "hello", "launcher": address, **hello})
        poller.register(socket, zmq.POLLIN)
        sockets.append(socket)
    poller.register(_STDIN, zmq.POLLIN)
    answered: list[zmq.Socket[bytes]] = []
    deadline = time.monotonic() + invitation.connect_timeout
    while not answered and time.monotonic() < deadline:
        ready = dict(poller.poll(int(HEARTBEAT_SECONDS * 1000)))
        if _STDIN in ready and not os.read(_STDIN, 4096):
            raise Error("its launcher has ended.")
        answered = [socket for socket in sockets if socket in ready]
    for socket in sockets:
        if socket not in answered:
            socket.close()
    if not answered:
        raise Error(
            f"it cannot reach the launcher at port {invitation.port} of "
            f"{', '.join(invitation.addresses) or 'any address'}. If a firewall is between "
            "them, give open ports as --agent-port and --scheduler-port."
        )
    (chosen,) = answered
    chosen.recv_multipart()  # The welcome.
    return chosen


class AgentChannel:
    """An agent's connection to its launcher. Call `wait()` often, since it sends the heartbeats.

    Attributes:
        is_closed: The launcher has dismissed this agent, or is lost.
        is_dismissed: It has dismissed this agent.
        is_paused: The user has suspended the launcher, so its silence does not count.
    """

    def __init__(self, invitation: Invitation, hello: Message) -> None:
        self.is_closed = self.is_dismissed = False
        self.is_paused = False
        self._detachment = 0  # Once standard input has ended, the number of the message on that.
        self._timeout, self._silence = invitation.timeout, 0.0
        self._last_look = self._last_beat = time.monotonic()
        self._socket = _connect(invitation, hello)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED
        )
        self._is_connected = True
        self._delivery = Delivery(self._socket.send_multipart)

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        """Send a message, with optional raw bytes. This never blocks."""
        if not self.is_closed:
            self._delivery.send({"kind": kind, **fields}, data)

    def undelivered(self) -> list[tuple[Message, bytes]]:
        """The messages that the launcher may not have got, with their data."""
        return list(self._delivery.unacknowledged)

    def wait(self, seconds: float, others: Iterable[int] = ()) -> tuple[list[Message], set[int]]:
        """Wait for the launcher or for the `others`, for `seconds` or one heartbeat at most.

        Returns the launcher's messages, and those of the other descriptors that are readable.
        """
        poller, others = zmq.Poller(), set(others)
        own: list[Any] = [self._socket] if self._detachment else [self._socket, _STDIN]
        for source in (*others, *([] if self.is_closed else own)):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(min(seconds, HEARTBEAT_SECONDS) * 1000)))
        now = time.monotonic()
        while self._monitor.poll(0):
            self._is_connected = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_CONNECTED
        # A suspended launcher keeps its connection. If that and ssh have ended, it may be dead.
        if not self.is_paused or (self._detachment and not self._is_connected):
            self._silence += min(now - self._last_look, 1.0)
        self._last_look = now
        if _STDIN in ready:
            self._read_stdin()
        if now - self._last_beat >= HEARTBEAT_SECONDS and not (self.is_closed or self.is_paused):
            self._last_beat = now
            self._delivery.signal({"kind": "beat"})
        messages = self._receive()
        self.is_closed |= self._silence >= self._timeout
        return messages, others & ready.keys()

    def _read_stdin(self) -> None:
        if os.read(_STDIN, 4096):
            self._silence = 0
        else:
            self._silence = self._timeout - ECHO_SECONDS
            self._detachment = self._delivery.send({"kind": "detached"})

    def _receive(self) -> list[Message]:
        messages = []
        while not self.is_closed and self._socket.poll(0):
            message = json.loads(self._socket.recv_multipart()[0])
            is_new = self._delivery.accept(message)
            if self._delivery.has_arrived(self._detachment):  # Else it may be a dead one's last.
                self._silence = 0
            if message["kind"] == "reconnected":
                self._delivery.send_again()
            elif message["kind"] == "dismissed":
                self.is_closed = self.is_dismissed = True
            elif is_new and message["kind"] != "detached":
                messages.append(message)
        return messages
