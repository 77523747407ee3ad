"""Ranks that hold up the others, are short of cores, or run other versions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import median, median_low

from .._cores import cpus_text
from .._wording import counted, listed, printable, time_text
from .findings import Finding
from .samples import Pending
from .usage import Usage, grouped, ranks_of
from .versions import differences

_LASTING_SECONDS = 0.1
_STUCK_SECONDS = 5.0


def _training(usages: Sequence[Usage]) -> list[Usage]:
    """A rank in join() means to wait."""
    return [
        rank
        for rank in ranks_of(usages)
        if all(pending.name != "join()" for pending in rank.last.pending)
    ]


def awaited(usages: Sequence[Usage]) -> tuple[Pending, float, list[Usage]] | None:
    """The tensor that a waiting rank has offered for longest, since when, and who lacks it."""
    ranks = _training(usages)
    offers = [
        (rank.last.time - pending.submitted_at, pending)
        for rank in ranks
        for pending in rank.last.pending
        if not pending.matched and rank.for_others > 0
    ]
    if not offers or max(offers)[0] < _LASTING_SECONDS:
        return None
    age, oldest = max(offers)
    lacking = [
        rank
        for rank in ranks
        if rank.last.pending_count == len(rank.last.pending)
        and (rank.who.rank in oldest.ranks or not oldest.ranks)
        and all((one.name, one.ranks) != (oldest.name, oldest.ranks) for one in rank.last.pending)
    ]
    return oldest, age, lacking


def stuck_ranks(usages: Sequence[Usage]) -> Iterator[Finding]:
    if (found := awaited(usages)) is None:
        return
    tensor, age, lacking = found
    idle = [rank for rank in lacking if rank.last.time - rank.last.last_submission > age / 2]
    if age >= _STUCK_SECONDS and idle:
        yield Finding(
            "stuck-rank",
            listed(rank.who.role for rank in idle),
            f'Others have waited {time_text(age)} for "{printable(tensor.name)}" from '
            f"{listed(rank.who for rank in idle)}.",
            f"Unless that is meant, see what process {idle[0].who.facts.pid} on "
            f"{idle[0].who.facts.host} is doing. Every rank must make the same calls.",
        )


def _own_work(rank: Usage) -> float:
    """Time spent in a busy machine's queue says nothing about the rank."""
    queued = max((load.queued for load in rank.loads if not load.is_ours), default=0)
    return max(1 - rank.waiting - queued, 0)


def slow_ranks(usages: Sequence[Usage]) -> Iterator[Finding]:
    ranks = [rank for rank in _training(usages) if rank.has_stepped]
    if len(ranks) < 2:
        return
    usual = median_low(map(_own_work, ranks))
    least = max(usual + 0.25, 1.5 * usual)
    slow = [rank for rank in ranks if _own_work(rank) >= least]
    others = [rank for rank in ranks if _own_work(rank) < least]
    held_up = median(rank.for_others for rank in others)
    if not slow or held_up < 0.25 or min(rank.waiting for rank in slow) > held_up - 0.25:
        return

    def compute(group: list[Usage]) -> str:
        return time_text(median((1 - one.waiting) * one.seconds / one.totals.step for one in group))

    yield Finding(
        "slow-rank",
        listed(rank.who.role for rank in slow),
        f"The other ranks wait {held_up:.0%} of the time for {listed(rank.who for rank in slow)}, "
        f"where a step's own work takes {compute(slow)} against their {compute(others)}.",
        "Look there for a slow input pipeline, a larger batch, a throttled device, or logging and "
        "checkpoints that only it does.",
    )


def _busy_threads(rank: Usage) -> int:
    demands = [load.demand for load in rank.loads if not load.is_ours]
    least = max(0.1, max(demands, default=0) / 2)
    return sum(demand >= least for demand in demands)


def cores(usages: Sequence[Usage]) -> Iterator[Finding]:
    measured = [rank for rank in ranks_of(usages) if rank.is_long_enough and rank.cpus]
    for ranks in grouped(measured, lambda rank: rank.who.facts.machine).values():
        facts = ranks[0].who.facts
        cpus = frozenset().union(*(rank.cpus for rank in ranks))
        granted = min(facts.allowed_cpus, math.ceil(facts.quota or facts.allowed_cpus))
        loads = [load for rank in ranks for load in rank.loads if not load.is_ours]
        demand, queued = sum(load.demand for load in loads), sum(load.queued for load in loads)
        threads = list(map(_busy_threads, ranks))
        usable = min(len(cpus), granted)
        if 2 * len(cpus) <= granted and demand >= 0.7 * len(cpus):
            usable = granted
            yield Finding(
                "few-cores",
                facts.host,
                f"The ranks on {facts.host} are held to {len(cpus)} of its {granted} CPUs "
                f"({cpus_text(cpus)}), and keep those busy.",
                "Lift the binding: drop taskset or numactl, give mpirun `--bind-to none`, give "
                "srun a larger `--cpus-per-task`, or widen BYTEPS_VISIBLE_CPU_CORES.",
            )
        if max(threads) > 1 and sum(threads) > 1.5 * usable and queued >= demand / 4:
            each = max(usable // len(ranks), 1)
            yield Finding(
                "too-many-threads",
                facts.host,
                f"On {facts.host}, {sum(threads)} busy threads of {counted(len(ranks), 'rank')} "
                f"share {counted(usable, 'CPU')}, and spend {queued / demand:.0%} of their time "
                "in the queue for one.",
                f"Give each rank {counted(each, 'thread')}: set OMP_NUM_THREADS={each}, and take "
                "larger counts, such as torch.set_num_threads(), out of the script.",
            )


def versions(usages: Sequence[Usage]) -> Iterator[Finding]:
    roles = (usage.who for usage in usages)
    return differences((who.facts.host, who.is_server, who.facts.versions) for who in roles)
