"""`bps doctor -H`: examines each host through its agent, and measures the links between them."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from byteps_like import ConfigError, _network
from byteps_like._diagnosis import links
from byteps_like._diagnosis.findings import Finding
from byteps_like._diagnosis.links import Links
from byteps_like._diagnosis.versions import differences

from ..hosts import Host
from .fleet import Agent, Fleet
from .order import portable
from .survey import Network, Survey, named_interface

_ROUND_SECONDS = 0.5
_MOST_SECOND_LOOKS = 16


def _start(fleet: Fleet, hosts: Sequence[Host]) -> tuple[list[Agent], list[Finding]]:
    agents, findings = [fleet.add(host) for host in hosts], []
    for agent, loss in fleet.greet(agents):
        fix = loss["advice"] or "Check that host."
        findings.append(Finding("unreachable", str(agent.host), loss["problem"], fix))
    return [agent for agent in agents if not agent.is_gone], findings


def _measure(survey: Survey, network: Network) -> Links:
    agents = {str(agent.host): agent for agent in survey.machines}
    found = Links({name: network[agent] for name, agent in agents.items()}, {})

    def measure(pairs: Sequence[links.Pair]) -> None:
        rates = survey.measure(network, [(agents[a], agents[b]) for a, b in pairs], _ROUND_SECONDS)
        for pair, rate in zip(pairs, rates, strict=True):
            found.rates[pair] = max(found.rates.get(pair, 0), rate)

    for pairs in links.rounds(list(agents)):
        measure(pairs)
    for pair in found.suspects()[:_MOST_SECOND_LOOKS]:  # Alone, lest a busy moment be blamed.
        measure([pair])
    return found


def _in_use(networks: list[Network], names: Sequence[str]) -> tuple[Network, str] | None:
    """The network that the user's settings lead to, and why. Without any, `bps run` measures."""
    if names:
        with suppress(ConfigError):  # That host's own examination tells of it.
            chosen = {agent: named_interface(agent, names) for agent in networks[0]}
            return chosen, "as DMLC_INTERFACE or --network-interface says"
    for variable in ("DMLC_PS_ROOT_URI", "MASTER_ADDR"):
        with suppress(ConfigError, KeyError):
            address = ipaddress.ip_address(_network.resolve(variable, os.environ[variable]))
            for network in networks:
                if any(address in ipaddress.ip_network(each.subnet) for each in network.values()):
                    return network, f"since {variable} is on it"
    return None


def _check_links(survey: Survey, names: Sequence[str]) -> tuple[list[Links], list[Finding]]:
    if len(survey.machines) < 2:
        return [], []
    try:
        networks = survey.networks()
    except ConfigError as error:
        problem, _, fix = str(error).partition(". Check")
        return [], [Finding("no-common-network", "network", f"{problem}.", f"Check{fix}")]
    measured = [_measure(survey, network) for network in networks]
    used = max(measured, key=lambda each: each.usual)
    findings: list[Finding] = []
    if (choice := _in_use(networks, names)) is not None:
        if choice[0] not in networks:
            problem = f"Not all hosts reach each other on {', '.join(names)}."
            fix = f"Use {used.name}, or check the routes and the firewall."
            return measured, [Finding("no-common-network", names[0], problem, fix)]
        used = measured[networks.index(choice[0])]
        findings += links.idle_faster_network(used, measured, choice[1])
    return measured, [*findings, *used.findings()]


def examine_all(
    fleet: Fleet, workers: Sequence[Host], servers: Sequence[Host], names: Sequence[str]
) -> dict[str, Any]:
    known = {host.identity for host in workers}
    spares = [replace(host, slots=0) for host in servers if host.identity not in known]
    agents, findings = _start(fleet, [*workers, *spares])
    environment = portable(os.environ) | {"DMLC_INTERFACE": names[0] if len(names) == 1 else ""}
    questions = {agent: {"environment": environment, "ranks": agent.host.slots} for agent in agents}
    hosts = [
        answer["facts"] | {"name": str(agent.host)}
        for agent, answer in fleet.ask("examine", questions).items()
    ]
    only_serving = {str(host) for host in spares}
    findings += differences((h["name"], h["name"] in only_serving, h["versions"]) for h in hosts)
    networks, slow = _check_links(Survey(fleet, agents), names)
    return {
        "hosts": hosts,
        "networks": [
            {
                "name": network.name,
                "addresses": {host: each.address for host, each in network.interfaces.items()},
                "links": [
                    {"from": source, "to": target, "bytes_per_second": round(rate)}
                    for (source, target), rate in network.rates.items()
                ],
            }
            for network in networks
        ],
        "findings": [asdict(finding) for finding in (*findings, *slow)],
    }
