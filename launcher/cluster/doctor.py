"""`bps doctor -H`: examines each host through its agent, and measures the links between them."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from byteps_like import ConfigError
from byteps_like._host import network

from ..diagnostics import links
from ..diagnostics.findings import Finding
from ..diagnostics.links import Links
from ..diagnostics.versions import HostVersions, differences
from ..hostfile import Host
from .agent_pool import Agent, AgentPool
from .job_spec import portable
from .network_choice import Network, NetworkProber, NoCommonNetworkError, named_network

_MEASURING_SECONDS = 0.5
_MAX_REPEATS = 16


def _start(pool: AgentPool, hosts: Sequence[Host]) -> tuple[list[Agent], list[Finding]]:
    """Start the agents. Returns those that answer, and a finding for each of the others."""
    agents, findings = [pool.add(host) for host in hosts], []
    for agent, loss in pool.await_hellos(agents):
        fix = loss["advice"] or "Check that host."
        findings.append(Finding("unreachable", str(agent.host), loss["problem"], fix))
    return [agent for agent in agents if not agent.is_gone], findings


def _measure(prober: NetworkProber, interfaces: Network) -> Links:
    agents = {str(agent.host): agent for agent in prober.machines}
    found = Links({name: interfaces[agent] for name, agent in agents.items()}, {})

    def measure(pairs: Sequence[links.Pair]) -> None:
        rates = prober.measure(
            interfaces, [(agents[a], agents[b]) for a, b in pairs], _MEASURING_SECONDS
        )
        for pair, rate in zip(pairs, rates, strict=True):
            found.rates[pair] = max(found.rates.get(pair, 0), rate)

    for pairs in links.pairings(list(agents)):
        measure(pairs)
    # Measure each slow pair again by itself, in case it was only a busy moment.
    for pair in found.suspects()[:_MAX_REPEATS]:
        measure([pair])
    return found


def _in_use(networks: list[Network], names: Sequence[str]) -> tuple[Network, str] | None:
    """Return the network that the user's settings lead to, and the reason.

    None if the settings do not decide, in which case `bps run` would choose the fastest.
    """
    if names:
        with suppress(ConfigError):  # The examination of that host reports the missing interface.
            chosen = named_network(list(networks[0]), names)
            return chosen, "as DMLC_INTERFACE or --network-interface says"
    for variable in ("DMLC_PS_ROOT_URI", "MASTER_ADDR"):
        with suppress(ConfigError, KeyError):
            address = ipaddress.ip_address(network.resolve(variable, os.environ[variable]))
            for candidate in networks:
                subnets = (ipaddress.ip_network(each.subnet) for each in candidate.values())
                if any(address in subnet for subnet in subnets):
                    return candidate, f"since {variable} is on it"
    return None


def _check_links(prober: NetworkProber, names: Sequence[str]) -> tuple[list[Links], list[Finding]]:
    if len(prober.machines) < 2:
        return [], []
    try:
        networks = prober.networks()
    except NoCommonNetworkError as error:
        return [], [Finding("no-common-network", "network", error.problem, error.advice)]
    measured = [_measure(prober, each) for each in networks]
    used = max(measured, key=lambda each: each.usual)
    findings: list[Finding] = []
    if (choice := _in_use(networks, names)) is not None:
        chosen, reason = choice
        if chosen not in networks:
            problem = f"Not all hosts reach each other on {', '.join(names)}."
            fix = f"Use {used.name}, or check the routes and the firewall."
            return measured, [Finding("no-common-network", names[0], problem, fix)]
        used = measured[networks.index(chosen)]
        findings += links.idle_faster_network(used, measured, reason)
    return measured, [*findings, *used.findings()]


def examine_all(
    pool: AgentPool, workers: Sequence[Host], servers: Sequence[Host], names: Sequence[str]
) -> dict[str, Any]:
    """Examine the hosts and their links. `names` are the interfaces that the user has named.

    Returns the fields "hosts", "networks" and "findings" of `bps doctor --json`.
    """
    known = {host.identity for host in workers}
    spares = [replace(host, slots=0) for host in servers if host.identity not in known]
    agents, findings = _start(pool, [*workers, *spares])
    environment = portable(os.environ) | {"DMLC_INTERFACE": names[0] if len(names) == 1 else ""}
    questions = {agent: {"environment": environment, "ranks": agent.host.slots} for agent in agents}
    hosts = [
        answer["facts"] | {"name": str(agent.host)}
        for agent, answer in pool.ask("examine", questions).items()
    ]
    only_serving = {str(host) for host in spares}
    findings += differences(
        HostVersions(host["name"], host["name"] in only_serving, host["versions"]) for host in hosts
    )
    networks, slow = _check_links(NetworkProber(pool, agents), names)
    return {
        "hosts": hosts,
        "networks": [
            {
                "name": measured.name,
                "addresses": {host: each.address for host, each in measured.interfaces.items()},
                "links": [
                    {"from": source, "to": target, "bytes_per_second": round(rate)}
                    for (source, target), rate in measured.rates.items()
                ],
            }
            for measured in networks
        ],
        "findings": [asdict(finding) for finding in (*findings, *slow)],
    }
