"""Which holders get which shard. All ranks compute this alike, from the same list of processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._native import core
from .holders import Holder, Process

# For each shard, the holders of its copies. The first that is not lost is the *primary*, from which
# the ranks read.
Placement = tuple[tuple[Holder, ...], ...]

NOWHERE: Placement = ((),) * core.SHARDS


def candidates(processes: Sequence[Process]) -> list[Process]:
    """The processes that should hold rows: servers before ranks, and those that stay first."""
    servers = [process for process in processes if process.is_server] or list(processes)
    return [process for process in servers if not process.is_leaving] or servers


def default_copies(processes: Sequence[Process], is_elastic: bool) -> int:
    """Two, unless the holders are the ranks of one host, and the job ends with any of them."""
    is_spread = len({process.host for process in processes}) > 1
    return 2 if is_spread or is_elastic or any(one.is_server for one in processes) else 1


def plan(present: Placement, processes: Sequence[Process], copies: int) -> Placement:
    """Spread the shards evenly over the processes, and move few of the `present` copies.

    Each process gets an equal part of the primaries, of the second copies, and so on. A shard's
    copies are on different hosts while there are enough hosts, and always in different processes.
    """
    chosen: list[list[Holder]] = [[] for _ in present]
    for _ in range(min(copies, len(processes))):
        _add_a_copy(chosen, present, processes)
    return tuple(map(tuple, chosen))


def _add_a_copy(
    chosen: list[list[Holder]], present: Placement, processes: Sequence[Process]
) -> None:
    host_of = {process.id: process.host for process in processes}
    copy = len(chosen[0])
    has_another_host = copy < len(set(host_of.values()))
    share, rest = divmod(len(chosen), len(processes))
    room = {process.id: share + (index < rest) for index, process in enumerate(processes)}
    load: Counter[Holder] = Counter()
    pairs: Counter[tuple[str, str]] = Counter()  # By the processes of a primary and of this copy.

    def fits(others: list[Holder], process: str) -> bool:
        if has_another_host:
            return all(host_of[other.process] != host_of[process] for other in others)
        return all(other.process != process for other in others)

    def take(others: list[Holder], holder: Holder) -> None:
        others.append(holder)
        room[holder.process] -= 1
        load[holder] += 1
        pairs[others[0].process, holder.process] += 1

    for place in range(max(map(len, present))):
        for others, held in zip(chosen, present, strict=True):
            is_open = len(others) == copy and place < len(held)
            if is_open and room.get(held[place].process, 0) > 0 and fits(others, held[place][0]):
                take(others, held[place])
    for others, held in zip(chosen, present, strict=True):
        if len(others) > copy:
            continue
        primary = others[0].process if others else ""
        # Spreading each primary's copies over all others spreads its load when it is lost.
        best = min(
            (process for process in processes if fits(others, process.id)),
            key=lambda one: (room[one.id] <= 0, pairs[primary, one.id], -room[one.id]),
        )
        threads = [holder for holder in held if holder.process == best.id]
        threads = threads or [Holder(best.id, thread) for thread in range(best.threads)]
        take(others, min(threads, key=load.__getitem__))
