"""How an engine's ranks become workers, whichever engine it is."""

from __future__ import annotations

import ipaddress
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from .. import _network, _roles
from .._roles import core
from .._settings import Settings, read_settings


class Place(NamedTuple):
    rank: int
    local_rank: int
    local_size: int


class Arrival(NamedTuple):
    worker: str  # Equal for the ranks that form one.
    route: str  # The address at which this rank has found the meeting.


class Meeting(Protocol):
    @property
    def rank(self) -> int: ...

    def agree(self, settings: Settings, decide: Callable[[list[Arrival]], Any]) -> Any:
        """What `decide` returns on rank 0, for the arrivals of all ranks. It travels as JSON."""


def as_worker(given: Mapping[str, str], place: Place, job: str) -> Settings:
    """For ranks that need no meeting: they share a host, or the job has a scheduler process."""
    worker = given.get("DMLC_WORKER_ID") or _network.machine_identity()
    return read_settings(
        {
            **given,
            "BYTEPS_GLOBAL_RANK": str(place.rank),
            "BYTEPS_LOCAL_RANK": str(place.local_rank),
            "BYTEPS_LOCAL_SIZE": str(place.local_size),
            "_BYTEPS_LAUNCH": uuid.uuid5(uuid.NAMESPACE_OID, f"{job}/{worker}").hex,
        }
    )


def _scheduler_address(arrivals: list[Arrival], settings: Settings) -> str:
    """Only other hosts show what can be reached. Its own name may lead one to its loopback."""
    others_first = sorted(arrivals, key=lambda arrival: arrival.worker == arrivals[0].worker)
    routes = [arrival.route for arrival in others_first]
    route = min(routes, key=lambda route: ipaddress.ip_address(route).is_loopback)
    return _network.own_address(settings, route, "MASTER_ADDR")


def meet(meeting: Meeting, settings: Settings) -> tuple[Settings, core.Scheduler | None]:
    scheduler = None

    def decide(arrivals: list[Arrival]) -> tuple[list[int], str, int, str]:
        nonlocal scheduler
        numbers = {worker: number for number, worker in enumerate(dict(arrivals))}
        address, port = "", 0
        if len(numbers) > 1:
            address = _scheduler_address(arrivals, settings)
            scheduler = _roles.start_scheduler(
                replace(settings, workers=len(numbers), scheduler_host=address, scheduler_port=0)
            )
            port = int(scheduler.address.rpartition(":")[2])
        return [numbers[arrival.worker] for arrival in arrivals], address, port, uuid.uuid4().hex

    workers, address, port, launch = meeting.agree(settings, decide)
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
