"""A rendezvous at a ZeroMQ port of rank 0, for srun and mpirun, which offer no store.

Each rank repeats its arrival to every address and port where rank 0 may be, until one answers.
Messages are signed with the job's token, so another job or program at one of those ports is
ignored. They hold no secret.

Each message begins with a label, which is a digest of the job's name. Rank 0 answers a wrong
signature with the label alone, which tells a rank of this job that its token differs.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import zmq

from .._config.settings import Settings
from .._config.token import FILE_NAME
from .._errors import ConfigError, PeerLostError
from .._host import network
from .._log import logger
from .._roles.start import job_key
from .rendezvous import Arrival

_REPEAT_SECONDS = 0.5  # Also how long a rank tries one address before it adds the next.
_LINGER_MS = 10_000  # Rank 0's decision must leave before its socket closes.
_MAX_ARRIVAL_BYTES = 4096
_SIGNATURE_BYTES = 32
_REMINDER_SECONDS = 30.0
_SHARE_THE_TOKEN = (
    f"Copy ~/{FILE_NAME} from rank 0's host to the others, or give every rank the same "
    "BYTEPS_JOB_TOKEN."
)


class ZmqRendezvous:
    """A `Rendezvous` over ZeroMQ. Set the attributes before calling `agree`.

    Attributes:
        name: A text that all ranks of this job have, and no other job.
        token: The secret that signs the messages.
        addresses: The hosts and ports where rank 0 may be, the likeliest first.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.name = self.token = ""
        self.addresses: list[tuple[str, int]] = []
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._listener = self._context.socket(zmq.ROUTER)

    def close(self) -> None:
        self._context.destroy()

    def listen(self, ports: Sequence[int]) -> int:
        """On rank 0: listen on every address at the first free one of `ports`, and return it."""
        self._listener.setsockopt(zmq.IPV6, ":" in network.every_address())
        self._listener.setsockopt(zmq.MAXMSGSIZE, _MAX_ARRIVAL_BYTES)
        self._listener.setsockopt(zmq.LINGER, _LINGER_MS)
        for port in ports:
            with suppress(zmq.ZMQError):
                self._listener.bind(f"tcp://*:{port or '*'}")
                return int(self._listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        raise ConfigError(
            f"Rank 0 cannot listen on any of the ports {', '.join(map(str, ports))}. Set "
            "MASTER_PORT, and it tries those that follow."
        )

    def agree(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        return self._follow(settings) if self.rank else self._lead(settings, decide)

    @property
    def _label(self) -> bytes:
        return hashlib.sha256(self.name.encode()).digest()

    def _signature(self, body: bytes) -> bytes:
        return hmac.digest(job_key(self.token), self.name.encode() + body, "sha256")

    def _seal(self, **message: Any) -> bytes:
        body = json.dumps(message).encode()
        return self._label + self._signature(body) + body

    def _open(self, sealed: bytes) -> dict[str, Any]:
        """Return a message's fields, or none if its signature is wrong."""
        signed = sealed.removeprefix(self._label)
        signature, body = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        return json.loads(body) if hmac.compare_digest(signature, self._signature(body)) else {}

    def _missing(self, arrivals: dict[int, Arrival]) -> str:
        ranks = (str(rank) for rank in range(self.size) if rank not in arrivals)
        count = self.size - len(arrivals)
        more = f" and {count - 8} more" * (count > 8)
        return f"Missing: rank{'s' * (count > 1)} {', '.join(islice(ranks, 8))}{more}."

    def _lead(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        """Rank 0's part: collect all arrivals, decide, and tell everybody."""
        arrivals = {0: Arrival(network.machine_identity(), self.addresses[0][0])}
        callers: set[bytes] = set()
        start, reminders, has_refused = time.monotonic(), 0, False
        while len(arrivals) < self.size:
            waited = time.monotonic() - start
            if waited > settings.start_timeout:
                self._tell(callers, missing=self._missing(arrivals), is_over=True)
                raise _incomplete(self._missing(arrivals))
            if waited // _REMINDER_SECONDS > reminders:
                reminders += 1
                logger.warning(f"Rank 0 waits. {self._missing(arrivals)}")
            if self._listener.poll(int(_REPEAT_SECONDS * 1000)):
                caller, *_, sealed = self._listener.recv_multipart()
                if "rank" in (message := self._open(sealed)):
                    arrivals.setdefault(message["rank"], Arrival(*message["arrival"]))
                    callers.add(caller)
                    self._tell({caller}, missing=self._missing(arrivals))
                elif sealed.startswith(self._label):  # It may be a stranger, so the wait goes on.
                    self._listener.send_multipart([caller, self._label])
                    if not has_refused:
                        text = f"A rank with another token was turned away. {_SHARE_THE_TOKEN}"
                        logger.warning(text)
                    has_refused = True
        decision = decide([arrivals[rank] for rank in range(self.size)])
        self._tell(callers, decision=decision)
        return decision

    def _tell(self, callers: set[bytes], **message: Any) -> None:
        sealed = self._seal(**message)
        for caller in callers:
            self._listener.send_multipart([caller, sealed])

    def _follow(self, settings: Settings) -> Any:
        """Another rank's part: repeat its arrival until the decision comes."""
        untried, poller, missing = list(self.addresses), zmq.Poller(), ""
        dealers: dict[zmq.Socket[bytes], bytes] = {}
        deadline, next_repeat = time.monotonic() + settings.start_timeout, -math.inf
        while (now := time.monotonic()) < deadline:
            if now >= next_repeat:
                next_repeat = now + _REPEAT_SECONDS
                if untried and not missing:
                    host, port = untried.pop(0)
                    poller.register(dealer := self._dial(host, port), zmq.POLLIN)
                    arrival = Arrival(network.machine_identity(), host)
                    dealers[dealer] = self._seal(rank=self.rank, arrival=arrival)
                for dealer, sealed in dealers.items():
                    with suppress(zmq.Again):
                        dealer.send(sealed, zmq.DONTWAIT)
            for dealer, _ in poller.poll(math.ceil((next_repeat - now) * 1000)):
                if (answer := dealer.recv()) == self._label:
                    raise ConfigError(
                        f"Rank {self.rank} has another token than rank 0. {_SHARE_THE_TOKEN}"
                    )
                message = self._open(answer)
                if "decision" in message:
                    return message["decision"]
                missing = message.get("missing", missing)
                if message.get("is_over"):
                    raise _incomplete(missing)
        hosts = ", ".join(dict(self.addresses))
        raise _incomplete(
            missing
            or f"Missing: rank 0, which did not answer at {hosts}, from port "
            f"{self.addresses[0][1]} on. It has not called init(), or is not reached there: then "
            "set MASTER_ADDR."
        )

    def _dial(self, host: str, port: int) -> zmq.Socket[bytes]:
        dealer = self._context.socket(zmq.DEALER)
        dealer.setsockopt(zmq.SNDHWM, 1)
        dealer.setsockopt(zmq.IPV6, ":" in host)
        dealer.connect(network.endpoint(host, port))
        return dealer


def _incomplete(missing: str) -> PeerLostError:
    return PeerLostError(f"The job did not come together within BYTEPS_START_TIMEOUT. {missing}")
