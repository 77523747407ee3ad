"""Jobs that are described in torch.distributed's terms: by torchrun's variables, or by a store.

With DMLC_* variables too, torchrun only stands in for bpslaunch on the workers. Without them the
ranks find each other through the store, and rank 0 runs the scheduler on a thread.
"""

from __future__ import annotations

import ipaddress
import json
import socket
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from . import _network, _roles
from ._errors import ConfigError, PeerLostError
from ._roles import core
from ._settings import Settings, read_settings, read_variable, whole_number

_OF_A_WORKER = {
    "BYTEPS_LOCAL_RANK": "LOCAL_RANK",
    "BYTEPS_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "BYTEPS_GLOBAL_RANK": "RANK",
}


class Meeting(NamedTuple):
    store: Any  # A torch.distributed.Store
    rank: int
    size: int


def is_described(environ: Mapping[str, str]) -> bool:
    """Whether the job is described by this package's own variables."""
    return any(environ.get(name, "").strip() for name in ("DMLC_NUM_WORKER", "BYTEPS_LOCAL_SIZE"))


def organise(
    environ: Mapping[str, str], meeting: Meeting | None, generation: int
) -> tuple[Settings, core.Scheduler | None]:
    """This rank's settings, and the scheduler if it has had to start one for several hosts."""
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    own_place = given.keys() & {"BYTEPS_LOCAL_SIZE", "BYTEPS_LOCAL_RANK"}
    if not own_place and given.keys() >= {"WORLD_SIZE", *_OF_A_WORKER.values()}:
        if "DMLC_NUM_WORKER" in given or "DMLC_PS_ROOT_URI" in given:
            return _as_worker(given), None
        if given["LOCAL_WORLD_SIZE"] == given["WORLD_SIZE"] and _agrees(meeting, given):
            return _as_worker(given | {"GROUP_WORLD_SIZE": "1"}), None
    settings = read_settings(given)
    if is_described(given):
        return settings, None
    if meeting is None and given.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
        meeting = _open_store(given, settings)
    if meeting is None:
        return settings, None
    if settings.servers:
        raise ConfigError(
            "DMLC_NUM_SERVER is set, but servers need a scheduler of their own. Start one, and "
            "give every role DMLC_NUM_WORKER, DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT."
        )
    prefix = f"byteps_like/{given.get('TORCHELASTIC_RESTART_COUNT', 0)}/{generation}/"
    return _meet(meeting, prefix, given, settings)


def _agrees(meeting: Meeting | None, given: dict[str, str]) -> bool:
    place = given["RANK"], given["WORLD_SIZE"]
    return meeting is None or place == (str(meeting.rank), str(meeting.size))


def _as_worker(given: dict[str, str]) -> Settings:
    nodes = given.get("GROUP_WORLD_SIZE")
    if nodes and given.setdefault("DMLC_NUM_WORKER", nodes) != nodes:
        raise ConfigError(
            f"DMLC_NUM_WORKER is {given['DMLC_NUM_WORKER']}, but torchrun has {nodes} nodes."
        )
    if "GROUP_RANK" in given:
        given["DMLC_WORKER_ID"] = given["GROUP_RANK"]
    # One port belongs to one job of this machine, and a restart makes a new one.
    launch = [given.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")]
    launch += [given.get("TORCHELASTIC_RUN_ID", ""), given.get("MASTER_ADDR", "")]
    given["_BYTEPS_LAUNCH"] = uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(launch)).hex
    return read_settings(given | {ours: given[theirs] for ours, theirs in _OF_A_WORKER.items()})


def _open_store(given: dict[str, str], settings: Settings) -> Meeting | None:
    size = read_variable(given, "WORLD_SIZE", whole_number(1, 1 << 30), 1)
    read_variable(given, "RANK", whole_number(0, size - 1), 0)
    if size == 1:
        return None
    try:
        from torch.distributed import rendezvous  # type: ignore[attr-defined]
    except ImportError:
        return None
    try:
        return Meeting(
            *next(rendezvous("env://", timeout=timedelta(seconds=settings.start_timeout)))
        )
    except (RuntimeError, ValueError) as error:
        raise PeerLostError(
            f"The ranks did not meet at MASTER_ADDR:MASTER_PORT, {given['MASTER_ADDR']}:"
            f"{given['MASTER_PORT']}: {str(error).splitlines()[0]}"
        ) from None


def _host_of(store: Any, given: dict[str, str]) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", given.get("MASTER_ADDR", socket.gethostname())))


def _read(meeting: Meeting, key: str, writer: int, settings: Settings) -> Any:
    try:
        meeting.store.wait([key], timedelta(seconds=settings.start_timeout))
        return json.loads(meeting.store.get(key))
    except RuntimeError as error:
        raise PeerLostError(
            f"Rank {writer} did not join within BYTEPS_START_TIMEOUT, or its store is gone: "
            f"{str(error).splitlines()[0]}"
        ) from None


def _meet(
    meeting: Meeting, prefix: str, given: dict[str, str], settings: Settings
) -> tuple[Settings, core.Scheduler | None]:
    master = _network.resolve("MASTER_ADDR", _host_of(meeting.store, given))
    address = _network.own_address(settings, master, "MASTER_ADDR")
    node = f"{_network.machine_identity()}/{given.get('GROUP_RANK', '')}"
    meeting.store.set(f"{prefix}{meeting.rank}", json.dumps([node, address]))
    scheduler = None
    if meeting.rank == 0:
        ranks = [_read(meeting, f"{prefix}{rank}", rank, settings) for rank in range(meeting.size)]
        numbers = {node: number for number, node in enumerate(dict(ranks))}
        workers, port = [numbers[node] for node, _ in ranks], 0
        if len(numbers) > 1:
            # Its own name may lead a host to its loopback, which is no use to the others.
            outer = (known for _, known in ranks if not ipaddress.ip_address(known).is_loopback)
            address = _network.own_address(settings, next(outer, address), "MASTER_ADDR")
            scheduler = _roles.start_scheduler(
                replace(settings, workers=len(numbers), scheduler_host=address, scheduler_port=0)
            )
            port = int(scheduler.address.rpartition(":")[2])
        meeting.store.set(f"{prefix}job", json.dumps([workers, address, port, uuid.uuid4().hex]))
    workers, address, port, launch = _read(meeting, f"{prefix}job", 0, settings)
    own, sizes = workers[meeting.rank], Counter(workers)
    return replace(
        settings,
        workers=len(sizes),
        worker_id=own,
        local_rank=workers[: meeting.rank].count(own),
        local_size=sizes[own],
        global_rank=meeting.rank,
        scheduler_host=address,
        scheduler_port=port,
        launch=launch,
    ), scheduler
