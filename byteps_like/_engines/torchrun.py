"""Jobs that are described in torch.distributed's terms: by torchrun's variables, or by a store."""

from __future__ import annotations

import json
import socket
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from .. import _network
from .._errors import ConfigError, PeerLostError
from .._settings import Settings
from .meeting import Arrival, Place, as_worker
from .tasks import read_place, read_rank

_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# One port belongs to one job of this machine, and a restart makes a new one.
_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class Store(NamedTuple):
    store: Any  # A torch.distributed.Store
    rank: int
    size: int


def worker_settings(given: dict[str, str], store: Store | None) -> Settings | None:
    """The settings of a rank that torchrun has started, unless it has to meet the others first."""
    if not given.keys() >= set(_PLACE):
        return None
    place, size = read_place(given, *_PLACE)
    if "DMLC_NUM_WORKER" in given or "DMLC_PS_ROOT_URI" in given:
        return _as_worker(given, place, given.get("GROUP_WORLD_SIZE"))
    if place.local_size == size and (
        store is None or (store.rank, store.size) == (place.rank, size)
    ):
        return _as_worker(given, place, "1")
    return None


def _as_worker(given: dict[str, str], place: Place, nodes: str | None) -> Settings:
    if nodes and given.setdefault("DMLC_NUM_WORKER", nodes) != nodes:
        raise ConfigError(
            f"DMLC_NUM_WORKER is {given['DMLC_NUM_WORKER']}, but torchrun has {nodes} nodes."
        )
    if "GROUP_RANK" in given:
        given["DMLC_WORKER_ID"] = given["GROUP_RANK"]
    return as_worker(given, place, json.dumps([given.get(name) for name in _JOB]))


def open_store(given: Mapping[str, str], settings: Settings) -> Store | None:
    if not given.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        return None
    if read_rank(given, "RANK", "WORLD_SIZE") == (0, 1):
        return None
    try:
        from torch.distributed import rendezvous  # type: ignore[attr-defined]
    except ImportError:
        return None
    try:
        return Store(*next(rendezvous("env://", timeout=timedelta(seconds=settings.start_timeout))))
    except (RuntimeError, ValueError) as error:
        raise PeerLostError(
            f"The ranks did not meet at MASTER_ADDR:MASTER_PORT, {given['MASTER_ADDR']}:"
            f"{given['MASTER_PORT']}: {str(error).splitlines()[0]}"
        ) from None


class StoreMeeting:
    def __init__(self, store: Store, given: Mapping[str, str], generation: int) -> None:
        self._store, self.rank, self._size = store
        self._given = given
        self._prefix = f"byteps_like/{given.get('TORCHELASTIC_RESTART_COUNT', 0)}/{generation}/"

    def agree(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        worker = f"{_network.machine_identity()}/{self._given.get('GROUP_RANK', '')}"
        self._write(str(self.rank), Arrival(worker, _network.resolve("MASTER_ADDR", self._host())))
        if self.rank == 0:
            arrivals = [self._read(str(rank), rank, settings) for rank in range(self._size)]
            self._write("job", decide([Arrival(*arrival) for arrival in arrivals]))
        return self._read("job", 0, settings)

    def _host(self) -> str:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(getattr(store, "host", self._given.get("MASTER_ADDR", socket.gethostname())))

    def _write(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, json.dumps(value))

    def _read(self, key: str, writer: int, settings: Settings) -> Any:
        try:
            self._store.wait([self._prefix + key], timedelta(seconds=settings.start_timeout))
            return json.loads(self._store.get(self._prefix + key))
        except RuntimeError as error:
            raise PeerLostError(
                f"Rank {writer} did not join within BYTEPS_START_TIMEOUT, or its store is gone: "
                f"{str(error).splitlines()[0]}"
            ) from None
