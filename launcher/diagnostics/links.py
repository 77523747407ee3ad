"""Judges the links between hosts, from the rates that `bps doctor` has measured."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from byteps_like._host.interfaces import Interface

from .findings import Finding, mbit_text, rate_text

Pair = tuple[str, str]  # The host that sends, and the host that receives.

_SLOW = 0.5  # A rate below this share of the usual rate is slow.
_MAX_PAIRINGS = 7
# A few TCP streams from Python can surely reach this rate. A faster card is not expected to show
# more.
_SURE_MBIT = 10_000


def pairings(hosts: Sequence[str]) -> list[list[Pair]]:
    """Choose which pairs to measure at the same time.

    In each pairing, every host sends to one peer and receives from one. With up to 8 hosts, the
    pairings cover all pairs.
    """
    count = len(hosts)
    spread = (1 + i * (count - 2) // (_MAX_PAIRINGS - 1) for i in range(_MAX_PAIRINGS))
    return [
        [(host, hosts[(i + offset) % count]) for i, host in enumerate(hosts)]
        for offset in sorted(set(spread))
    ]


@dataclass
class Links:
    """The measured rates on one network, and each host's interface on that network."""

    interfaces: Mapping[str, Interface]
    rates: dict[Pair, float]  # In bytes per second.

    @property
    def name(self) -> str:
        return "/".join(dict.fromkeys(each.name for each in self.interfaces.values()))

    def capacities(self, host: str) -> tuple[float, float]:
        """The highest rates at which a host has sent to any peer, and received from any."""
        sends, receives = (
            max(rate for pair, rate in self.rates.items() if pair[end] == host) for end in (0, 1)
        )
        return sends, receives

    @property
    def usual(self) -> float:
        """The capacity of the median host."""
        return statistics.median_high(max(self.capacities(host)) for host in self.interfaces)

    def suspects(self) -> list[Pair]:
        """The pairs whose rate is slow."""
        usual = self.usual
        return [pair for pair, rate in self.rates.items() if rate < _SLOW * usual]

    def findings(self) -> Iterator[Finding]:
        """Report each slow link, and then the slowest path that no slow link explains."""
        usual, blamed = self.usual, set()
        for host, interface in self.interfaces.items():
            own = min(self.capacities(host))
            if own < _SLOW * usual and len(self.interfaces) > 2:
                others = f"the other hosts' carry {rate_text(usual)}. Every sum waits for it"
            elif own * 8e-6 < min(interface.mbit, _SURE_MBIT) / 4:
                others = f"its card has {mbit_text(interface.mbit)}"
            else:
                continue
            blamed.add(host)
            yield Finding(
                "slow-link",
                host,
                f"The link of {host}, {interface}, carries {rate_text(own)}, but {others}.",
                f"Check its cable and switch port, `ethtool {interface.name}`, `tc qdisc`, and "
                f"other traffic on it. Or leave {host} out.",
            )
        if paths := [pair for pair in self.suspects() if not blamed.intersection(pair)]:
            source, target = slowest = min(paths, key=self.rates.__getitem__)
            yield Finding(
                "slow-path",
                f"{source} to {target}",
                f"On {self.name}, {source} sends to {target} at {rate_text(self.rates[slowest])}, "
                f"against the usual {rate_text(usual)}. {len(paths)} of the {len(self.rates)} "
                "paths are that slow.",
                "Check the switches and routes between them, or choose hosts on one switch.",
            )


def idle_faster_network(used: Links, networks: Sequence[Links], reason: str) -> Iterator[Finding]:
    """Report a network much faster than `used`. `reason` says why a job would take `used`."""
    fastest = max(networks, key=lambda network: network.usual)
    if used.usual < _SLOW * fastest.usual:
        is_uniform = "/" not in fastest.name
        yield Finding(
            "slow-interface",
            used.name,
            f"Traffic would go over {used.name} at {rate_text(used.usual)}, {reason}, while "
            f"{fastest.name} is idle and carries {rate_text(fastest.usual)}.",
            f"Set DMLC_INTERFACE={fastest.name}."
            if is_uniform
            else f"Set DMLC_INTERFACE on each host, to its one of {fastest.name}.",
        )
