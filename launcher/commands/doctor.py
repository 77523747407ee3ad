"""`bps doctor`: finds what would stop or slow a job, on this host or on several."""

from __future__ import annotations

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from byteps_like import UsageError
from byteps_like._text import size_text

from ..diagnostics.findings import Finding, mbit_text, rate_text
from ..diagnostics.host import examine
from ..diagnostics.rdma_devices import Port
from ..gpu import doctor as gpu_doctor
from ..hostfile import MAX_SLOTS, Host
from . import host_flags
from .arguments import count

EPILOG = """\
Run it with the variables that the job will have. The exit status is 1 if it finds a problem.

examples:
  bps doctor -np 8
  bps doctor --gpu
  bps doctor -H a:4,b:4 --servers c --json"""

_JSON_VERSION = 1
_SILENCE_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-np",
        type=count(1, MAX_SLOTS),
        metavar="N",
        help="the ranks that this host will run, if there is no -H [1, or one for each GPU]",
    )
    add("--gpu", action="store_true", help="also check and time sums on this host's GPUs")
    add(
        "--device",
        choices=("cuda", "cpu"),
        help="with cpu, --gpu runs its sums on CPU tensors, with Gloo for NCCL [cuda]",
    )
    add("--json", action="store_true", help="print the result as JSON")
    host_flags.add_arguments(parser)


def _examine_here(arguments: argparse.Namespace, environ: dict[str, str]) -> dict[str, Any]:
    if not arguments.gpu:
        return {"hosts": [examine(environ, arguments.np or 1)], "networks": [], "findings": []}
    device = arguments.device or "cuda"
    ranks = gpu_doctor.count_ranks(device, arguments.np, environ)
    return {
        "hosts": [examine(environ, ranks)],
        "networks": [],
        **gpu_doctor.examine(device, ranks, environ),
    }


def _examine(arguments: argparse.Namespace) -> dict[str, Any]:
    workers, servers = host_flags.workers(arguments), host_flags.servers(arguments)
    names = host_flags.interfaces(arguments)
    if arguments.device and not arguments.gpu:
        raise UsageError("--device belongs to --gpu.")
    if not workers and not servers:
        chosen = {"DMLC_INTERFACE": names[0]} if len(names) == 1 else {}
        return _examine_here(arguments, os.environ | chosen)
    if arguments.gpu:
        raise UsageError(
            "--gpu checks only the host that it runs on. To check sums between hosts, run: "
            "bps run -H a:8,b:8 bps bench --beside nccl"
        )
    from ..cluster.doctor import examine_all

    workers = workers or [Host("localhost", arguments.np or 1)]
    with host_flags.open_agent_pool(arguments, [*workers, *servers], _SILENCE_SECONDS) as pool:
        return examine_all(pool, workers, servers, names)


def _merged_findings(hosts: list[dict[str, Any]]) -> Iterator[Finding]:
    """Remove the findings from the hosts' facts, and yield each one once, with its hosts."""
    where = defaultdict(list)
    for host in hosts:
        for fields in host.pop("findings"):
            where[Finding(**fields)].append(host["name"])
    for finding, names in where.items():
        location = "every host" if len(names) == len(hosts) else ", ".join(names)
        yield (
            replace(finding, problem=f"On {location}: {finding.problem}") if hosts[1:] else finding
        )


def _describe_host(host: dict[str, Any]) -> Iterator[str]:
    def interface(each: dict[str, Any]) -> str:
        speed = mbit_text(each["mbit"]) if each["mbit"] else "speed unknown"
        return f"{each['name']} {each['address']}, {speed}, MTU {each['mtu']}"

    cores = f"{host['cores']} (CPU {host['cpus']}) in {host['numa_nodes']} NUMA node(s)"
    cores += f", with a quota of {host['cpu_quota']:g} CPUs" if host["cpu_quota"] else ""
    threads = ", ".join(f"{name}={value}" for name, value in host["threads"].items())
    rows = {
        "Packages": [", ".join(f"{name} {version}" for name, version in host["versions"].items())],
        "Vans": [", ".join(f"{van}: {state}" for van, state in host["vans"].items())],
        "Interfaces": [interface(each) for each in host["interfaces"]] or ["only the loopback"],
        "RDMA": [str(Port(**port)) for port in host["rdma_ports"]] or ["no device"],
        "Lockable": ["no limit" if host["lockable_mib"] is None else f"{host['lockable_mib']} MiB"],
        "Cores": [cores],
        "Threads": [threads or "left to the launcher"],
        "Note": host["notes"],
    }
    yield host["name"]
    for heading, lines in rows.items():
        for number, line in enumerate(lines):
            yield f"  {'' if number else heading:<12}{line}"


def _describe_network(network: dict[str, Any]) -> Iterator[str]:
    width = max(map(len, network["addresses"])) + 2
    yield f"{'Links on ' + network['name']:<{width + 19}}{'sends':>13}{'receives':>13}"
    for host, address in network["addresses"].items():
        best = (
            max(link["bytes_per_second"] for link in network["links"] if link[end] == host)
            for end in ("from", "to")
        )
        yield f"  {host:<{width}}{address:<17}" + "".join(f"{rate_text(r):>13}" for r in best)


def _describe_gpus(gpus: list[dict[str, Any]]) -> Iterator[str]:
    width = max(len(f"{gpu['device']} {gpu['model']}") for gpu in gpus)
    yield f"{'Copies, all at once':<{width + 12}}{'to the host':>13}{'from it':>13}  CPUs"
    for gpu in gpus:
        device = f"{gpu['device']} {gpu['model']}"
        rates = (size_text(gpu[f"{way}_bytes_per_second"]) for way in ("download", "upload"))
        columns = "".join(f"{rate:>11}/s" for rate in rates)
        yield f"  rank {gpu['rank']:<5}{device:<{width}}{columns}  {gpu['cpus']}"


def _describe_sums(sums: list[dict[str, Any]]) -> Iterator[str]:
    yield "Sums"
    for each in sums:
        path = "the copies" if each["path"] == "copies" else f"the stage ({each['stage']})"
        path += " as two hosts" * (each["hosts"] == 2)
        rate = f", {size_text(each['bytes_per_second'])}/s" if each["bytes_per_second"] else ""
        yield f"  through {path}: right{rate}"


def main(arguments: argparse.Namespace) -> int:
    result = _examine(arguments)
    findings = [*_merged_findings(result["hosts"]), *(Finding(**f) for f in result["findings"])]
    if arguments.json:
        result |= {"version": _JSON_VERSION, "findings": [vars(finding) for finding in findings]}
        print(json.dumps(result, indent=2))
    else:
        parts = [*map(_describe_host, result["hosts"]), *map(_describe_network, result["networks"])]
        parts += [_describe_gpus(result["gpus"])] if result.get("gpus") else []
        parts += [_describe_sums(result["sums"])] if result.get("sums") else []
        texts = [*map("\n".join, parts), *([*map(str, findings)] or ["Nothing is wrong."])]
        print("\n\n".join(texts))
    return int(bool(findings))
