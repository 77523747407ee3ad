"""What the ranks do together on their tables: a step, and the norm of a gradient.

Before a step, each rank reports what it is about to do. All ranks judge the same reports, and so
either all vote for the step or all refuse it. With staleness, a step judges the reports of an
earlier one instead, and does not wait for the other ranks.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._errors import Error, MismatchError, UsageError
from .._job import basics
from .._native import core
from .._ops.objects import allgather_object, start_allgather_object
from . import moving, room
from .commits import commits
from .holders import holders
from .options import digest
from .registry import Agreement, TrainedTable, drain, present, registry
from .rules import Rule, Update
from .stored import Request, routes_to

# While copies are being filled, a step spends this part of its time on that, within these bounds.
_FILLING_SHARE = 0.25
_FILLING_SECONDS = 0.02, 2.0


class _Report(NamedTuple):
    """What one rank is about to do.

    Attributes:
        intent: A digest of all its tables, and of the rules of those that take the step.
        news_count: How much it has heard of the holders.
        has_gradient: For each table that takes the step.
        refusal: Why the step cannot be taken, if so.
    """

    intent: int
    news_count: int
    has_gradient: list[bool]
    refusal: str


def step(updates: Mapping[TrainedTable, Update]) -> None:
    """Apply the ranks' gradients to these tables. Every rank must call it, and drops its own."""
    tables = sorted(updates, key=lambda table: table.name)
    try:
        for table in tables:
            agreement = registry.ready(table)
        registry.ready()
        registry.await_positions()
        _step(agreement, {table: updates[table] for table in tables})
    finally:
        for table in tables:
            table.gradient.clear()


def _step(agreement: Agreement, updates: dict[TrainedTable, Update]) -> None:
    for table in updates:
        table.gradient.offer()
    rules = {table: update.rule_at(_rule_step(table, update)) for table, update in updates.items()}
    is_moving = agreement.needs_plan or agreement.is_moving
    has_new_rule = any(_rule_step(table, update) == 1 for table, update in updates.items())
    lag = 0 if is_moving or has_new_rule else min(table.options.staleness for table in updates)
    report = _Report(
        digest(*_intent(rules).values()),
        holders().news_count,
        [table.gradient.exists for table in updates],
        room.lack_for_a_step(rules, lag),
    )
    reports = _exchange(agreement, report, rules, lag)
    voters = len(reports) if lag == 0 else basics.size()
    moves = lag == 0 and voters == basics.size()  # Nothing moves while a rank waits in join().
    if moves and agreement.is_moving and not agreement.needs_plan:
        elapsed = time.monotonic() - agreement.last_step
        moving.fill(agreement, float(np.clip(_FILLING_SHARE * elapsed, *_FILLING_SECONDS)))
    for index, (table, update) in enumerate(updates.items()):
        if lag or any(one.has_gradient[index] for one in reports):
            _vote(table, update, rules[table], voters)
    if moves and agreement.needs_plan:
        moving.make_plans(agreement)
    if moves and not commits.are_kept and moving.is_filled(agreement):
        moving.finish(agreement)
    for table in updates:
        while len(table.votes) > table.options.staleness + 1:
            for call in table.votes.popleft():
                table.wait(call)
    agreement.last_step = time.monotonic()


def _rule_step(table: TrainedTable, update: Update) -> int:
    position = table.position
    return position.rule_steps + 1 if update.kind == position.rule else 1


def _vote(table: TrainedTable, update: Update, rule: Rule, voters: int) -> None:
    gradient, position = table.gradient, table.position
    scale = gradient.scale / basics.size() if update.averages else gradient.scale
    _, last = table.start_on_all(
        Request.VOTE,
        step=position.steps + 1,
        detail=gradient.number,
        body=core.vote_body(voters, scale, gradient.batch, *rule),
    )
    table.votes.append([last] if gradient.sent is None else [gradient.sent, last])
    table.position = position._replace(
        steps=position.steps + 1, rule=update.kind, rule_steps=_rule_step(table, update)
    )


def _intent(rules: Mapping[TrainedTable, Rule]) -> dict[str, str]:
    """Describe each table and its step, in words that all ranks must agree on."""
    return {
        table.name: f"{table.description} at step {table.position.steps}"
        + (f", stepping by {_text_of(rules[table])}" if table in rules else "")
        for table in registry.in_order()
    }


def _text_of(rule: Rule) -> str:
    values = np.array(rule[1:], np.float32).tolist()  # The core gets no more digits than these.
    changed = zip(Rule._fields[1:], values, Rule(rule.kind, 0)[1:], strict=True)
    options = (f"{name}={value:.9g}" for name, value, usual in changed if value != usual)
    return f"{rule.kind.name}({', '.join(options)})"


def _exchange(
    agreement: Agreement, own: _Report, rules: Mapping[TrainedTable, Rule], lag: int
) -> list[_Report]:
    """Send this rank's report, and judge all but the last `lag`. Return the last ones judged."""
    name = "step() of the tables"
    if lag:
        agreement.reports_sent += 1
        name += f" #{agreement.reports_sent}"
    agreement.reports.append(start_allgather_object(own, name))
    reports: list[_Report] = []
    while len(agreement.reports) > lag:
        reports = [report for report in agreement.reports.popleft()() if report is not None]
        if len(reports) < basics.size() and (lag or agreement.reports):
            raise UsageError("join() does not work with a table that has staleness.")
        if any(report.intent != reports[0].intent for report in reports):
            raise MismatchError(_difference(allgather_object(_intent(rules), "the tables")))
        if refusal := next((report.refusal for report in reports if report.refusal), ""):
            raise Error(refusal)
        news_count = min(report.news_count for report in reports)
        if news_count > agreement.known_news() and len(reports) == basics.size():
            agreement.news_count, agreement.needs_plan = news_count, True
    return reports


def _difference(intents: Sequence[dict[str, str] | None]) -> str:
    (first, own), *others = [(rank, one) for rank, one in enumerate(intents) if one is not None]
    for rank, other in others:
        for name in sorted(own.keys() | other.keys()):
            if own.get(name) != other.get(name):
                return (
                    f'The ranks disagree on table "{name}". Rank {first} has '
                    f"{own.get(name, 'no such table')}. Rank {rank} has "
                    f"{other.get(name, 'no such table')}."
                )
    return "The ranks have disagreed on a table, or on its optimizer, in one of the last steps."


def gradient_norm(table: TrainedTable, order: float) -> float:
    """The norm of the average of the ranks' gradients. Every rank must call it.

    The ranks share out the shards, and ask their primaries. Each shard's part is the same on any
    holder, and the parts are added exactly.
    """
    registry.ready(table)
    gradient, name = table.gradient, f'the norm of table "{table.name}"'
    gradient.offer()
    if gradient.sent is not None:
        table.wait(gradient.sent)
    while True:
        own = gradient.number, gradient.scale / basics.size(), len(gradient.batch or ())
        offers = allgather_object(own, name)
        ranks = present(offers)
        numbers, scales, counts = zip(*(offer or (0, 0.0, 0) for offer in offers), strict=True)
        by_shard = table.routes().by_shard
        shards = range(ranks.index(basics.rank()), core.SHARDS, len(ranks))
        call = table.start(
            Request.MEASURE,
            routes_to((by_shard[shard][0], shard) for shard in shards),
            body=core.measure_body(order, numbers, scales),
        )
        table.wait(call)
        parts = b"".join(filter(None, allgather_object(b"".join(call.answers), name)))
        norms = np.frombuffer(parts, [("power", "<f8"), ("offered", "<u8")])
        if len(norms) == core.SHARDS and norms["offered"].sum() == sum(counts):
            break
        drain()  # A primary was lost, and its copy has yet to get some offers.
    if math.isinf(order):
        return float(norms["power"].max())
    return float(math.fsum(norms["power"]) ** (1 / order))
