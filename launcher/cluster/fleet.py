"""The launcher's agents: starting them, the channel to them, and noticing their loss.

An agent gets its keys through its standard input, and then connects to the launcher's ZeroMQ
socket with CURVE. Its standard input stays open as a lifeline. When that closes or falls silent,
the agent ends all that it has started.
"""

from __future__ import annotations

import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.utils.z85

from byteps_like import ConfigError, Error, PeerLostError, _network
from byteps_like._diagnosis.interfaces import read_interfaces

from ..hosts import Host
from .line import BEAT_SECONDS, Message
from .ssh import Ssh, is_local, is_loopback

_FAREWELL_SECONDS = 10.0
_COMPLAINT_BYTES = 4000
# The scheduler should name a silent host first, and a busy host must not count as one.
_SILENCE_MARGIN_SECONDS = 4.0


@dataclass(eq=False)
class Agent:
    host: Host
    process: subprocess.Popen[bytes]
    patience: float  # Seconds of silence that are left.
    route: bytes = b""
    hello: Message = field(default_factory=dict)
    complaint: bytes = b""  # The end of what it, and ssh, have written.
    is_gone: bool = False


def cause_of(loss: Message) -> str:
    return f"{loss['problem']} {loss['advice']}".strip()


class Fleet:
    def __init__(self, ssh: Ssh, timeout: float, on_network: bool, port: int = 0) -> None:
        self._ssh, self._timeout = ssh, timeout + _SILENCE_MARGIN_SECONDS
        self._agents: dict[str, Agent] = {}  # By their public keys.
        self._addresses = [each.address for each in read_interfaces()] if on_network else []
        _network.allow_many_sockets()
        self._context = zmq.Context()
        self._door = self._context.socket(zmq.REP)
        self._door.bind("inproc://zeromq.zap.01")
        self._socket = self._context.socket(zmq.ROUTER)
        self._key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.sndhwm = 0
        try:
            self._socket.bind(f"tcp://{'*' if on_network else '127.0.0.1'}:{port or '*'}")
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise ConfigError(f"Cannot listen on --agent-port {port}: {error.strerror}.") from None
        self._port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._lifelines = threading.Lock()
        self._closing = threading.Event()
        self._last_look = time.monotonic()
        # A thread, since the main one also waits for a reader of its output, or a scheduler.
        threading.Thread(target=self._beat, name="bps-lifelines", daemon=True).start()

    def __enter__(self) -> Fleet:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for agent in self._agents.values():
            self.dismiss(agent)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for agent in self._agents.values():
            with agent.process, suppress(subprocess.TimeoutExpired):
                try:
                    agent.process.wait(max(deadline - time.monotonic(), 0) if agent.route else 0)
                finally:
                    agent.process.kill()
        self._context.destroy(0)

    def add(self, host: Host) -> Agent:
        command = self._ssh.command(host)
        try:
            process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the launcher to pass on.
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot run {command[0]} to reach {host}: {error.strerror}."
            ) from None
        public, secret = (key.decode() for key in zmq.curve_keypair())
        invitation = {
            "keys": [self._key.decode(), public, secret],
            "addresses": ["127.0.0.1"] if is_local(host) or is_loopback(host) else self._addresses,
            "port": self._port,
            "patience": min(self._ssh.patience / 2, 20),
            "timeout": self._timeout,
        }
        assert process.stdin is not None
        with self._lifelines:
            self._agents[public] = Agent(host, process, self._ssh.patience)
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(invitation).encode() + b"\n")
            os.set_blocking(process.stdin.fileno(), False)
        return self._agents[public]

    def dismiss(self, agent: Agent) -> None:
        agent.is_gone = True
        assert agent.process.stdin is not None
        with self._lifelines:
            agent.process.stdin.close()

    def send(self, agent: Agent, kind: str, **fields: Any) -> None:
        if agent.route and not agent.is_gone:
            self._socket.send_multipart(
                [agent.route, json.dumps({"kind": kind, **fields}).encode()]
            )

    def events(self, seconds: float, others: Sequence[int] = ()) -> Iterator[tuple[Agent, Message]]:
        """What agents say within that time, or until one of the other descriptors is readable.

        An agent's first message is of the kind "hello", and its loss is one of the kind "lost".
        """
        live = {self._stderr(a): a for a in self._agents.values() if not a.is_gone}
        poller = zmq.Poller()
        for source in (self._door, self._socket, *live, *others):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(seconds * 1000)))
        while self._door.poll(0):
            self._answer_the_door()
        for _ in range(1000 + 10 * len(live)):
            if not self._socket.poll(0):
                break
            yield from self._receive()
        # If the launcher was held up itself, that time says nothing about the agents.
        passed = min(time.monotonic() - self._last_look, 1.0)
        self._last_look = time.monotonic()
        for descriptor, agent in live.items():
            agent.patience -= passed
            has_ended = False
            if descriptor in ready:
                written = os.read(descriptor, _COMPLAINT_BYTES)
                agent.complaint = (agent.complaint + written)[-_COMPLAINT_BYTES:]
                has_ended = not written
            elif agent.process.poll() is not None:  # ssh's master process may hold the pipe.
                has_ended = True
            if not agent.is_gone and (has_ended or agent.patience < 0):
                self.dismiss(agent)
                problem, advice = self._cause_of_loss(agent, has_ended)
                agent.process.terminate()
                yield agent, {"kind": "lost", "problem": problem, "advice": advice}

    def greet(self, agents: Sequence[Agent]) -> Iterator[tuple[Agent, Message]]:
        """Waits until each has said hello or is lost, and yields the losses."""
        while not all(agent.route or agent.is_gone for agent in agents):
            yield from (event for event in self.events(BEAT_SECONDS) if event[1]["kind"] == "lost")

    def ask(self, kind: str, questions: Mapping[Agent, Message]) -> dict[Agent, Message]:
        """Any agent's loss is an error."""
        for agent, fields in questions.items():
            self.send(agent, kind, **fields)
        answers: dict[Agent, Message] = {agent: {} for agent in questions}
        deadline = time.monotonic() + 2 * self._ssh.patience + self._timeout
        while late := [agent for agent, answer in answers.items() if not answer]:
            if time.monotonic() > deadline:
                raise PeerLostError(f"The agent on {late[0].host} does not answer.")
            for agent, message in self.events(BEAT_SECONDS):
                if message["kind"] == "lost":
                    raise Error(cause_of(message))
                if message["kind"] == kind and agent in answers:
                    answers[agent] = message
        return answers

    @staticmethod
    def _stderr(agent: Agent) -> int:
        assert agent.process.stderr is not None
        return agent.process.stderr.fileno()

    def _beat(self) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            with self._lifelines:
                for agent in self._agents.values():
                    assert agent.process.stdin is not None
                    with suppress(OSError, ValueError):
                        agent.process.stdin.write(b".")

    def _answer_the_door(self) -> None:
        """ZeroMQ asks whether to admit a key (RFC 27), and labels its messages with our answer."""
        version, request, *_, key = self._door.recv_multipart()
        name = zmq.utils.z85.encode(key) if len(key) == 32 else b""
        status = b"200" if name.decode() in self._agents else b"400"
        self._door.send_multipart([version, request, status, b"", name, b""])

    def _receive(self) -> Iterator[tuple[Agent, Message]]:
        route, header, *payload = self._socket.recv_multipart(copy=False)
        agent = self._agents[str(header.get("User-Id"))]
        message = json.loads(header.bytes) | {"data": b"".join(part.bytes for part in payload)}
        if not agent.route:  # It tries all of our addresses, and keeps the one that we answer.
            agent.route, agent.hello = route.bytes, message
            self.send(agent, "welcome")
        if agent.route == route.bytes and not agent.is_gone:
            agent.patience = self._timeout
            if message["kind"] != "beat":
                yield agent, message

    def _cause_of_loss(self, agent: Agent, has_ended: bool) -> tuple[str, str]:
        host, lines = agent.host, agent.complaint.decode(errors="replace").strip().splitlines()
        said = f": {lines[-1].strip().rstrip('.')}." if lines else "."
        if agent.route and has_ended:
            return f"The agent on {host} is gone{said}", "It was killed, or its host is down."
        if agent.route:
            return f"{host} stopped answering.", "Check that host, or raise BYTEPS_TIMEOUT."
        if has_ended:
            return f"Cannot start on {host}{said}", self._ssh.advice(host, "\n".join(lines))
        return (
            f"{host} did not answer within {self._ssh.patience:g} s{said}",
            f"Check that `ssh {host.name}` works, or raise --start-timeout.",
        )
