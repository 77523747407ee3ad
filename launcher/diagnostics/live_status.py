"""Measures a running job, from two answers of its scheduler."""

from __future__ import annotations

import time
from dataclasses import dataclass

from byteps_like import Error
from byteps_like._recording.usage import Usage, measure
from byteps_like._roles.status_client import MemberState, Scheduler, Snapshot, Stage, ask
from byteps_like._text import listed

from .findings import Finding
from .verdict import findings_of


@dataclass(frozen=True)
class Status:
    """A job's latest state, and what its roles have done while they were watched."""

    snapshot: Snapshot
    usages: dict[str, Usage]  # By role name. Only roles that have answered twice are here.

    @property
    def running(self) -> list[Usage]:
        """The usage of the roles that are still running."""
        names = [role.name for role in self.snapshot.roles if role.state is MemberState.RUNNING]
        return [self.usages[name] for name in names if name in self.usages]

    def findings(self) -> list[Finding]:
        silent = [role for role in self.snapshot.roles if role.state is MemberState.SILENT]
        if not silent:
            return findings_of(self.running)
        finding = Finding(
            "silent",
            listed(role.name for role in silent),
            f"No answer comes from {listed(f'{role.name} ({role.location})' for role in silent)}.",
            "Check that the process is not stopped or swapped out, and that its host is on the "
            "network. After BYTEPS_TIMEOUT it counts as lost.",
        )
        return [finding, *findings_of(self.running)]


def watch(scheduler: Scheduler, seconds: float, timeout: float) -> Status:
    """Ask the scheduler twice, `seconds` apart. Each answer may take `timeout` seconds."""
    first = ask(scheduler, timeout)
    if first.stage is not Stage.RUNNING:
        return Status(first, {})
    time.sleep(seconds)
    try:
        last = ask(scheduler, timeout)
    except Error as error:
        raise type(error)(f"{error} It did a moment ago, so the job may just have ended.") from None
    return status_between(first, last)


def status_between(first: Snapshot, last: Snapshot) -> Status:
    """The state of `last`, with what the roles have done since `first`."""
    earlier = {role.name: role for role in first.roles if role.sample}
    usages = {}
    for role in last.roles:
        before = earlier.get(role.name)
        if role.who and role.sample and before and before.sample and before.who == role.who:
            usages[role.name] = measure(role.who, [before.sample, role.sample])
    return Status(last, {name: usage for name, usage in usages.items() if usage})
