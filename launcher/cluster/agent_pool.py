"""AgentPool: starts the launcher's agents, exchanges messages with them, and notices their loss.

An agent reads its keys from its standard input, and then connects to the launcher's ZeroMQ socket,
encrypted with CURVE. The agent sends its heartbeats over that socket, and the launcher echoes them.
It also sends its own to the agent's standard input, from a thread that nothing holds up. If both
stop, the launcher is lost.

If ssh ends, the other side may be dead. But it may be that only ssh has ended, as when its
connection is reset, or a preempted host's sshd gets SIGTERM. So whichever side notices sends
"detached". If that is not soon acknowledged, the other side is gone.
"""

from __future__ import annotations

import errno
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.utils.z85

from byteps_like import ConfigError, Error, PeerLostError
from byteps_like._host import network
from byteps_like._host.interfaces import read_interfaces

from ..agent.channel import ECHO_SECONDS, HEARTBEAT_SECONDS, Invitation
from ..agent.delivery import Delivery, Message
from ..hostfile import Host
from ..local.signals import signals_blocked
from .ssh import Ssh, is_local, is_remote

_EXIT_TIMEOUT = 10.0  # For the agents to exit once they are dismissed.
_STDERR_TAIL_BYTES = 4000
# The launcher waits this much longer than the scheduler, which should be the one to report a silent
# host. It also keeps a busy host from counting as silent.
_SILENCE_MARGIN_SECONDS = 4.0


@dataclass(eq=False)
class Agent:
    """The launcher's record of one agent."""

    host: Host
    process: subprocess.Popen[bytes]  # The agent itself on this machine, and otherwise its ssh.
    silence_left: float  # The seconds without a message until it counts as lost.
    socket: zmq.Socket[bytes]
    # Its address on the socket. It is empty until the agent has said hello, and new on each of the
    # agent's connections.
    route: bytes = b""
    hello: Message = field(default_factory=dict)
    stderr_tail: bytes = b""  # The end of what the agent and ssh have written.
    has_ended: bool = False  # `process` has ended.
    detachment: int = 0  # The number of the message that has then asked whether the agent lives.
    is_gone: bool = False  # It is dismissed or lost.

    def __post_init__(self) -> None:
        self.delivery = Delivery(lambda parts: self.socket.send_multipart([self.route, *parts]))

    @property
    def is_detached(self) -> bool:
        """Whether the agent lives on, although its ssh has ended."""
        return bool(self.detachment) and self.delivery.has_arrived(self.detachment)


def cause_of(loss: Message) -> str:
    """Make a "lost" message into a text for the user."""
    return f"{loss['problem']} {loss['advice']}".strip()


class AgentPool:
    """The agents of one job or check. Leaving its `with` block dismisses them all.

    Args:
        ssh: How to reach the hosts.
        timeout: The job's timeout for silence, in seconds.
        on_network: Listen on all addresses, and not only on the loopback.
        port: The port to listen on, or 0 for any.
    """

    def __init__(self, ssh: Ssh, timeout: float, on_network: bool, port: int = 0) -> None:
        self._ssh, self._timeout = ssh, timeout + _SILENCE_MARGIN_SECONDS
        self._agents: dict[str, Agent] = {}  # By their public keys.
        self._addresses = [each.address for each in read_interfaces()] if on_network else []
        network.allow_many_sockets()
        self._context = zmq.Context()
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket = self._context.socket(zmq.ROUTER)
        self._key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.sndhwm = 0
        self._socket.ipv6 = on_network and ":" in network.every_address()
        try:
            self._socket.bind(f"tcp://{'*' if on_network else '127.0.0.1'}:{port or '*'}")
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise ConfigError(f"Cannot listen on --agent-port {port}: {error.strerror}.") from None
        self._port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._stdin_lock = threading.Lock()  # Guards `_agents` and their stdin across threads.
        self._closing = threading.Event()
        self._last_look = time.monotonic()
        # Heartbeats need a thread, since the main one may block on its output or on the scheduler.
        threading.Thread(target=self._send_heartbeats, name="bps-heartbeats", daemon=True).start()

    def __enter__(self) -> AgentPool:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for agent in self._agents.values():
            self.dismiss(agent)
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for agent in self._agents.values():
            with agent.process, suppress(subprocess.TimeoutExpired):
                try:
                    agent.process.wait(max(deadline - time.monotonic(), 0) if agent.route else 0)
                finally:
                    agent.process.kill()
        # A detached agent hears of its dismissal only through the socket, so let that drain.
        self._context.destroy(1000 * any(agent.is_detached for agent in self._agents.values()))

    def add(self, host: Host) -> Agent:
        """Start an agent on a host, without waiting for it."""
        command = self._ssh.command(host)
        try:
            # The launcher passes signals on itself. ssh must survive them, even if an external
            # launcher signals every process.
            with nullcontext() if is_local(host) else signals_blocked():
                process = subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
        except OSError as error:
            if error.errno == errno.EMFILE:  # The caller explains the limit on descriptors.
                raise
            raise ConfigError(
                f"Cannot run {command[0]} to reach {host}: {error.strerror}."
            ) from None
        public, secret = (key.decode() for key in zmq.curve_keypair())
        invitation = Invitation(
            keys=[self._key.decode(), public, secret],
            addresses=self._addresses if is_remote(host) else ["127.0.0.1"],
            port=self._port,
            connect_timeout=min(self._ssh.start_timeout / 2, 20),
            timeout=self._timeout,
        )
        assert process.stdin is not None
        with self._stdin_lock:
            self._agents[public] = Agent(host, process, self._ssh.start_timeout, self._socket)
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(invitation._asdict()).encode() + b"\n")
            os.set_blocking(process.stdin.fileno(), False)
        return self._agents[public]

    def dismiss(self, agent: Agent) -> None:
        """Tell an agent to end, and stop listening to it."""
        self.send(agent, "dismissed")
        agent.is_gone = True
        assert agent.process.stdin is not None
        with self._stdin_lock:
            agent.process.stdin.close()

    def send(self, agent: Agent, kind: str, **fields: Any) -> None:
        """Send a message, unless the agent has not said hello yet or is gone."""
        if agent.route and not agent.is_gone:
            agent.delivery.send({"kind": kind, **fields})

    def events(self, seconds: float, others: Sequence[int] = ()) -> Iterator[tuple[Agent, Message]]:
        """Wait for `seconds` at most, or until one of `others` is readable, and yield messages.

        An agent's first message has the kind "hello". Its loss is yielded as a message of the kind
        "lost", with the fields "problem" and "advice".
        """
        live = {self._stderr(a): a for a in self._agents.values() if not a.is_gone}
        poller = zmq.Poller()
        writing = (descriptor for descriptor, agent in live.items() if not agent.has_ended)
        for source in (self._authenticator, self._socket, *writing, *others):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(seconds * 1000)))
        while self._authenticator.poll(0):
            self._authenticate()
        for _ in range(1000 + 10 * len(live)):  # A flood of output must not starve the rest.
            if not self._socket.poll(0):
                break
            yield from self._receive()
        # Count one second at most. If the launcher was held up itself, the time that has passed
        # says nothing about the agents.
        passed = min(time.monotonic() - self._last_look, 1.0)
        self._last_look = time.monotonic()
        for descriptor, agent in live.items():
            agent.silence_left -= passed
            if not agent.has_ended:
                self._watch_process(agent, descriptor in ready)
            if not agent.is_gone and agent.silence_left <= 0:
                self.dismiss(agent)
                problem, advice = self._cause_of_loss(agent)
                agent.process.kill()
                yield agent, {"kind": "lost", "problem": problem, "advice": advice}

    def await_hellos(self, agents: Sequence[Agent]) -> Iterator[tuple[Agent, Message]]:
        """Wait until each agent has said hello or is lost. Yields the "lost" messages."""
        while not all(agent.route or agent.is_gone for agent in agents):
            yield from (
                event for event in self.events(HEARTBEAT_SECONDS) if event[1]["kind"] == "lost"
            )

    def ask(self, kind: str, questions: Mapping[Agent, Message]) -> dict[Agent, Message]:
        """Send each agent its question, and wait for all answers. Raises Error if one is lost."""
        for agent, fields in questions.items():
            self.send(agent, kind, **fields)
        answers: dict[Agent, Message] = {agent: {} for agent in questions}
        deadline = time.monotonic() + 2 * self._ssh.start_timeout + self._timeout
        while late := [agent for agent, answer in answers.items() if not answer]:
            if time.monotonic() > deadline:
                raise PeerLostError(f"The agent on {late[0].host} does not answer.")
            for agent, message in self.events(HEARTBEAT_SECONDS):
                if message["kind"] == "lost":
                    raise Error(cause_of(message))
                if message["kind"] == kind and agent in answers:
                    answers[agent] = message
        return answers

    @staticmethod
    def _stderr(agent: Agent) -> int:
        assert agent.process.stderr is not None
        return agent.process.stderr.fileno()

    def _watch_process(self, agent: Agent, has_written: bool) -> None:
        """Collect what an agent's process has written, and notice when it ends."""
        if has_written:
            written = os.read(self._stderr(agent), _STDERR_TAIL_BYTES)
            agent.stderr_tail = (agent.stderr_tail + written)[-_STDERR_TAIL_BYTES:]
            agent.has_ended = not written
        else:  # The pipe may stay open after the end, in ssh's master process.
            agent.has_ended = agent.process.poll() is not None
        if agent.has_ended:
            agent.silence_left = ECHO_SECONDS if agent.route else 0
            if agent.route:
                agent.detachment = agent.delivery.send({"kind": "detached"})

    def _send_heartbeats(self) -> None:
        while not self._closing.wait(HEARTBEAT_SECONDS):
            with self._stdin_lock:
                for agent in self._agents.values():
                    assert agent.process.stdin is not None
                    with suppress(OSError, ValueError):
                        agent.process.stdin.write(b".")

    def _authenticate(self) -> None:
        """Tell ZeroMQ whether to admit a key (ZAP, RFC 27).

        The key is also our answer for the User-Id, with which ZeroMQ labels that peer's messages.
        """
        version, request, *_, key = self._authenticator.recv_multipart()
        name = zmq.utils.z85.encode(key) if len(key) == 32 else b""
        status = b"200" if name.decode() in self._agents else b"400"
        self._authenticator.send_multipart([version, request, status, b"", name, b""])

    def _receive(self) -> Iterator[tuple[Agent, Message]]:
        route, header, *payload = self._socket.recv_multipart(copy=False)
        agent = self._agents[str(header.get("User-Id"))]
        message = json.loads(header.bytes) | {"data": b"".join(part.bytes for part in payload)}
        if agent.is_gone:
            return
        if message["kind"] != "hello":
            yield from self._on_message(agent, route.bytes, message)
        elif not agent.route:  # An agent tries all of our addresses, and keeps the one we answer.
            agent.route, agent.hello, agent.silence_left = route.bytes, message, self._timeout
            agent.delivery.signal({"kind": "welcome"})
            yield agent, message

    def _on_message(
        self, agent: Agent, route: bytes, message: Message
    ) -> Iterator[tuple[Agent, Message]]:
        is_new = agent.delivery.accept(message)
        if route != agent.route:
            agent.route = route
            agent.delivery.signal({"kind": "reconnected"})
            agent.delivery.send_again()
        # A dead agent's last messages may arrive late, and are no sign of life.
        if agent.is_detached or not agent.has_ended:
            agent.silence_left = self._timeout
        if message["kind"] in ("beat", "detached"):
            agent.delivery.signal({"kind": "echo"})
        elif is_new:
            yield agent, message

    def _cause_of_loss(self, agent: Agent) -> tuple[str, str]:
        """Return the problem and the advice for a lost agent."""
        host, lines = agent.host, agent.stderr_tail.decode(errors="replace").strip().splitlines()
        said = f": {lines[-1].strip().rstrip('.')}." if lines else "."
        if agent.route and agent.has_ended:
            return f"The agent on {host} is gone{said}", "It was killed, or its host is down."
        if agent.route:
            return f"{host} stopped answering.", "Check that host, or raise BYTEPS_TIMEOUT."
        if agent.has_ended:
            return f"Cannot start on {host}{said}", self._ssh.advice(host, "\n".join(lines))
        return (
            f"{host} did not answer within {self._ssh.start_timeout:g} s{said}",
            f"Check that `ssh {host.name}` works, or raise --start-timeout.",
        )
