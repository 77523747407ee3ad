"""A meeting at a port of rank 0, for engines that have no store.

Each rank repeats its arrival to every endpoint where rank 0 may be, until one answers. Messages
are signed, so another job or program at one of those ports is ignored. They hold no secret.
"""

from __future__ import annotations

import hmac
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import zmq

from .. import _network, _roles
from .._errors import ConfigError, PeerLostError
from .._settings import Settings
from .meeting import Arrival

_BEAT = 0.5  # Seconds between repeats, and an endpoint's head start over the next.
_LAST_WORDS_MS = 10_000
_LONGEST_ARRIVAL = 4096
_SIGNATURE_BYTES = 32
_REMINDER = 30.0


class Gathering:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self._size = rank, size
        self.name = self.token = ""
        self.endpoints: list[tuple[str, int]] = []
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._door = self._context.socket(zmq.ROUTER)

    def close(self) -> None:
        self._context.destroy()

    def listen(self, ports: Sequence[int], host: str) -> int:
        """On every address of the host's family, at the first port that is free."""
        self._door.setsockopt(zmq.IPV6, ":" in host)
        self._door.setsockopt(zmq.MAXMSGSIZE, _LONGEST_ARRIVAL)
        self._door.setsockopt(zmq.LINGER, _LAST_WORDS_MS)
        for port in ports:
            with suppress(zmq.ZMQError):
                self._door.bind(f"tcp://*:{port or '*'}")
                return int(self._door.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        raise ConfigError(
            f"Rank 0 cannot listen on any of the ports {', '.join(map(str, ports))}. Set "
            "MASTER_PORT, and it tries those that follow."
        )

    def agree(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        return self._visit(settings) if self.rank else self._preside(settings, decide)

    def _signature(self, body: bytes) -> bytes:
        return hmac.digest(_roles.job_key(self.token), self.name.encode() + body, "sha256")

    def _seal(self, **message: Any) -> bytes:
        body = json.dumps(message).encode()
        return self._signature(body) + body

    def _open(self, sealed: bytes) -> dict[str, Any]:
        signature, body = sealed[:_SIGNATURE_BYTES], sealed[_SIGNATURE_BYTES:]
        return json.loads(body) if hmac.compare_digest(signature, self._signature(body)) else {}

    def _missing(self, arrivals: dict[int, Arrival]) -> str:
        ranks = (str(rank) for rank in range(self._size) if rank not in arrivals)
        count = self._size - len(arrivals)
        more = f" and {count - 8} more" * (count > 8)
        return f"Missing: rank{'s' * (count > 1)} {', '.join(islice(ranks, 8))}{more}."

    def _preside(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        arrivals = {0: Arrival(_network.machine_identity(), self.endpoints[0][0])}
        callers: set[bytes] = set()
        start, reminders = time.monotonic(), 0
        while len(arrivals) < self._size:
            waited = time.monotonic() - start
            if waited > settings.start_timeout:
                self._tell(callers, missing=self._missing(arrivals), is_over=True)
                raise _incomplete(self._missing(arrivals))
            if waited // _REMINDER > reminders and settings.log_level != "SILENT":
                reminders += 1
                print(f"byteps_like: Rank 0 waits. {self._missing(arrivals)}", file=sys.stderr)
            if self._door.poll(int(_BEAT * 1000)):
                caller, *_, sealed = self._door.recv_multipart()
                if "rank" in (message := self._open(sealed)):
                    arrivals.setdefault(message["rank"], Arrival(*message["arrival"]))
                    callers.add(caller)
                    self._tell({caller}, missing=self._missing(arrivals))
        decision = decide([arrivals[rank] for rank in range(self._size)])
        self._tell(callers, decision=decision)
        return decision

    def _tell(self, callers: set[bytes], **message: Any) -> None:
        sealed = self._seal(**message)
        for caller in callers:
            self._door.send_multipart([caller, sealed])

    def _visit(self, settings: Settings) -> Any:
        untried, poller, missing = list(self.endpoints), zmq.Poller(), ""
        lines: dict[zmq.Socket[bytes], bytes] = {}
        deadline, beat = time.monotonic() + settings.start_timeout, -math.inf
        while (now := time.monotonic()) < deadline:
            if now >= beat:
                beat = now + _BEAT
                if untried and not missing:
                    host, port = untried.pop(0)
                    poller.register(line := self._dial(host, port), zmq.POLLIN)
                    arrival = Arrival(_network.machine_identity(), host)
                    lines[line] = self._seal(rank=self.rank, arrival=arrival)
                for line, sealed in lines.items():
                    with suppress(zmq.Again):
                        line.send(sealed, zmq.DONTWAIT)
            for line, _ in poller.poll(math.ceil((beat - now) * 1000)):
                message = self._open(line.recv())
                if "decision" in message:
                    return message["decision"]
                missing = message.get("missing", missing)
                if message.get("is_over"):
                    raise _incomplete(missing)
        hosts = ", ".join(dict(self.endpoints))
        raise _incomplete(
            missing
            or f"Missing: rank 0, which did not answer at {hosts}, from port "
            f"{self.endpoints[0][1]} on. It has not called init(), has another BYTEPS_JOB_TOKEN, "
            "or is not reached there: then set MASTER_ADDR."
        )

    def _dial(self, host: str, port: int) -> zmq.Socket[bytes]:
        line = self._context.socket(zmq.DEALER)
        line.setsockopt(zmq.SNDHWM, 1)
        line.setsockopt(zmq.IPV6, ":" in host)
        line.connect(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        return line


def _incomplete(missing: str) -> PeerLostError:
    return PeerLostError(f"The job did not come together within BYTEPS_START_TIMEOUT. {missing}")
