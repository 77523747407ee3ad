"""Examines this host: what it has, and what would stop or slow a job on it."""

from __future__ import annotations

import importlib
import importlib.util
import re
import resource
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from byteps_like._config.cpu_lists import cpus_text
from byteps_like._config.settings import Settings, read_settings
from byteps_like._config.typos import near_misses
from byteps_like._errors import ConfigError
from byteps_like._host.interfaces import Interface, read_interfaces
from byteps_like._host.io_threads import rdma_memory_mb
from byteps_like._host.pinning import share_out, thread_count
from byteps_like._host.processors import Processors, read_processors
from byteps_like._text import counted

from .findings import Finding
from .packages import Packages
from .rdma_devices import Port, read_ports

_REINSTALL = "install byteps_like again, with pip's --force-reinstall --no-cache-dir"
# The Debian packages with each RDMA van's library, and with its headers.
_RDMA_VANS = {
    "verbs": ("libibverbs1 and ibverbs-providers", "libibverbs-dev"),
    "fabric": ("libfabric1, or on AWS the EFA installer", "libfabric-dev"),
}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_CAP_IPC_LOCK = 14
_READY, _NOT_BUILT = "ready", "not built"
_LOAD_LIBRARY = """
import ctypes, sys
try:
    ctypes.CDLL(sys.argv[1])
except OSError as error:
    sys.exit(str(error))
"""


def _van_state(van: str) -> str:
    """Return "ready", or else why an RDMA van cannot be loaded."""
    spec = importlib.util.find_spec(f"byteps_like._van_{van}")
    if spec is None or spec.origin is None:
        return _NOT_BUILT
    # Load it in another process, because some builds of libfabric take over the signal handlers.
    command = [sys.executable, "-I", "-c", _LOAD_LIBRARY]
    try:
        load = subprocess.run([*command, spec.origin], capture_output=True, timeout=20, check=False)
    except subprocess.TimeoutExpired:
        return "loading it hangs"
    complaint = load.stderr.decode(errors="replace").strip()
    return (complaint or "loading it crashes") if load.returncode else _READY


def _vans() -> dict[str, str]:
    try:
        importlib.import_module("byteps_like._core")
        core = _READY
    except ImportError as error:
        core = str(error)
    return {"tcp": core, "shm": core} | {van: _van_state(van) for van in _RDMA_VANS}


def _lockable_mib() -> int | None:
    """How much memory this process may lock. None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]  # A role raises its soft limit to this.
    rights = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    is_exempt = rights is not None and int(rights[1], 16) >> _CAP_IPC_LOCK & 1
    return None if is_exempt or limit == resource.RLIM_INFINITY else limit >> 20


def _check_build(vans: Mapping[str, str], settings: Settings) -> Iterator[Finding]:
    if vans["tcp"] != _READY:
        problem = f"The compiled core does not load: {vans['tcp']}."
        yield Finding(
            "broken-build", "core", problem, f"With a C++17 compiler at hand, {_REINSTALL}."
        )
    if (van := settings.van) in _RDMA_VANS and vans[van] != _READY:
        library, headers = _RDMA_VANS[van]
        yield Finding(
            "missing-van",
            van,
            f"DMLC_ENABLE_RDMA asks for the {van} van, which cannot run: {vans[van]}.",
            f"Install {headers}, and {_REINSTALL}."
            if vans[van] == _NOT_BUILT
            else f"Install {library}.",
        )


def _check_ports(
    ports: Sequence[Port], settings: Settings, environ: Mapping[str, str]
) -> Iterator[Finding]:
    if settings.van not in _RDMA_VANS or (not ports and environ.get("FI_PROVIDER")):
        return
    if not ports:
        problem = "DMLC_ENABLE_RDMA is set, but this host has no RDMA device."
        fix = "Load the card's driver, or give the container /dev/infiniband. Or unset it, for TCP."
        yield Finding("no-rdma-port", "DMLC_ENABLE_RDMA", problem, fix)
        return
    if not any(port.state == "ACTIVE" for port in ports):
        problem = f"No RDMA port is active: {'; '.join(map(str, ports))}."
        fix = "Check the cable and the interface. On InfiniBand, INIT means no subnet manager."
        yield Finding("no-rdma-port", ports[0].name, problem, fix)
    for port in (port for port in ports if port.problem and port.state == "ACTIVE"):
        problem = f"The RDMA port {port.name} cannot be used: {port.problem}."
        fix = "Install ibverbs-providers, and give this user or container /dev/infiniband."
        yield Finding("unusable-rdma-port", port.name, problem, fix)


def _check_locked_memory(
    lockable: int | None, settings: Settings, processors: Processors, ranks: int
) -> Iterator[Finding]:
    """A role registers memory for each I/O thread, and has more of those the more cores it has."""
    if ranks:
        settings = replace(settings, local_size=max(ranks, settings.local_size))
    else:
        settings = replace(settings, role="server")
    most = rdma_memory_mb(settings, processors)
    if settings.van in _RDMA_VANS and lockable is not None and lockable < most:
        yield Finding(
            "locked-memory",
            "ulimit -l",
            f"A process may lock {lockable} MiB, but the van registers up to {most}.",
            "Set `ulimit -l unlimited` (memlock in /etc/security/limits.conf, or Docker's "
            "--ulimit memlock=-1), or lower BYTEPS_RDMA_MEMORY_MB.",
        )


def _check_cores(
    processors: Processors, ranks: int, environ: Mapping[str, str]
) -> Iterator[Finding]:
    own, within_reach = processors.cpus, min(len(processors.allowed), processors.quota)
    if len(own) <= within_reach / 2:
        yield Finding(
            "few-cores",
            "affinity",
            f"This process is held to CPU {cpus_text(own)}: {len(own)} of the "
            f"{len(processors.allowed)} that its cgroup allows. Its ranks would be too.",
            "Start it without taskset or numactl. Give mpirun `--bind-to none`, and srun "
            "`--cpus-per-task`.",
        )
    usable = max(int(min(len(own), processors.quota)), 1)
    for name in _THREAD_VARIABLES:
        threads = thread_count(environ, name)
        if threads > 1 and threads * ranks > usable:
            yield Finding(
                "too-many-threads",
                name,
                f"{name} is {threads}, which makes {threads * ranks} threads for "
                f"{counted(ranks, 'rank')} on {counted(usable, 'CPU')}.",
                f"Unset it, and the launcher chooses. Or set it to {max(usable // ranks, 1)}.",
            )


def _check_interface(interfaces: Sequence[Interface], name: str) -> Iterator[Finding]:
    if not name or name == "lo":
        return
    fastest = max(interfaces, key=lambda each: each.mbit, default=None)
    chosen = next((each for each in interfaces if each.name == name), None)
    if chosen is None or fastest is None:
        problem = f"The job is to use {name}, which is down here or has no address."
        known = ", ".join(dict.fromkeys(each.name for each in interfaces)) or "lo"
        yield Finding(
            "bad-setting", "DMLC_INTERFACE", problem, f"Unset it, or choose from {known}."
        )
    elif 0 < chosen.mbit <= fastest.mbit / 2:
        yield Finding(
            "slow-interface",
            name,
            f"The job is to use {name} at {chosen.mbit} Mbit/s, while {fastest.name} has "
            f"{fastest.mbit}.",
            f"Set DMLC_INTERFACE={fastest.name}, if the other hosts are on that network too.",
        )


def _read_settings(
    environ: Mapping[str, str], processors: Processors, ranks: int
) -> tuple[Settings, list[Finding]]:
    """Read the settings, and report bad or misspelt variables. After an error, defaults apply."""
    findings = [
        Finding("misspelt", name, f"{name} is set, but has no effect.", f"Did you mean {meant}?")
        for name, meant in near_misses(environ).items()
    ]
    try:
        settings = read_settings(environ)
        problem, variable = settings.van_problem, "DMLC_ENABLE_RDMA"
        if ranks:
            share_out(processors, ranks, settings, environ)
    except ConfigError as error:
        settings, problem, variable = Settings(), str(error), error.variable
    if problem:
        findings.append(Finding("bad-setting", variable, problem, "Correct or unset it."))
    return settings, findings


def examine(environ: Mapping[str, str], ranks: int) -> dict[str, Any]:
    """Examine this host for a job with so many ranks here, and with these variables.

    `ranks` is 0 on a host that only serves. The result is plain data, which an agent can send, and
    which `bps doctor --json` prints.
    """
    packages, vans, interfaces, ports = Packages(), _vans(), read_interfaces(), read_ports()
    processors, lockable = read_processors(), _lockable_mib()
    settings, findings = _read_settings(environ, processors, ranks)
    findings += [
        *_check_build(vans, settings),
        *packages.findings(),
        *_check_interface(interfaces, settings.interface),
        *_check_ports(ports, settings, environ),
        *(_check_locked_memory(lockable, settings, processors, ranks) if ports else ()),
        *_check_cores(processors, max(ranks, 1), environ if ranks else {}),
    ]
    notes = []
    if settings.van == "tcp" and any(port.state == "ACTIVE" for port in ports):
        choice = "fabric" if any(re.match("efa|rdmap", port.name) for port in ports) else "1"
        notes.append(
            f"Jobs use TCP, although an RDMA port is active. DMLC_ENABLE_RDMA={choice} uses it."
        )
    return {
        "name": socket.gethostname(),
        "versions": packages.versions,
        "vans": vans,
        "interfaces": [asdict(each) for each in interfaces],
        "rdma_ports": [asdict(port) for port in ports],
        "lockable_mib": lockable,
        "cpus": cpus_text(processors.cpus),
        "allowed_cpus": cpus_text(processors.allowed),
        "cores": len(processors.cores),
        "numa_nodes": len({core.node for core in processors.cores}),
        "cpu_quota": processors.quota if processors.quota < len(processors.allowed) else None,
        "threads": {name: environ[name] for name in _THREAD_VARIABLES if environ.get(name)},
        "notes": notes,
        "findings": [asdict(finding) for finding in findings],
    }
