"""Times sums over a range of sizes, and compares them with the limit that the links set."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byteps_like import numpy as bps
from byteps_like._errors import Error
from byteps_like._job.state import job

from ..diagnostics.model import link_load_at_share
from .noise import factors_of_round, is_multiple, random_floats
from .report import bus_gbps, job_fields, saved_as_json, say
from .rounds import sizes_between, slowest, time_rounds

FORMAT_VERSION = 1
_PROBE_SECONDS = 0.3
_MAX_PROBE_BYTES = 256 << 20


def _barrier() -> None:
    bps.push_pull(np.zeros(0), name="barrier")


def _timed(action: Callable[[], object]) -> float:
    _barrier()
    began = time.perf_counter()
    action()
    elapsed = time.perf_counter() - began
    _barrier()  # Otherwise this rank's check could take a CPU from a rank that is still timed.
    return elapsed


def _time_sums(size: int) -> NDArray[np.float64]:
    """Time sums of `size` bytes, and check each result.

    Each rank sends a multiple of the same random values, so the sum is as random as its terms.
    """
    values = random_floats(size // 4)
    tensor = np.empty_like(values)

    def iterate(number: int) -> float:
        factors = factors_of_round(number, bps.size())
        np.multiply(values, factors[bps.rank()], out=tensor)
        elapsed = _timed(lambda: bps.synchronize(bps.byteps_push_pull(tensor, False, "sweep")))
        if not is_multiple(tensor, values, factors):
            raise Error(f"The sum of {size} bytes is wrong on rank {bps.rank()}.")
        return elapsed

    return time_rounds(iterate)


def _measure_link() -> float:
    """Measure a link in bytes per second, by a broadcast, which crosses the root's link once."""
    size = 1 << 20
    while True:
        probe = [random_floats(size // 4)]
        iterations = [_timed(lambda: bps.broadcast_parameters(probe, 0)) for _ in range(2)]  # noqa: B023
        seconds = float(slowest(iterations).min())
        if seconds > _PROBE_SECONDS or size >= _MAX_PROBE_BYTES:
            return size / seconds
        size *= 4


def _measure(size: int, link: float | None) -> dict[str, Any]:
    """Time one size, and return its entry in the JSON report."""
    times = _time_sums(size)
    seconds = float(np.median(times))
    load = link_load_at_share(job.node.hosts, job.node.shares[0])
    return {
        "bytes": size,
        "rounds": len(times),
        "seconds": seconds,
        "min_seconds": float(times.min()),
        "max_seconds": float(times.max()),
        "algorithm_gbps": 8 * size / seconds / 1e9,
        "bus_gbps": bus_gbps(size, seconds),
        "share_of_limit": size * load / link / seconds if link else None,
    }


def _sweep(smallest: int, largest: int, link_mbit: int | None) -> dict[str, Any]:
    about, link = job_fields(), None
    heading = "{ranks} ranks on {hosts} hosts, {spare_servers} spare servers".format_map(about)
    if about["hosts"] > 1:
        link = link_mbit * 1e6 / 8 if link_mbit else _measure_link()
        heading += f", links of {link * 8e-6:.0f} Mbit/s ({'given' if link_mbit else 'measured'})"
    say(heading)
    say(f"{'bytes':>12} {'time (ms)':>12} {'alg (Gbit/s)':>13} {'bus (Gbit/s)':>13} of limit")
    rows = []
    for size in sizes_between(smallest, largest):
        row = _measure(size, link)
        share = f"{row['share_of_limit']:.1%}" if link else "-"
        say(
            f"{size:>12} {row['seconds'] * 1e3:>12.3f} {row['algorithm_gbps']:>13.4f} "
            f"{row['bus_gbps']:>13.4f} {share:>8}"
        )
        rows.append(row)
    return {
        "version": FORMAT_VERSION,
        **about,
        "link_gbps": link and link * 8e-9,
        "sizes": rows,
    }


def run(
    smallest: int,
    largest: int,
    link_mbit: int | None,
    path: Path | None,
    overrides: Mapping[str, str],
) -> None:
    """Be one worker of a sweep. `overrides` replace environment variables.

    Rank 0 prints the results, and writes them to `path` as JSON.
    """
    with job.entered(overrides), saved_as_json(path) as report:
        report.update(_sweep(smallest, largest, link_mbit))
