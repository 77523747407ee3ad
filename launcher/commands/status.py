"""`bps status`: shows how a running job is doing.

The answer is built as the JSON document of `--json`, whose field names are fixed. The text is
printed from that document.
"""

from __future__ import annotations

import argparse
import json
import os
import re
from dataclasses import asdict, replace
from typing import Any

from byteps_like import Error, UsageError
from byteps_like._config.settings import read_some
from byteps_like._host import network
from byteps_like._recording.usage import Usage, saved_share
from byteps_like._roles import start, status_client
from byteps_like._roles.status_client import MemberStatus, Scheduler, Stage
from byteps_like._text import counted, listed, printable, size_text, time_text

from ..diagnostics import rank_rules
from ..diagnostics.findings import Finding, rate_text
from ..diagnostics.live_status import Status, watch
from ..diagnostics.tables import HEADINGS, TableSize, tables_of
from ..diagnostics.verdict import verdict_of
from .arguments import listening_address, seconds

EPILOG = """\
Without JOB, it asks the scheduler at DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT. If those are not set,
it looks for your jobs whose scheduler or `bps run` is on this machine. Asking at HOST:PORT needs
the job's token, in BYTEPS_JOB_TOKEN or ~/.byteps_like_token. The exit status is 0 if a scheduler
answers.

example: bps status --interval 10"""

_MAX_PENDING = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "job",
        nargs="?",
        metavar="JOB",
        help="the scheduler's HOST:PORT, or the process id of it or of `bps run`",
    )
    add(
        "--interval", type=seconds(0.1), default=2, metavar="S", help="seconds to watch the job [2]"
    )
    add(
        "--timeout",
        type=seconds(0.1),
        default=3,
        metavar="S",
        help="seconds to wait for an answer [3]",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--metrics",
        type=listening_address,
        metavar="[HOST:]PORT",
        help="keep serving the job's metrics to Prometheus, on the loopback unless HOST is given",
    )


def _schedulers(job: str | None) -> list[Scheduler]:
    """Find the scheduler that JOB or the environment names, or else all of the user's here."""
    if job is not None and re.fullmatch(r"[0-9]{1,10}", job):
        if found := status_client.schedulers_under(int(job)):
            return found
        raise UsageError(f"Process {job} has no scheduler of yours. `bps status` lists them.")
    settings = read_some(os.environ, "scheduler_host", "scheduler_port", "token", "encrypts")
    source = "DMLC_PS_ROOT_URI"
    if job is not None:
        match = re.fullmatch(r"\[?([^\[\]]+)\]?:([0-9]{1,5})", job)
        if not match or not 0 < int(match[2]) < 1 << 16:
            raise UsageError(f"{job!r} is neither HOST:PORT nor a process id.")
        settings = replace(settings, scheduler_host=match[1], scheduler_port=int(match[2]))
        source = "The host"
    if settings.scheduler_host and settings.scheduler_port:
        address = start.over_tcp(settings, network.resolve(source, settings.scheduler_host))
        where = f"{settings.scheduler_host}:{settings.scheduler_port}"
        return [Scheduler(address, f"The scheduler at {where}")]
    if found := status_client.local_schedulers():
        return found
    raise UsageError(
        "No job of yours has its scheduler on this machine, and a job of one rank has none. "
        "Run this beside the scheduler, or give its HOST:PORT."
    )


def _job_entry(scheduler: Scheduler, timeout: float) -> dict[str, Any]:
    """Describe a job in one row, for the list of several jobs."""
    entry = {"job": scheduler.pid, "stage": "silent", "ranks": 0, "servers": 0, "step": None}
    try:
        snapshot = status_client.ask(scheduler, timeout)
    except Error:
        return entry
    servers = sum(role.is_server for role in snapshot.roles)
    steps = [role.sample.totals.step for role in snapshot.roles if role.sample]
    counts = {"ranks": len(snapshot.roles) - servers, "servers": servers}
    return entry | counts | {"stage": snapshot.stage.value, "step": max(steps, default=None)}


def _role_entry(role: MemberStatus, usage: Usage | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": role.name, "place": role.location, "state": role.state.value}
    entry["silent_seconds"] = role.silent_seconds
    if role.who and role.sample:
        entry["pid"] = role.who.facts.pid
        entry |= {} if role.is_server else {"step": role.sample.totals.step}
    if usage:
        entry["sent_bytes_per_second"] = usage.sent_in_all / usage.seconds
        entry["saved"] = saved_share([usage])
        entry["cores_used"] = usage.cores_used
    if usage and not role.is_server:
        entry["steps_per_second"] = usage.work.steps / usage.seconds
        entry["tensor_bytes_per_second"] = usage.work.bytes / usage.seconds
        entry |= {"waiting": usage.waiting, "waiting_for_others": usage.for_others}
    return entry


def _pending(roles: list[MemberStatus]) -> list[dict[str, Any]]:
    """List the oldest pending operations, each with the ranks that have submitted it."""
    entries: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}
    for role in roles:
        if (sample := role.sample) is None:
            continue
        for one in sample.pending:
            age = sample.time - one.submitted_at
            entry = entries.setdefault(
                (one.name, one.ranks),
                {
                    "name": one.name,
                    "seconds": age,
                    "bytes": one.bytes,
                    "matched": False,
                    "ranks": [],
                },
            )
            entry["seconds"] = max(entry["seconds"], age)
            entry["matched"] |= one.matched
            entry["ranks"].append(role.rank)
    return sorted(entries.values(), key=lambda entry: -entry["seconds"])[:_MAX_PENDING]


def _describe(status: Status) -> dict[str, Any]:
    snapshot, findings = status.snapshot, status.findings()
    awaited = rank_rules.awaited(status.running)
    is_running = snapshot.stage is Stage.RUNNING
    return {
        "stage": snapshot.stage.value,
        "roles": [_role_entry(role, status.usages.get(role.name)) for role in snapshot.roles],
        "behind": [usage.who.rank for usage in awaited.lacking] if awaited else [],
        "pending": _pending(snapshot.roles),
        "tables": list(
            map(asdict, tables_of(role.sample for role in snapshot.roles if role.sample))
        ),
        "findings": list(map(asdict, findings)),
        "verdict": verdict_of(status.running, findings) if is_running else snapshot.detail,
    }


# For each field of a role's entry: the heading of its column, and the function that formats it.
_COLUMNS: dict[str, tuple[str, Any]] = {
    "role": ("Role", str),
    "place": ("Host", str),
    "state": ("State", str),
    "step": ("Step", str),
    "steps_per_second": ("Steps/s", "{:.2f}".format),
    "tensor_bytes_per_second": ("Tensors", lambda rate: f"{size_text(rate)}/s"),
    "sent_bytes_per_second": ("Sent", rate_text),
    "saved": ("Saved", "{:.0%}".format),
    "waiting": ("Waiting", "{:.0%}".format),
    "waiting_for_others": ("For ranks", "{:.0%}".format),
    "cores_used": ("Cores", "{:.2f}".format),
}


def _print_table(rows: list[list[str]], left: int) -> None:
    """Print aligned columns. The first `left` columns align left, and the others right."""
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
    if job["tables"]:
        _print_table([HEADINGS, *(TableSize(**table).cells() for table in job["tables"])], 1)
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


def _serve_metrics(arguments: argparse.Namespace, schedulers: list[Scheduler]) -> int:
    """Serve until the user ends this command. JOB is looked up again for each scrape."""
    from ..diagnostics import metrics

    if len(schedulers) > 1:
        raise UsageError("You have several jobs here. Name one of those that `bps status` lists.")
    metrics.serve(arguments.metrics, lambda: _schedulers(arguments.job), arguments.timeout).join()
    return 0


def main(arguments: argparse.Namespace) -> int:
    schedulers = _schedulers(arguments.job)
    if arguments.metrics:
        return _serve_metrics(arguments, schedulers)
    if len(schedulers) > 1:
        answer = {"jobs": [_job_entry(one, arguments.timeout) for one in schedulers]}
    else:
        answer = _describe(watch(schedulers[0], arguments.interval, arguments.timeout))
    if arguments.json:
        print(json.dumps({"version": 1} | answer))
    elif "jobs" in answer:
        _print_jobs(answer["jobs"])
    else:
        _print_job(answer)
    return 0
