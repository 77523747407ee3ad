"""Finds the networks on which all hosts reach each other, and chooses the fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from byteps_like import ConfigError
from byteps_like._host.interfaces import LOOPBACK, Interface

from ..agent.delivery import Message
from .agent_pool import Agent, AgentPool

Network = Mapping[Agent, Interface]  # Each agent's interface on one network.

_MAX_PROBERS = 16  # Each host is probed by so many others at most.
_PROBE_SECONDS = (1.0, 5.0)  # The longer timeout is tried if the shorter finds no network.
_TRIAL_SECONDS = 0.25
_MAX_RIVALS = 3  # The networks that are measured against the likeliest one.
_CLEARLY_FASTER = 1.5  # A network must measure so many times faster to replace the likeliest one.


class NoCommonNetworkError(ConfigError):
    """The hosts have no network on which all of them reach each other."""

    advice = (
        "Check the routes and the firewall. If only some ports are open, give "
        "--network-interface and DMLC_PORT."
    )

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} {self.advice}")
        self.problem = problem


def interfaces_of(agent: Agent, version: int | None = None) -> list[Interface]:
    """List the host's interfaces with addresses of that IP version, or of either."""
    found = (Interface(**fields) for fields in agent.hello["interfaces"])
    return [each for each in found if version in (None, each.version)]


def named_interface(agent: Agent, names: Sequence[str], version: int = 4) -> Interface:
    """Return the first of the named interfaces that the host has. Raises ConfigError.

    If the interface has several addresses, one of that IP version is preferred.
    """
    found = sorted([*interfaces_of(agent), LOOPBACK], key=lambda each: each.version != version)
    own = {each.name: each for each in reversed(found)}
    for name in names:
        if name in own:
            return own[name]
    raise ConfigError(
        f"{agent.host} has no interface {' or '.join(names)} that is up and has an address, "
        f"but only {', '.join(sorted(own))}. Check --network-interface and DMLC_INTERFACE."
    )


def named_network(agents: Sequence[Agent], names: Sequence[str]) -> Network:
    """Return the network that the user has named. It uses IPv4, unless some host lacks that."""
    version = max(named_interface(agent, names).version for agent in agents)
    return {agent: named_interface(agent, names, version) for agent in agents}


def usual_interface(agent: Agent, like: Interface | None = None) -> Interface:
    """Choose an interface without probing, for a job's only host or for one that comes later.

    An interface that resembles `like`, which another host uses, is preferred.
    """

    def likelihood(each: Interface) -> tuple[bool, ...]:
        return (
            like is not None and each.version == like.version,
            like is not None and each.subnet == like.subnet,
            like is not None and each.name == like.name,
            each.address == agent.hello["ssh_address"],
            each.is_default,
        )

    return max(interfaces_of(agent), key=likelihood, default=LOOPBACK)


class NetworkProber:
    """Has the agents probe each other's interfaces.

    Attributes:
        machines: One agent of each machine. Only these take part in the probes.
    """

    def __init__(self, pool: AgentPool, agents: Sequence[Agent]) -> None:
        self._pool, self._agents = pool, agents
        firsts = {agent.hello["machine"]: agent for agent in reversed(agents)}
        self.machines = [agent for agent in agents if firsts[agent.hello["machine"]] is agent]
        self._targets: dict[Agent, Message] = {}

    def networks(self) -> list[Network]:
        """Find the networks on which all of `machines` reach each other, the likeliest first.

        IPv6 is tried only if the hosts have no IPv4 network in common.

        Raises:
            NoCommonNetworkError: There is none.
        """
        self._targets = self._pool.ask("listen", {agent: {} for agent in self.machines})
        has_ipv6 = all(interfaces_of(agent, 6) for agent in self.machines)
        problems = {}
        for seconds, version in itertools.product(_PROBE_SECONDS, (4, 6) if has_ipv6 else (4,)):
            misses = self._probe(seconds, version)
            reached = {
                agent: [one for one in interfaces_of(agent, version) if (agent, one) not in misses]
                for agent in self.machines
            }
            if all(reached.values()):
                return self._combine(reached)
            hidden = next(agent for agent, found in reached.items() if not found)
            tried = "; ".join(
                f"{misses[hidden, each].host} cannot reach its {each}"
                for each in interfaces_of(hidden, version)
            )
            problems[version] = (
                f"No interface of {hidden.host} is reached by all hosts: "
                f"{tried or f'it has no IPv{version} address'}."
            )
        raise NoCommonNetworkError(" ".join(problems.values()))

    def measure(
        self, network: Network, pairs: Sequence[tuple[Agent, Agent]], seconds: float
    ) -> list[float]:
        """Measure the bytes per second from the first of each pair to the second, all at once."""
        questions = {
            source: {"target": self._target(target, network[target]), "seconds": seconds}
            for source, target in pairs
        }
        return [answer["rate"] for answer in self._pool.ask("measure", questions).values()]

    def choose(self, names: Sequence[str], may_grow: bool) -> Network:
        """Choose the job's network: the one in `names`, or else the fastest.

        A job on one machine uses the loopback, unless it `may_grow` to other hosts.
        """
        if names:
            return named_network(self._agents, names)
        if len(self.machines) == 1:
            only = usual_interface(self.machines[0]) if may_grow else LOOPBACK
            return dict.fromkeys(self._agents, only)
        best, *others = self.networks()
        # Virtual cards claim any speed, or none. So measure each network that is not known to be
        # slower than the likeliest.
        rivals = [each for each in others if not 0 < _nominal_mbit(each) < _nominal_mbit(best)]
        if rivals:
            pair = [(self.machines[0], self.machines[1])]
            (to_beat,) = self.measure(best, pair, _TRIAL_SECONDS)
            for rival in rivals[:_MAX_RIVALS]:
                (rate,) = self.measure(rival, pair, _TRIAL_SECONDS)
                if rate > _CLEARLY_FASTER * to_beat:
                    best, to_beat = rival, rate
        by_machine = {agent.hello["machine"]: each for agent, each in best.items()}
        return {agent: by_machine[agent.hello["machine"]] for agent in self._agents}

    def _target(self, agent: Agent, interface: Interface) -> Message:
        target = self._targets[agent]
        return {
            "address": interface.address,
            "port": target["port"],
            "password": target["password"],
        }

    def _probe(self, seconds: float, version: int) -> dict[tuple[Agent, Interface], Agent]:
        """Map each interface that some host cannot reach to one such host."""
        count, tries = len(self.machines), {}
        misses: dict[tuple[Agent, Interface], Agent] = {}
        offsets = range(1, count, math.ceil((count - 1) / _MAX_PROBERS))
        for index, prober in enumerate(self.machines):
            own = {each.address for each in interfaces_of(prober)}
            peers = (self.machines[(index + offset) % count] for offset in offsets)
            wanted = [(peer, each) for peer in peers for each in interfaces_of(peer, version)]
            # An address that the prober has too would lead back to the prober.
            misses |= {(peer, each): prober for peer, each in wanted if each.address in own}
            tries[prober] = [(peer, each) for peer, each in wanted if each.address not in own]
        questions = {
            prober: {"targets": [self._target(*one) for one in wanted], "seconds": seconds}
            for prober, wanted in tries.items()
        }
        for prober, answer in self._pool.ask("reach", questions).items():
            outcomes = zip(tries[prober], answer["reached"], strict=True)
            misses |= {one: prober for one, is_reached in outcomes if not is_reached}
        return misses

    @staticmethod
    def _combine(reached: Mapping[Agent, Sequence[Interface]]) -> list[Network]:
        """Group the hosts' interfaces into networks, by their subnets or else by their names."""
        networks: list[Network] = []
        for model in next(iter(reached.values())):
            network = {
                agent: max(
                    found,
                    key=lambda each: (
                        each.subnet == model.subnet,
                        each.name == model.name,
                        each.mbit,
                    ),
                )
                for agent, found in reached.items()
            }
            if network not in networks:
                networks.append(network)

        def merit(network: Network) -> tuple[int, int]:
            known = sum(
                each.address == agent.hello["ssh_address"] for agent, each in network.items()
            )
            return _nominal_mbit(network), known

        return sorted(networks, key=merit, reverse=True)


def _nominal_mbit(network: Network) -> int:
    """The speed that the network's slowest card claims. 0 if a card claims none."""
    return min(each.mbit for each in network.values())
