"""Finds running jobs, and asks one how it is doing."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from pathlib import Path

from .._errors import Error
from .._roles import core
from .._wording import listed, printable
from .findings import Finding
from .samples import Fields, Identity, Sample
from .usage import Usage, measure
from .verdict import findings_of

# As in ps_core/control/status.h.
_STAGES = ("gathering", "running", "regrouping", "ended")
_STATES = ("waiting", "running", "finished", "away", "lost")


@dataclass(frozen=True)
class Scheduler:
    address: core.ControlAddress
    name: str
    pid: int | None = None  # If it is on this machine.


@dataclass(frozen=True)
class Role:
    is_server: bool
    rank: int  # -1 until it has one.
    place: str
    state: str
    silent_seconds: float
    who: Identity | None
    sample: Sample | None

    @property
    def name(self) -> str:
        kind = "server" if self.is_server else "rank"
        return f"{kind} {self.rank}" if self.rank >= 0 else f"a {kind}"


@dataclass(frozen=True)
class Snapshot:
    stage: str
    detail: str
    roles: list[Role]


@dataclass(frozen=True)
class Status:
    snapshot: Snapshot
    usages: dict[str, Usage]  # By the names of the roles that have answered twice.

    @property
    def at_work(self) -> list[Usage]:
        names = [role.name for role in self.snapshot.roles if role.state == "running"]
        return [self.usages[name] for name in names if name in self.usages]

    def findings(self) -> list[Finding]:
        silent = [role for role in self.snapshot.roles if role.state == "silent"]
        if not silent:
            return findings_of(self.at_work)
        finding = Finding(
            "silent",
            listed(role.name for role in silent),
            f"No answer comes from {listed(f'{role.name} ({role.place})' for role in silent)}.",
            "Check that the process is not stopped or swapped out, and that its host is on the "
            "network. After BYTEPS_TIMEOUT it counts as lost.",
        )
        return [finding, *findings_of(self.at_work)]


def local_schedulers() -> list[Scheduler]:
    """This user's, in this network namespace."""
    pattern = rf" @({re.escape(core.status_socket_prefix())}([0-9]+)-[0-9]+)$"
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    found = {(int(pid), name) for name, pid in re.findall(pattern, sockets, re.MULTILINE)}
    return [
        Scheduler(core.ControlAddress("shm", name, b""), f"The scheduler in process {pid}", pid)
        for pid, name in sorted(found)
    ]


def ask(scheduler: Scheduler, patience: float) -> Snapshot:
    try:
        stage, detail, entries = core.ask_status(scheduler.address, patience)
    except Error as error:
        raise type(error)(f"{scheduler.name} {error}") from None
    roles = []
    for number, is_server, rank, place, silent, answer in entries:
        state, who, sample = _STATES[number], None, None
        try:
            fields = Fields(answer)
            who, sample = Identity.read(fields), Sample.read(fields)
        except ValueError:
            state = "silent" if state in ("running", "finished") else state
        roles.append(Role(is_server, rank, printable(place), state, silent, who, sample))
    return Snapshot(_STAGES[stage], printable(detail).strip(), roles)


def watch(scheduler: Scheduler, seconds: float, patience: float) -> Status:
    first = ask(scheduler, patience)
    if first.stage != "running":
        return Status(first, {})
    time.sleep(seconds)
    try:
        last = ask(scheduler, patience)
    except Error as error:
        raise type(error)(f"{error} It did a moment ago, so the job may just have ended.") from None
    earlier = {role.name: role for role in first.roles if role.sample}
    usages = {}
    for role in last.roles:
        before = earlier.get(role.name)
        if role.who and role.sample and before and before.sample and before.who == role.who:
            usages[role.name] = measure(role.who, [before.sample, role.sample])
    return Status(last, {name: usage for name, usage in usages.items() if usage})
