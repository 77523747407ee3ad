"""Where the ranks of srun or mpirun gather: rank 0's addresses and port, and the job's token."""

from __future__ import annotations

import secrets
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from .. import _network
from .._diagnosis.interfaces import read_interfaces
from .._errors import ConfigError, PeerLostError
from .._settings import Settings, read_variable, whole_number
from .gathering import Gathering
from .tasks import Board, Task

_PORTS = range(20000, 29000)  # Below torch.distributed's, Kubernetes's and the kernel's own.
_PORTS_TO_TRY = 8
_MOST_ADDRESSES = 8  # PMI takes only short values.


@contextmanager
def gather(
    task: Task, given: Mapping[str, str], settings: Settings, generation: int
) -> Iterator[Gathering]:
    board, key = task.open_board(settings.start_timeout), f"byteps_like.{generation}"
    publishes = board is not None and task.place.rank == 0
    with closing(Gathering(task.place.rank, task.size)) as gathering:
        if board is None:
            hosts, ports = [_first_host(task, given)], _ports(task, given)
            gathering.token, gathering.name = settings.token, f"{task.job} {key}"
            if task.place.rank == 0:
                gathering.listen(ports, hosts[0])
        else:
            if publishes:
                hosts = _own_addresses(given, settings)
                port = gathering.listen([0], hosts[0])
                board.publish(key, ",".join([secrets.token_hex(32), str(port), *hosts]))
            secret, number, *hosts = _await_notice(board, key, settings).split(",")
            gathering.token, gathering.name = settings.token or secret, secret
            ports = [int(number)]
        gathering.endpoints = [(host, port) for host in hosts for port in ports]
        yield gathering
    if board is not None and publishes:  # The task's next program must not find it.
        board.withdraw(key)


def _first_host(task: Task, given: Mapping[str, str]) -> str:
    if "MASTER_ADDR" in given:
        return _network.resolve("MASTER_ADDR", given["MASTER_ADDR"])
    advice = "Set MASTER_ADDR to an address of rank 0's host, for every rank."
    if not task.first_host:
        cause = (
            "it is not on the first node" if task.engine == "srun" else "libpmix.so.2 is missing"
        )
        raise ConfigError(f"The ranks of {task.engine} cannot find rank 0: {cause}. {advice}")
    try:
        return _network.resolve("The first node of SLURM_STEP_NODELIST", task.first_host)
    except ConfigError as error:
        raise ConfigError(f"{error} {advice}") from None


def _ports(task: Task, given: Mapping[str, str]) -> list[int]:
    """Rank 0 takes the first that is free. MASTER_PORT itself belongs to torch.distributed."""
    derived = _PORTS[zlib.crc32(task.job.encode()) % len(_PORTS)]
    last = read_variable(given, "MASTER_PORT", whole_number(1, 65535 - _PORTS_TO_TRY), derived)
    reserved = () if "MASTER_PORT" in given else task.ports[:2]
    return [*dict.fromkeys(reserved), *range(last + 1, last + 1 + _PORTS_TO_TRY)]


def _own_addresses(given: Mapping[str, str], settings: Settings) -> list[str]:
    """In the order in which others should try them: the fastest link first, bridges last."""
    if "MASTER_ADDR" in given:
        return [_network.resolve("MASTER_ADDR", given["MASTER_ADDR"])]
    if settings.node_host or settings.interface:
        return [_network.own_address(settings, "")]
    found = sorted(
        read_interfaces(), key=lambda each: (not _network.is_card(each.name), -each.mbit)
    )
    return [each.address for each in found][:_MOST_ADDRESSES] or ["127.0.0.1"]


def _await_notice(board: Board, key: str, settings: Settings) -> str:
    deadline, pause = time.monotonic() + settings.start_timeout, 0.01
    while (notice := board.look_up(key)) is None:
        if time.monotonic() > deadline:
            raise PeerLostError(
                "The job did not come together within BYTEPS_START_TIMEOUT. Missing: rank 0, "
                "which has not called init()."
            )
        time.sleep(pause := min(pause * 1.5, 0.5))
    return notice
