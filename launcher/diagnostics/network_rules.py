"""Rules that find links which are slow, badly chosen or too few."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from byteps_like._recording.usage import Usage, grouped, ranks_of, saved_share
from byteps_like._text import counted, time_text

from .findings import Finding, mbit_text, rate_text
from .model import link_load

_MIN_CHUNKS = 4  # Fewer give no reliable queueing time.
_MIN_GAIN = 1.1  # More servers are recommended only for at least this speedup.


def _by_site(usages: Sequence[Usage]) -> dict[int, list[Usage]]:
    return grouped(usages, lambda usage: usage.who.site)


def _transferring(usages: Sequence[Usage]) -> float:
    """The share of the time in which the median rank has chunks in transit."""
    return median([rank.share(rank.work.transferring) for rank in ranks_of(usages)] or [0])


def link_rate(site: Sequence[Usage], usages: Sequence[Usage]) -> float:
    """A site's bytes per second in its busier direction, while chunks are in transit."""
    sent = sum(usage.sent / usage.seconds for usage in site)
    received = sum(usage.received / usage.seconds for usage in site)
    return max(sent, received) / (_transferring(usages) or 1)


def _io_load(site: Sequence[Usage]) -> float:
    """The CPU demand of the busiest I/O thread. If high, chunks wait for a CPU, not a link."""
    return max((load.demand for usage in site for load in usage.loads if load.is_ours), default=0)


def waits_for_network(usages: Sequence[Usage]) -> float:
    """The share of the time that the median rank waits for transfers. Zero on one machine."""
    ranks = [rank for rank in ranks_of(usages) if rank.is_long_enough]
    if len({usage.who.facts.machine for usage in usages}) < 2 or not ranks:
        return 0
    return median(rank.for_transfers for rank in ranks)


def is_bound_by_links(usages: Sequence[Usage]) -> bool:
    return waits_for_network(usages) >= 0.4 and _io_load(usages) < 0.5 * _transferring(usages)


def is_bound_by_cores(usages: Sequence[Usage]) -> bool:
    return waits_for_network(usages) >= 0.4 and not is_bound_by_links(usages)


def queues(usages: Sequence[Usage]) -> dict[frozenset[int], float]:
    """For each pair of sites, the mean seconds that a chunk and its result queue between them."""
    sums: dict[frozenset[int], list[int]] = defaultdict(lambda: [0, 0])
    for usage in usages:
        for site, traffic in usage.traffic.items():
            pair = sums[frozenset((usage.who.site, site))]
            pair[0] += traffic.queued_ns
            pair[1] += traffic.chunks
    return {pair: ns / count / 1e9 for pair, (ns, count) in sums.items() if count >= _MIN_CHUNKS}


def slow_links(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Find a site whose link holds up the job.

    The slowest link sets the pace of all links, so their rates do not single it out. But chunks
    queue at that link, on the way to every one of its peers.
    """
    if waits_for_network(usages) < 0.25:
        return
    pairs = queues(usages)
    touching = defaultdict(list)
    for pair, seconds in pairs.items():
        for end in pair:
            touching[end].append(seconds)
    sites = _by_site(usages)
    suspects = [site for site in sites if len(touching[site]) > 1]
    if not suspects:
        return
    suspect = max(suspects, key=lambda site: min(touching[site]))
    elsewhere = [seconds for pair, seconds in pairs.items() if suspect not in pair]
    if not elsewhere or min(touching[suspect]) < 4 * median(elsewhere):
        return
    if _io_load(sites[suspect]) >= 0.5 * _transferring(usages):
        return
    facts = sites[suspect][0].who.facts
    nominal = f" of a nominal {mbit_text(facts.mbit)}" if facts.mbit else ""
    yield Finding(
        "slow-link",
        facts.host,
        f"The link of {facts.host} ({facts.interface}) holds up the job: it carries "
        f"{rate_text(link_rate(sites[suspect], usages))}{nominal}, and chunks queue there for "
        f"{time_text(median(touching[suspect]))} against {time_text(median(elsewhere))} elsewhere.",
        f"Check its cable, switch port and other traffic, and `ethtool {facts.interface}` on "
        f"{facts.host}. Or run without that host.",
    )


def slow_interfaces(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Find machines that use one interface while a faster one is idle."""
    for group in grouped(usages, lambda usage: usage.who.facts.machine).values():
        facts, rates = group[0].who.facts, group[0].other_rates
        own = sum(usage.sent / usage.seconds for usage in group)
        idle = [name for name, rate in rates.items() if rate < own / 10]
        if idle and len(group) < len(usages):
            best = max(idle, key=facts.faster.__getitem__)
            yield Finding(
                "slow-interface",
                f"{facts.interface} on {facts.host}",
                f"{facts.host} sends over {facts.interface} ({mbit_text(facts.mbit)}), "
                f"while {best} ({mbit_text(facts.faster[best])}) is up and idle.",
                f"Set DMLC_INTERFACE={best} on {facts.host}, if the other hosts can reach that.",
            )


def too_few_servers(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Recommend spare servers, if the job is bound by its links and would gain from them."""
    ranks = ranks_of(usages)
    if not is_bound_by_links(usages) or not all(rank.has_stepped for rank in ranks):
        return
    hosts = ranks[0].who.hosts
    machines = {usage.who.facts.machine for usage in usages}
    spares = len(machines - {rank.who.facts.machine for rank in ranks})
    unseen = len(ranks[0].last.traffic) - len(_by_site(usages))  # Sites without a usage.
    if hosts < 2 or spares >= hosts or unseen > 0:  # The unseen sites may be spare servers.
        return
    summed = sum(rank.work.summed_bytes for rank in ranks)
    # Servers speed up only sums. `sums` and `saved` are shares of the time.
    sums = _transferring(usages) * summed / max(sum(rank.work.bytes for rank in ranks), 1)
    waiting = waits_for_network(usages)
    saved = min(sums * (1 - link_load(hosts, hosts) / link_load(hosts, spares)), waiting)
    if (gain := 1 / (1 - saved)) < _MIN_GAIN:
        return
    step = median(rank.seconds / rank.work.steps for rank in ranks)
    rate = median(link_rate(site, usages) for site in _by_site(ranks).values())
    # Under autocast the code shrinks a sum less than its terms, and servers send only sums.
    caveat = " Under autocast it is less: see `bps plan`." if saved_share(usages) > 0.4 else ""
    yield Finding(
        "too-few-servers",
        "DMLC_NUM_SERVER",
        f"The job is bound by its links: ranks wait {waiting:.0%} of the time for transfers at "
        f"{rate_text(rate)}, with {counted(spares, 'spare server')}.",
        f"Add {counted(hosts - spares, 'server')} on other hosts with such links. A step would "
        f"take about {time_text(step / gain)} instead of {time_text(step)}, a gain of "
        f"{gain:.2f} times." + caveat,
    )
