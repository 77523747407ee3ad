"""Rules that find ranks which hold up the others, are short of cores, or run other versions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import median, median_low
from typing import NamedTuple

from byteps_like._config.cpu_lists import cpus_text
from byteps_like._native import core
from byteps_like._recording.usage import Usage, grouped, ranks_of
from byteps_like._text import counted, listed, printable, time_text

from .findings import Finding
from .versions import HostVersions, differences

_MIN_AWAITED_SECONDS = 0.1  # A shorter wait is part of any step.
_STUCK_SECONDS = 5.0


class Awaited(NamedTuple):
    """An operation that some ranks have submitted, and others have not."""

    operation: core.PendingOperation
    seconds: float  # Since it was first submitted.
    lacking: list[Usage]  # The ranks that have certainly not submitted it.


def _training(usages: Sequence[Usage]) -> list[Usage]:
    """Leave out the servers, and the ranks in `join()`, which wait on purpose."""
    return [
        rank
        for rank in ranks_of(usages)
        if all(pending.name != "join()" for pending in rank.last.pending)
    ]


def awaited(usages: Sequence[Usage]) -> Awaited | None:
    """Find the oldest operation for which a rank is waiting on other ranks."""
    ranks = _training(usages)
    unmatched = [
        (rank.last.time - pending.submitted_at, pending)
        for rank in ranks
        for pending in rank.last.pending
        if not pending.matched and rank.for_others > 0
    ]
    if not unmatched:
        return None
    age, oldest = max(unmatched, key=lambda pair: pair[0])
    if age < _MIN_AWAITED_SECONDS:
        return None
    # A sample lists only a few pending operations, so it proves an absence only if it lists all.
    lacking = [
        rank
        for rank in ranks
        if rank.last.pending_count == len(rank.last.pending)
        and (rank.who.rank in oldest.ranks or not oldest.ranks)
        and all((one.name, one.ranks) != (oldest.name, oldest.ranks) for one in rank.last.pending)
    ]
    return Awaited(oldest, age, lacking)


def stuck_ranks(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Find ranks that others have long waited for, and that have stopped submitting."""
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
    """The share of the time in which a rank neither waited for a result nor queued for a CPU.

    Queueing on a busy machine is left out, because it says nothing about the rank.
    """
    queued = max((load.queued for load in rank.loads if not load.is_ours), default=0)
    return max(1 - rank.waiting - queued, 0)


def slow_ranks(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Find ranks that work much longer than the median rank, while the others wait for them."""
    ranks = [rank for rank in _training(usages) if rank.has_stepped]
    if len(ranks) < 2:
        return
    usual = median_low(map(_own_work, ranks))
    threshold = max(usual + 0.25, 1.5 * usual)
    slow = [rank for rank in ranks if _own_work(rank) >= threshold]
    others = [rank for rank in ranks if _own_work(rank) < threshold]
    held_up = median(rank.for_others for rank in others)
    if not slow or held_up < 0.25 or min(rank.waiting for rank in slow) > held_up - 0.25:
        return

    def compute(group: list[Usage]) -> str:
        return time_text(median((1 - one.waiting) * one.seconds / one.work.steps for one in group))

    yield Finding(
        "slow-rank",
        listed(rank.who.role for rank in slow),
        f"The other ranks wait {held_up:.0%} of the time for {listed(rank.who for rank in slow)}, "
        f"where a step's own work takes {compute(slow)} against their {compute(others)}.",
        "Look there for a slow input pipeline, a larger batch, a throttled device, or logging and "
        "checkpoints that only it does.",
    )


def _busy_threads(rank: Usage) -> int:
    """Count the script's threads that want a CPU at least half as much as its busiest one."""
    demands = [load.demand for load in rank.loads if not load.is_ours]
    threshold = max(0.1, max(demands, default=0) / 2)
    return sum(demand >= threshold for demand in demands)


def cores(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Find machines whose ranks are bound to too few CPUs, or run too many threads on them."""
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
    """Find packages whose versions differ between the job's hosts."""
    return differences(
        HostVersions(usage.who.facts.host, usage.who.is_server, usage.who.facts.versions)
        for usage in usages
    )
