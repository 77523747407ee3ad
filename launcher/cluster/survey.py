"""Finds the networks on which all hosts reach each other, and chooses the fastest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from byteps_like import ConfigError
from byteps_like._diagnosis.interfaces import LOOPBACK, Interface

from .fleet import Agent, Fleet
from .line import Message

Network = Mapping[Agent, Interface]

_MOST_PROBERS = 16  # Of each host. Up to that, every pair is tried.
_PROBE_SECONDS = (1.0, 5.0)  # The second is for when the first finds nothing.
_TRIAL_SECONDS = 0.25
_CLEARLY_FASTER = 1.5


def interfaces_of(agent: Agent) -> list[Interface]:
    return [Interface(**fields) for fields in agent.hello["interfaces"]]


def named_interface(agent: Agent, names: Sequence[str]) -> Interface:
    """The first of them that the host has."""
    own = {each.name: each for each in reversed([*interfaces_of(agent), LOOPBACK])}
    for name in names:
        if name in own:
            return own[name]
    raise ConfigError(
        f"{agent.host} has no interface {' or '.join(names)} that is up and has an IPv4 address, "
        f"but only {', '.join(sorted(own))}. Check --network-interface and DMLC_INTERFACE."
    )


def usual_interface(agent: Agent, like: Interface | None = None) -> Interface:
    """For a host that is not probed: the first of a job, or one that joins it later."""

    def likelihood(each: Interface) -> tuple[bool, ...]:
        return (
            like is not None and each.subnet == like.subnet,
            like is not None and each.name == like.name,
            each.address == agent.hello["ssh_address"],
            each.is_default,
        )

    return max(interfaces_of(agent), key=likelihood, default=LOOPBACK)


class Survey:
    def __init__(self, fleet: Fleet, agents: Sequence[Agent]) -> None:
        self._fleet, self._agents = fleet, agents
        firsts = {agent.hello["machine"]: agent for agent in reversed(agents)}
        self.machines = [agent for agent in agents if firsts[agent.hello["machine"]] is agent]
        self._targets: dict[Agent, Message] = {}

    def networks(self) -> list[Network]:
        """At least one, with the likeliest first. They hold one agent of each machine."""
        self._targets = self._fleet.ask("listen", {agent: {} for agent in self.machines})
        for seconds in _PROBE_SECONDS:
            misses = self._probe(seconds)
            reached = {
                agent: [each for each in interfaces_of(agent) if (agent, each) not in misses]
                for agent in self.machines
            }
            if all(reached.values()):
                return self._combine(reached)
        hidden = next(agent for agent, found in reached.items() if not found)
        tried = [
            f"{misses[hidden, each].host} cannot reach its {each}" for each in interfaces_of(hidden)
        ]
        raise ConfigError(
            f"No interface of {hidden.host} is reached by all hosts: "
            f"{'; '.join(tried) or 'it has no IPv4 address'}. Check the routes and the firewall. "
            "If only some ports are open, give --network-interface and DMLC_PORT."
        )

    def measure(
        self, network: Network, pairs: Sequence[tuple[Agent, Agent]], seconds: float
    ) -> list[float]:
        """Bytes each second from the first of each pair to the second, all at once."""
        questions = {
            source: {"target": self._target(target, network[target]), "seconds": seconds}
            for source, target in pairs
        }
        return [answer["rate"] for answer in self._fleet.ask("measure", questions).values()]

    def choose(self, names: Sequence[str], may_grow: bool) -> Network:
        if names:
            return {agent: named_interface(agent, names) for agent in self._agents}
        if len(self.machines) == 1:
            only = usual_interface(self.machines[0]) if may_grow else LOOPBACK
            return dict.fromkeys(self._agents, only)
        best, *others = self.networks()
        # Virtual cards claim any speed, or none.
        if rivals := [each for each in others if not 0 < _nominal(each) < _nominal(best)][:3]:
            pair = [(self.machines[0], self.machines[1])]
            (to_beat,) = self.measure(best, pair, _TRIAL_SECONDS)
            for rival in rivals:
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

    def _probe(self, seconds: float) -> dict[tuple[Agent, Interface], Agent]:
        """Each interface that some host does not reach, with such a host."""
        count, tries = len(self.machines), {}
        misses: dict[tuple[Agent, Interface], Agent] = {}
        offsets = range(1, count, -(-(count - 1) // _MOST_PROBERS))
        for position, prober in enumerate(self.machines):
            own = {each.address for each in interfaces_of(prober)}
            peers = (self.machines[(position + offset) % count] for offset in offsets)
            wanted = [(peer, each) for peer in peers for each in interfaces_of(peer)]
            misses |= {(peer, each): prober for peer, each in wanted if each.address in own}
            tries[prober] = [(peer, each) for peer, each in wanted if each.address not in own]
        questions = {
            prober: {"targets": [self._target(*one) for one in wanted], "seconds": seconds}
            for prober, wanted in tries.items()
        }
        for prober, answer in self._fleet.ask("reach", questions).items():
            outcomes = zip(tries[prober], answer["reached"], strict=True)
            misses |= {one: prober for one, is_reached in outcomes if not is_reached}
        return misses

    @staticmethod
    def _combine(reached: Mapping[Agent, Sequence[Interface]]) -> list[Network]:
        """Interfaces belong together by their subnets, or else by their names."""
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
            networks += [network] * (network not in networks)

        def merit(network: Network) -> tuple[int, int]:
            known = sum(
                each.address == agent.hello["ssh_address"] for agent, each in network.items()
            )
            return _nominal(network), known

        return sorted(networks, key=merit, reverse=True)


def _nominal(network: Network) -> int:
    return min(each.mbit for each in network.values())
