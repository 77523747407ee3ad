"""`bps bench --beside`: times the same all-reduces on our backend, and then on NCCL or Gloo."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from byteps_like import ConfigError
from byteps_like import torch as bps
from byteps_like._job.state import job
from byteps_like._text import counted

from ..bench.report import bus_gbps, job_fields, saved_as_json, say
from ..bench.rounds import sizes_between
from . import devices, sums

FORMAT_VERSION = 1
_MAX_AT_ONCE = 16
_PEER_TIMEOUT = timedelta(minutes=2)


def _select_device(peer: str) -> torch.device:
    if bps.size() == 1:
        raise ConfigError("A comparison needs two ranks or more.")
    if peer == "gloo":
        return devices.select("cpu", bps.local_rank())
    device = devices.select("cuda", bps.local_rank())
    if not dist.is_nccl_available():
        raise ConfigError(f"PyTorch {torch.__version__} was built without NCCL.")
    if bps.local_size() > (gpus := torch.cuda.device_count()):
        raise ConfigError(
            f"NCCL needs a GPU for each rank, but this host has {bps.local_size()} ranks and "
            f"{counted(gpus, 'GPU')}."
        )
    return device


def _at_once(size: int, largest: int) -> int:
    """Several small sums are timed together, as a training step would start them."""
    return min(largest // size, _MAX_AT_ONCE)


def _time_all(route: sums.Route, device: torch.device, sizes: Sequence[int]) -> list[float]:
    say(f"Timing {route.name}.")
    return [sums.time_sums(route, device, size, _at_once(size, sizes[-1])) for size in sizes]


def _compare(peer: str, device: torch.device, sizes: Sequence[int]) -> dict[str, Any]:
    ours = _time_all(sums.through_group("byteps"), device, sizes)
    stage = bps.local_stage()
    # The peer comes second, because the stage stays off beside a script's own NCCL group.
    group = dist.new_group(backend=peer, timeout=_PEER_TIMEOUT)
    theirs = _time_all(sums.through_group(peer, group), device, sizes)
    dist.destroy_process_group(group)
    return {
        "version": FORMAT_VERSION,
        "peer": peer,
        "device": devices.model(device),
        "stage": stage,
        **job_fields(),
        "sizes": [
            {
                "bytes": size,
                "at_once": _at_once(size, sizes[-1]),
                "seconds": seconds,
                "bus_gbps": bus_gbps(size, seconds),
                "peer_seconds": peer_seconds,
                "peer_bus_gbps": bus_gbps(size, peer_seconds),
            }
            for size, seconds, peer_seconds in zip(sizes, ours, theirs, strict=True)
        ],
    }


def _print(report: dict[str, Any]) -> None:
    peer = report["peer"]
    say(
        f"{report['ranks']} ranks ({report['device']}) on {counted(report['hosts'], 'host')}, "
        f"{counted(report['spare_servers'], 'spare server')}, stage: {report['stage']}"
    )
    headings = "byteps (ms)", "bus (Gbit/s)", f"{peer} (ms)", "bus (Gbit/s)", f"beside {peer}"
    say("".join(f"{heading:>14}" for heading in ("bytes", *headings)))
    for row in report["sizes"]:
        say(
            f"{row['bytes']:>14}{row['seconds'] * 1e3:>14.3f}{row['bus_gbps']:>14.2f}"
            f"{row['peer_seconds'] * 1e3:>14.3f}{row['peer_bus_gbps']:>14.2f}"
            f"{row['peer_seconds'] / row['seconds']:>13.2f}x"
        )


def run(peer: str, smallest: int, largest: int, path: Path | None) -> None:
    """Be one rank of a comparison with "nccl" or "gloo".

    Rank 0 prints the results, and writes them to `path` as JSON.
    """
    with job.entered(), saved_as_json(path) as report:
        device = _select_device(peer)
        with sums.default_group():
            report.update(_compare(peer, device, sizes_between(smallest, largest)))
        _print(report)
