"""All rules together, and their outcome in a sentence."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean

from . import network_rules, rank_rules
from .findings import Finding
from .usage import Usage, ranks_of


def findings_of(usages: Sequence[Usage]) -> list[Finding]:
    """The likeliest cause first. More servers are no answer to a link that is at fault."""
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
    if findings:
        return findings[0].problem.partition(". ")[0].rstrip(".") + "."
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
