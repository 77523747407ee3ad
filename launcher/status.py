"""`bps status`: how a running job is doing."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

from byteps_like import Error, UsageError, _network, _roles
from byteps_like._diagnosis import inquiry, rank_rules
from byteps_like._diagnosis.findings import Finding, rate_text
from byteps_like._diagnosis.inquiry import Role, Scheduler, Status
from byteps_like._diagnosis.usage import Usage
from byteps_like._diagnosis.verdict import verdict_of
from byteps_like._settings import read_some
from byteps_like._wording import counted, listed, printable, size_text, time_text

EPILOG = """\
Without JOB it asks the scheduler that DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT name, or else looks
for your jobs whose scheduler or `bps run` is on this machine. HOST:PORT needs the job's
BYTEPS_JOB_TOKEN. The exit status is 0 if a scheduler has answered.

example: bps status --interval 10"""

_MOST_PENDING = 8


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 to 3600")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", nargs="?", metavar="JOB", help="its scheduler's HOST:PORT, or process id here")
    add("--interval", type=_seconds, default=2, metavar="S", help="how long to watch [2]")
    add("--timeout", type=_seconds, default=3, metavar="S", help="how long an answer may take [3]")
    add("--json", action="store_true", help="print JSON")


def _schedulers(job: str | None) -> list[Scheduler]:
    if job is not None and re.fullmatch(r"[0-9]{1,10}", job):
        if found := [one for one in inquiry.local_schedulers() if one.pid == int(job)]:
            return found
        raise UsageError(f"Process {job} has no scheduler of yours. `bps status` lists them.")
    settings = read_some(os.environ, "scheduler_host", "scheduler_port", "token")
    source = "DMLC_PS_ROOT_URI"
    if job is not None:
        match = re.fullmatch(r"\[?([^\[\]]+)\]?:([0-9]{1,5})", job)
        if not match or not 0 < int(match[2]) < 1 << 16:
            raise UsageError(f"{job!r} is neither HOST:PORT nor a process id.")
        settings = replace(settings, scheduler_host=match[1], scheduler_port=int(match[2]))
        source = "The host"
    if settings.scheduler_host and settings.scheduler_port:
        address = _roles.over_tcp(settings, _network.resolve(source, settings.scheduler_host))
        where = f"{settings.scheduler_host}:{settings.scheduler_port}"
        return [Scheduler(address, f"The scheduler at {where}")]
    if found := inquiry.local_schedulers():
        return found
    raise UsageError(
        "No job of yours has its scheduler on this machine, and a job of one rank has none. "
        "Run this beside the scheduler, or give its HOST:PORT."
    )


def _job_entry(scheduler: Scheduler, patience: float) -> dict[str, Any]:
    entry = {"job": scheduler.pid, "stage": "silent", "ranks": 0, "servers": 0, "step": None}
    try:
        snapshot = inquiry.ask(scheduler, patience)
    except Error:
        return entry
    servers = sum(role.is_server for role in snapshot.roles)
    steps = [role.sample.totals.step for role in snapshot.roles if role.sample]
    counts = {"ranks": len(snapshot.roles) - servers, "servers": servers}
    return entry | counts | {"stage": snapshot.stage, "step": max(steps, default=None)}


def _role_entry(role: Role, usage: Usage | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": role.name, "place": role.place, "state": role.state}
    entry["silent_seconds"] = role.silent_seconds
    if role.who and role.sample:
        entry["pid"] = role.who.facts.pid
        entry |= {} if role.is_server else {"step": role.sample.totals.step}
    if usage:
        entry["sent_bytes_per_second"] = usage.sent / usage.seconds
        entry["cores_used"] = usage.cores_used
    if usage and not role.is_server:
        entry["steps_per_second"] = usage.totals.step / usage.seconds
        entry["tensor_bytes_per_second"] = usage.totals.bytes / usage.seconds
        entry |= {"waiting": usage.waiting, "waiting_for_others": usage.for_others}
    return entry


def _pending(roles: list[Role]) -> list[dict[str, Any]]:
    found = defaultdict(list)
    for role in roles:
        if sample := role.sample:
            for one in sample.pending:
                found[one.name, one.ranks].append((sample.time - one.submitted_at, role.rank, one))
    entries: list[dict[str, Any]] = [
        {
            "name": name,
            "seconds": max(holders)[0],
            "bytes": holders[0][2].bytes,
            "matched": any(one.matched for *_, one in holders),
            "ranks": [rank for _, rank, _ in holders],
        }
        for (name, _), holders in found.items()
    ]
    return sorted(entries, key=lambda entry: -entry["seconds"])[:_MOST_PENDING]


def _describe(status: Status) -> dict[str, Any]:
    snapshot, findings = status.snapshot, status.findings()
    awaited = rank_rules.awaited(status.at_work)
    is_running = snapshot.stage == "running"
    return {
        "stage": snapshot.stage,
        "roles": [_role_entry(role, status.usages.get(role.name)) for role in snapshot.roles],
        "behind": [usage.who.rank for usage in awaited[2]] if awaited else [],
        "pending": _pending(snapshot.roles),
        "findings": list(map(asdict, findings)),
        "verdict": verdict_of(status.at_work, findings) if is_running else snapshot.detail,
    }


_COLUMNS: dict[str, tuple[str, Any]] = {
    "role": ("Role", str),
    "place": ("Host", str),
    "state": ("State", str),
    "step": ("Step", str),
    "steps_per_second": ("Steps/s", "{:.2f}".format),
    "tensor_bytes_per_second": ("Tensors", lambda rate: f"{size_text(rate)}/s"),
    "sent_bytes_per_second": ("Sent", rate_text),
    "waiting": ("Waiting", "{:.0%}".format),
    "waiting_for_others": ("For ranks", "{:.0%}".format),
    "cores_used": ("Cores", "{:.2f}".format),
}


def _print_table(rows: list[list[str]], left: int) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def _print_job(job: dict[str, Any]) -> None:
    print(f"The job {'has' if job['stage'] == 'ended' else 'is'} {job['stage']}.\n")
    keys = [key for key in _COLUMNS if any(role.get(key) for role in job["roles"])]
    rows = [
        [_COLUMNS[key][1](role[key]) if key in role else "" for key in keys]
        for role in job["roles"]
    ]
    if rows:
        _print_table([[_COLUMNS[key][0] for key in keys], *rows], 3)
        print()
    if job["behind"]:
        print(f"Behind: rank {listed(job['behind'])}")
    for tensor in job["pending"]:
        state = "in transfer" if tensor["matched"] else f"only from rank {listed(tensor['ranks'])}"
        print(
            f'Pending: "{printable(tensor["name"])}" ({size_text(tensor["bytes"])}) for '
            f"{time_text(tensor['seconds'])}, {state}"
        )
    if job["pending"]:
        print()
    print(*[Finding(**finding) for finding in job["findings"]] or [job["verdict"]], sep="\n")


def _print_jobs(jobs: list[dict[str, Any]]) -> None:
    print(f"You have {counted(len(jobs), 'job')} here. For one of them, run `bps status JOB`.\n")
    rows = [["" if value is None else str(value) for value in job.values()] for job in jobs]
    _print_table([["JOB", "Stage", "Ranks", "Servers", "Step"], *rows], 2)


def main(arguments: argparse.Namespace) -> int:
    schedulers = _schedulers(arguments.job)
    if len(schedulers) > 1:
        answer = {"jobs": [_job_entry(one, arguments.timeout) for one in schedulers]}
    else:
        answer = _describe(inquiry.watch(schedulers[0], arguments.interval, arguments.timeout))
    if arguments.json:
        print(json.dumps({"version": 1} | answer))
    elif "jobs" in answer:
        _print_jobs(answer["jobs"])
    else:
        _print_job(answer)
    return 0
