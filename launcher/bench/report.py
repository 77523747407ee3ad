"""A benchmark's output, which only rank 0 writes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from byteps_like import numpy as bps
from byteps_like._errors import ConfigError
from byteps_like._job.state import job


def say(line: str) -> None:
    if bps.rank() == 0:
        print(line, flush=True)


def job_fields() -> dict[str, int]:
    """Return the fields of a report that describe the job."""
    node = job.node
    spares = sum(share > 0 for share in node.shares[node.hosts :])
    return {"ranks": bps.size(), "hosts": node.hosts, "spare_servers": spares}


def bus_gbps(size: int, seconds: float) -> float:
    """Return the bus bandwidth of a sum of `size` bytes, as NCCL's tests define it."""
    return 8 * size / seconds / 1e9 * 2 * (bps.size() - 1) / bps.size()


def _open(path: Path) -> TextIO:
    try:
        return path.open("a")  # An earlier report stays until there is a new one.
    except OSError as error:
        raise ConfigError(f"Cannot write --json {path}: {error.strerror}.") from None


@contextmanager
def saved_as_json(path: Path | None) -> Iterator[dict[str, Any]]:
    """Yield a report to fill in, and then write it to `path`. A bad path fails before the block."""
    report: dict[str, Any] = {}
    if path is None or bps.rank() != 0:
        yield report
        return
    with _open(path) as file:
        yield report
        if path.is_file():
            file.truncate(0)
        file.write(json.dumps(report, indent=2) + "\n")
