"""Applies all rules to a job's usage, and sums up the outcome."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean

from byteps_like._recording.usage import Usage, ranks_of

from . import network_rules, rank_rules
from .findings import Finding


def findings_of(usages: Sequence[Usage]) -> list[Finding]:
    """Apply all rules, and list the likeliest cause first.

    More servers are not recommended while a link is at fault, because they would not mend it.
    """
    links = [*network_rules.slow_links(usages), *network_rules.slow_interfaces(usages)]
    return [
        *rank_rules.stuck_ranks(usages),
        *links,
        *rank_rules.cores(usages),
        *rank_rules.slow_ranks(usages),
        *([] if links else network_rules.too_few_servers(usages)),
        *rank_rules.versions(usages),
    ]


def verdict_of(usages: Sequence[Usage], findings: Sequence[Finding]) -> str:
    """The problem of the first finding, or else a sentence on how the ranks fare."""
    if findings:
        return findings[0].problem
    ranks = ranks_of(usages)
    if not any(rank.has_stepped for rank in ranks):
        return "Nothing looks wrong, but this is too short a time or too few steps to judge speed."
    waiting = mean(rank.waiting for rank in ranks)
    if network_rules.is_bound_by_cores(usages):
        return (
            f"Ranks wait {waiting:.0%} of the time, mostly for I/O threads that are busy or lack a "
            "core, so free some cores or raise BYTEPS_IO_THREADS."
        )
    if network_rules.is_bound_by_links(usages):
        return (
            f"Nothing is at fault, but ranks wait {waiting:.0%} of the time, so only faster links "
            "or sending less would help."
        )
    return (
        f"Nothing is at fault: ranks compute {1 - waiting:.0%} of the time and wait {waiting:.0%}."
    )
