"""Shares out a host's cores among its ranks, and says how many threads each should start."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._config.cpu_lists import cpus_text
from .._config.settings import Settings
from .._errors import ConfigError
from .gpus import Gpu, in_cudas_order
from .processors import Core, Processors

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
# Ranks keep to one NUMA node each, or to their GPU's socket, if each then has at least this
# fraction of an equal share.
_WORTH_A_NODE = 0.8


class Share(NamedTuple):
    """What a launcher gives one rank: its CPUs, and variables that limit its threads."""

    cpus: frozenset[int] | None  # None leaves the affinity alone.
    variables: dict[str, str]


def _slices(cores: Sequence[Core], count: int) -> list[Sequence[Core]]:
    """Cut `cores` into `count` equal runs. With more ranks than cores, each gets all of them."""
    if count > len(cores):
        return [cores] * count
    return [cores[i * len(cores) // count : (i + 1) * len(cores) // count] for i in range(count)]


def _even_shares(cores: Sequence[Core], count: int) -> list[Sequence[Core]]:
    """Return equal shares, by NUMA node where that costs no rank much."""
    if count == 1:
        return [cores]
    nodes = [list(group) for _, group in itertools.groupby(cores, lambda core: core.node)]
    ranks = [0] * len(nodes)
    for _ in range(count):
        ranks[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (ranks[i] + 1))] += 1
    by_node = [share for node, n in zip(nodes, ranks, strict=True) for share in _slices(node, n)]
    if min(map(len, by_node)) >= _WORTH_A_NODE * (len(cores) // count):
        return by_node
    return _slices(cores, count)


def _quota_shares(cores: Sequence[Core], count: int, settings: Settings) -> list[Sequence[Core]]:
    """Return shares of the sizes that BytePS's two quota variables ask for."""
    last = settings.root_quota
    others = settings.core_quota or (len(cores) - last) // max(count - 1, 1)
    sizes = [others] * (count - 1) + [last or others]
    if min(sizes) < 1 or sum(sizes) > len(cores):
        raise ConfigError(
            f"BYTEPS_NUMA_DEFAULT_QUOTA and BYTEPS_NUMA_ROOT_QUOTA leave too little for {count} "
            f"ranks on the {len(cores)} cores that this job may use here. Lower them.",
            variable="BYTEPS_NUMA_DEFAULT_QUOTA",
        )
    shares: list[Sequence[Core]] = []
    free = list(cores)
    for size in sizes:
        nodes = (list(group) for _, group in itertools.groupby(free, lambda core: core.node))
        shares.append(next((node for node in nodes if len(node) >= size), free)[:size])
        free = [core for core in free if core not in shares[-1]]
    return shares


def _within(cores: Sequence[Core], cpus: frozenset[int]) -> list[Core]:
    parts = (Core(core.node, tuple(cpu for cpu in core.cpus if cpu in cpus)) for core in cores)
    return [core for core in parts if core.cpus]


def _shares_near_gpus(
    cores: Sequence[Core], count: int, gpus: Sequence[Gpu], environ: Mapping[str, str]
) -> list[Sequence[Core]] | None:
    """Return shares on the sockets of the ranks' GPUs, if local rank i uses CUDA's device i.

    The unit is the socket, since a socket may have several NUMA nodes, and GPUs on only some of
    them. The result is None if a rank's GPU is unknown, or if its socket has too few cores for it.
    """
    own = in_cudas_order(gpus, environ)[:count]
    if len(own) < count:
        return None
    shares: dict[int, Sequence[Core]] = {}
    for cpus in {gpu.socket_cpus for gpu in own}:
        if not (near := _within(cores, cpus)):
            return None
        ranks = [rank for rank, gpu in enumerate(own) if gpu.socket_cpus == cpus]
        ranks.sort(key=lambda rank: own[rank].node)  # The shares come node by node too.
        shares.update(zip(ranks, _even_shares(near, len(ranks)), strict=True))
    # The cores beside the GPUs that this job leaves alone are not part of its equal share.
    if min(map(len, shares.values())) < _WORTH_A_NODE * (len(cores) // len(gpus)):
        return None
    return [shares[rank] for rank in range(count)]


def _listed_shares(processors: Processors, count: int, settings: Settings) -> list[Sequence[Core]]:
    """Return the shares that BYTEPS_VISIBLE_CPU_CORES lists."""
    lists = settings.visible_cores
    if len(lists) < count:
        raise ConfigError(
            f"BYTEPS_VISIBLE_CPU_CORES has CPUs for {len(lists)} of this host's {count} ranks. "
            "Put a colon between two ranks' lists.",
            variable="BYTEPS_VISIBLE_CPU_CORES",
        )
    if foreign := frozenset().union(*lists[:count]) - processors.cpus:
        raise ConfigError(
            f"BYTEPS_VISIBLE_CPU_CORES names CPU {cpus_text(foreign)}, but this job may use only "
            f"{cpus_text(processors.cpus)} here.",
            variable="BYTEPS_VISIBLE_CPU_CORES",
        )
    return [_within(processors.cores, cpus) for cpus in lists[:count]]


def thread_count(environ: Mapping[str, str], name: str) -> int:
    """Return the first number in a variable such as OMP_NUM_THREADS, or 0 if it has none."""
    match = re.match(r"\s*([0-9]{1,9})", environ.get(name, ""))
    return int(match[1]) if match else 0


def _places_threads_itself(environ: Mapping[str, str], cpus: int) -> bool:
    """Whether the user's settings of OpenMP would not fit into a share of `cpus` CPUs."""
    return (
        any(thread_count(environ, name) > cpus for name in _THREAD_VARIABLES)
        or bool(environ.get("GOMP_CPU_AFFINITY"))
        or "{" in environ.get("OMP_PLACES", "")
        or "proclist" in environ.get("KMP_AFFINITY", "")
    )


def share_out(
    processors: Processors,
    count: int,
    settings: Settings,
    environ: Mapping[str, str],
    gpus: Sequence[Gpu] = (),
) -> list[Share]:
    """Return a share for each of this host's `count` ranks, or raise ConfigError.

    `gpus` are all that the host has, from `read_gpus`.
    """
    usable = frozenset(processors.cpus)
    cores = _within(processors.cores, usable - settings.avoided_cpus)
    if not cores:
        raise ConfigError(
            f"BYTEPS_CPU_BLACKLIST leaves none of the CPUs {cpus_text(usable)}.",
            variable="BYTEPS_CPU_BLACKLIST",
        )
    if not settings.hyperthreads:
        cores = [Core(core.node, core.cpus[:1]) for core in cores]
    # A step is as slow as its slowest rank, so an odd core is left to the I/O threads.
    threads = [max(int(min(len(cores), processors.quota) / count), 1)] * count
    shares: list[Sequence[Core]] = [cores] * count
    if not settings.pins_cores:
        shares = [processors.cores] * count
    elif settings.visible_cores:
        shares = _listed_shares(processors, count, settings)
        threads = [len(share) for share in shares]
    elif settings.core_quota or settings.root_quota:
        shares = _quota_shares(cores, count, settings)
        threads = [len(share) for share in shares]
    else:
        even = _shares_near_gpus(cores, count, gpus, environ) or _even_shares(cores, count)
        if not _places_threads_itself(environ, min(sum(len(c.cpus) for c in s) for s in even)):
            shares, threads = even, [min(threads[0], *map(len, even))] * count
    result = []
    for share, number in zip(shares, threads, strict=True):
        cpus = frozenset(cpu for core in share for cpu in core.cpus)
        unset = [name for name in _THREAD_VARIABLES if not environ.get(name, "").strip()]
        if count == 1 and number == len(processors.cores):  # The frameworks' own choice is right.
            unset = []
        result.append(Share(None if cpus == usable else cpus, dict.fromkeys(unset, str(number))))
    return result
