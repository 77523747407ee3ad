"""Says ahead of a step or a write whether the holders have room, so that none fails midway."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._job import basics
from .._native import core
from .._text import counted, size_text
from .holders import holders
from .registry import TrainedTable
from .rules import Rule
from .stored import MORE_ROOM


def lack_for_a_step(rules: Mapping[TrainedTable, Rule], lag: int) -> str:
    """Why the holders might not have room for this step, or "".

    Each rank may use an equal part of the room, and takes all its rows for new. The holders have
    last reported their room up to `lag` + 1 steps ago.
    """
    new_states, row_bytes = {}, {}
    for table, rule in rules.items():
        row_bytes[table] = rule.kind.bytes_for_a_row(table.options) * basics.size() * (lag + 2)
        is_new = rule.kind != table.position.rule or table.position.steps == 0
        new_states[table] = (
            table.count() * rule.kind.state_bytes(table.options.width) if is_new else 0
        )
    most = sum(new_states.values()) + sum(
        len(table.gradient.batch or ()) * each for table, each in row_bytes.items()
    )
    if most <= min(holders().client.rooms(), default=math.inf):
        return ""
    needs = {}
    for table, each in row_bytes.items():
        batch = table.gradient.batch
        counts = np.zeros(core.SHARDS) if batch is None else np.diff(batch.starts)
        needs[table] = counts * float(each) + new_states[table] / core.SHARDS
    return lack_of_room(needs, "this step")


def lack_of_room(needs: Mapping[TrainedTable, Any], what: str) -> str:
    """Why the holders have no room for so many bytes in each shard of these tables, or ""."""
    known = holders()
    process_of = {number: holder.process for holder, number in known.numbers.items()}
    totals: Counter[str] = Counter()
    for table, by_shard in needs.items():
        for numbers, need in zip(table.routes().by_shard, by_shard.tolist(), strict=True):
            totals.update({process_of.get(number, ""): need for number in numbers})
    for number, room in enumerate(known.client.rooms()):
        if number in process_of and (need := totals[process_of[number]]) > room:
            table = max(needs, key=lambda one: needs[one].sum())
            rows, options = table.count(), table.options
            each = options.row_bytes + table.position.rule.state_bytes(options.width)
            return (
                f'Table "{table.name}" has no room for {what}, and is unchanged. It has '
                f"{counted(rows, 'row')}, which take {size_text(rows * each)} in each copy. "
                f"{known.name_of(number)} has {size_text(room)} left, and may need "
                f"{size_text(need)}. save_tables() still works. {MORE_ROOM}"
            )
    return ""
