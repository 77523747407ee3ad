"""Times sums over a range of sizes, beside the limit that the links set."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from .. import _basics
from .. import numpy as bps
from .._errors import ConfigError, Error

FORMAT_VERSION = 1
_SECONDS_PER_SIZE = 0.5
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200
_PROBE_SECONDS = 0.3
_MAX_PROBE_BYTES = 256 << 20


def _slowest(seconds: list[float]) -> NDArray[np.float64]:
    """For each round, the time of the slowest rank."""
    table = np.zeros((bps.size(), len(seconds)))
    table[bps.rank()] = seconds
    return np.asarray(bps.push_pull(table, average=False, name="times").max(axis=0))


def _barrier() -> None:
    bps.push_pull(np.zeros(0), name="barrier")


def _timed(action: Callable[[], object]) -> float:
    _barrier()
    began = time.perf_counter()
    action()
    elapsed = time.perf_counter() - began
    _barrier()  # No rank's checking takes a core from another's timed round.
    return elapsed


def _time_sums(size: int) -> NDArray[np.float64]:
    """Small whole numbers, so that every order of adding gives exactly the expected sum."""
    pattern = np.resize(np.arange(251, dtype=np.float32), size // 4)
    tensor = np.empty_like(pattern)
    ranks = bps.size()

    def one_round(number: int) -> float:
        np.add(pattern, bps.rank() + number % 7, out=tensor)
        elapsed = _timed(lambda: bps.synchronize(bps.byteps_push_pull(tensor, False, "sweep")))
        np.subtract(tensor, ranks * (ranks - 1) // 2 + ranks * (number % 7), out=tensor)
        if not np.array_equal(np.divide(tensor, ranks, out=tensor), pattern):
            raise Error(f"The sum of {size} bytes is wrong on rank {bps.rank()}.")
        return elapsed

    estimate = _slowest([one_round(-2), one_round(-1)]).min()
    rounds = int(np.clip(_SECONDS_PER_SIZE / estimate, _MIN_ROUNDS, _MAX_ROUNDS))
    return _slowest([one_round(number) for number in range(rounds)])


def _measure_link() -> float:
    """Bytes each second. A broadcast sends its tensor over the root's link exactly once."""
    size = 1 << 20
    while True:
        probe = [np.ones(size, np.uint8)]
        rounds = [_timed(lambda: bps.broadcast_parameters(probe, 0)) for _ in range(2)]  # noqa: B023
        seconds = float(_slowest(rounds).min())
        if seconds > _PROBE_SECONDS or size >= _MAX_PROBE_BYTES:
            return size / seconds
        size *= 4


def _link_bytes_per_byte() -> float:
    """What the busiest link carries each way for one byte of tensor."""
    node = _basics.node()
    return 1 + (node.hosts - 2) * node.shares[0]


def _measure(size: int, link: float | None) -> dict[str, Any]:
    times = _time_sums(size)
    seconds = float(np.median(times))
    gbps = 8 * size / seconds / 1e9
    return {
        "bytes": size,
        "rounds": len(times),
        "seconds": seconds,
        "min_seconds": float(times.min()),
        "max_seconds": float(times.max()),
        "algorithm_gbps": gbps,
        "bus_gbps": gbps * 2 * (bps.size() - 1) / bps.size(),
        "share_of_limit": size * _link_bytes_per_byte() / link / seconds if link else None,
    }


def _say(line: str) -> None:
    if bps.rank() == 0:
        print(line, flush=True)


def _sweep(smallest: int, largest: int, link_mbit: int | None) -> dict[str, Any]:
    node = _basics.node()
    spares = sum(share > 0 for share in node.shares[node.hosts :])
    link = None
    heading = f"{bps.size()} ranks on {node.hosts} hosts, {spares} spare servers"
    if node.hosts > 1:
        link = link_mbit * 1e6 / 8 if link_mbit else _measure_link()
        heading += f", links of {link * 8e-6:.0f} Mbit/s ({'given' if link_mbit else 'measured'})"
    _say(heading)
    _say(f"{'bytes':>12} {'time (ms)':>12} {'alg (Gbit/s)':>13} {'bus (Gbit/s)':>13} of limit")
    rows = []
    size = max(smallest - smallest % 4, 4)
    while size <= max(largest, 4):
        row = _measure(size, link)
        share = f"{row['share_of_limit']:.1%}" if link else "-"
        _say(
            f"{size:>12} {row['seconds'] * 1e3:>12.3f} {row['algorithm_gbps']:>13.4f} "
            f"{row['bus_gbps']:>13.4f} {share:>8}"
        )
        rows.append(row)
        size *= 4
    return {
        "version": FORMAT_VERSION,
        "ranks": bps.size(),
        "hosts": node.hosts,
        "spare_servers": spares,
        "link_gbps": link and link * 8e-9,
        "sizes": rows,
    }


def _open_report(path: Path) -> TextIO:
    try:
        return path.open("a")  # An earlier report stays until there is a new one.
    except OSError as error:
        raise ConfigError(f"Cannot write --json {path}: {error.strerror}.") from None


def run(smallest: int, largest: int, link_mbit: int | None, path: Path | None) -> None:
    with _basics.joined(), ExitStack() as stack:
        file = stack.enter_context(_open_report(path)) if path and bps.rank() == 0 else None
        report = _sweep(smallest, largest, link_mbit)
        if file is not None:
            if path is not None and path.is_file():
                file.truncate(0)
            file.write(json.dumps(report, indent=2) + "\n")
