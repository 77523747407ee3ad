"""Finds a job that is described as for torch.distributed: by torchrun's variables, or a store."""

from __future__ import annotations

import json
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from .._config.settings import Settings
from .._errors import ConfigError, PeerLostError
from .._host import network
from .rendezvous import Arrival, Assignment, as_worker
from .tasks import read_assignment, read_rank

_PREFIX = "byteps_like/"
_ASSIGNMENT = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# One port belongs to one job of this machine, and a restart makes a new one.
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class Store(NamedTuple):
    """A store of torch.distributed, with this process's rank and the number of ranks."""

    store: Any  # A torch.distributed.Store
    rank: int
    size: int


def worker_settings(variables: dict[str, str], store: Store | None) -> Settings | None:
    """Return the settings of a rank of torchrun, or None if it needs a rendezvous or is none."""
    if not variables.keys() >= set(_ASSIGNMENT):
        return None
    assignment, size = read_assignment(variables, *_ASSIGNMENT)
    if "DMLC_NUM_WORKER" in variables or "DMLC_PS_ROOT_URI" in variables:
        return _as_worker(variables, assignment, variables.get("GROUP_WORLD_SIZE"))
    if assignment.local_size == size and (
        store is None or (store.rank, store.size) == (assignment.rank, size)
    ):
        return _as_worker(variables, assignment, "1")
    return None


def _as_worker(variables: dict[str, str], assignment: Assignment, nodes: str | None) -> Settings:
    if nodes and variables.setdefault("DMLC_NUM_WORKER", nodes) != nodes:
        raise ConfigError(
            f"DMLC_NUM_WORKER is {variables['DMLC_NUM_WORKER']}, but torchrun has {nodes} nodes."
        )
    if "GROUP_RANK" in variables:
        variables["DMLC_WORKER_ID"] = variables["GROUP_RANK"]
    return as_worker(variables, assignment, json.dumps([variables.get(name) for name in _JOB]))


def open_store(variables: Mapping[str, str], settings: Settings) -> Store | None:
    """Connect to the store at MASTER_ADDR:MASTER_PORT, if the variables describe several ranks."""
    if not variables.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        return None
    if read_rank(variables, "RANK", "WORLD_SIZE") == (0, 1):
        return None
    try:
        from torch.distributed import rendezvous  # type: ignore[attr-defined]
    except ImportError:
        return None
    try:
        return Store(*next(rendezvous("env://", timeout=timedelta(seconds=settings.start_timeout))))
    except (RuntimeError, ValueError) as error:
        raise PeerLostError(
            f"The ranks did not meet at MASTER_ADDR:MASTER_PORT, {variables['MASTER_ADDR']}:"
            f"{variables['MASTER_PORT']}: {str(error).splitlines()[0]}"
        ) from None


class StoreRendezvous:
    """A `Rendezvous` through a store. Anybody who reaches that can read it, so it gets no secret.

    The store outlasts torchrun's restarts, which the nodes do not count alike, so it may hold the
    keys of an earlier rendezvous. Rank 0 therefore gives each rendezvous a random name. Another
    rank arrives under whatever name it finds, with a random id of its own, and accepts only a
    decision that lists that id.
    """

    def __init__(self, store: Store, variables: Mapping[str, str]) -> None:
        self._store, self.rank, self.size = store
        self._variables = variables

    def agree(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        worker = f"{network.machine_identity()}/{self._variables.get('GROUP_RANK', '')}"
        arrival = Arrival(worker, network.resolve("MASTER_ADDR", self._host()))
        if self.rank == 0:
            return self._lead(arrival, settings, decide)
        with _waiting_for(0):
            return self._follow(arrival, settings)

    def _lead(
        self, arrival: Arrival, settings: Settings, decide: Callable[[list[Arrival]], Any]
    ) -> Any:
        name, ids, arrivals = uuid.uuid4().hex, [], [arrival]
        self._write("rendezvous", name)
        for rank in range(1, self.size):
            with _waiting_for(rank):
                follower, *fields = self._await(f"{name}/arrival/{rank}", settings)
            ids.append(follower)
            arrivals.append(Arrival(*fields))
        decision = decide(arrivals)
        self._write(f"{name}/decision", [ids, decision])
        for rank in range(1, self.size):  # The store may end with this call, if it is rank 0's.
            with _waiting_for(rank):
                self._await(f"{name}/departure/{rank}", settings)
        return decision

    def _follow(self, arrival: Arrival, settings: Settings) -> Any:
        own_id, name, pause = uuid.uuid4().hex, None, 0.01
        deadline = time.monotonic() + settings.start_timeout
        while time.monotonic() < deadline:
            if (latest := self._await("rendezvous", settings)) != name:
                name, pause = latest, 0.01
                self._write(f"{name}/arrival/{self.rank}", [own_id, *arrival])
            if self._store.check([f"{_PREFIX}{name}/decision"]):
                ids, decision = self._await(f"{name}/decision", settings)
                if own_id in ids:
                    self._write(f"{name}/departure/{self.rank}", True)
                    return decision
            time.sleep(pause := min(pause * 1.5, 0.5))
        raise RuntimeError("it has not called init(), or waits for another rank.")

    def _host(self) -> str:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(getattr(store, "host", self._variables.get("MASTER_ADDR", socket.gethostname())))

    def _write(self, key: str, value: Any) -> None:
        self._store.set(_PREFIX + key, json.dumps(value))

    def _await(self, key: str, settings: Settings) -> Any:
        self._store.wait([_PREFIX + key], timedelta(seconds=settings.start_timeout))
        return json.loads(self._store.get(_PREFIX + key))


@contextmanager
def _waiting_for(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(
            f"Rank {rank} did not arrive within BYTEPS_START_TIMEOUT, or its store is gone: "
            f"{str(error).splitlines()[0]}"
        ) from None
