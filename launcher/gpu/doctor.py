"""`bps doctor --gpu`: runs the ranks of checkup.py, and turns what they report into findings."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from byteps_like import Error
from byteps_like._host.gpus import visible_gpus
from byteps_like._text import size_text

from ..diagnostics.findings import Finding
from ..local.command_lines import module_arguments
from ..local.process import Task
from ..local.signals import STOP_SIGNALS
from ..local.supervisor import Supervisor, announce, only_wait, supervise
from . import jobs

_JOB_SECONDS = 300
_STAGE = "BYTEPS_LOCAL_STAGE"
_STDERR = 2

_Layout = Callable[[Sequence[str], int, Mapping[str, str]], list[Task]]


def count_ranks(device: str, wanted: int | None, environ: Mapping[str, str]) -> int:
    """Return the number of ranks for the check, or raise if it cannot run here.

    It is at least 2, because a lone rank exchanges nothing.
    """
    jobs.require_torch()
    if wanted is None and device == "cuda":
        wanted = jobs.count_gpus(environ, "For CPU tensors, add --device cpu.")
    return max(wanted or 0, 2)


def _run(tasks: Sequence[Task]) -> None:
    """Run a job for a bounded time, and raise Error if it fails."""
    deadline = time.monotonic() + _JOB_SECONDS

    def wait(supervisor: Supervisor, descriptors: Sequence[int], seconds: float) -> None:
        if time.monotonic() > deadline:
            supervisor.terminate()
        only_wait(supervisor, descriptors, seconds)

    # NCCL logs to standard output, which is for the doctor's own result.
    result = supervise([task._replace(output=(_STDERR, _STDERR)) for task in tasks], wait=wait)
    if time.monotonic() > deadline:
        raise Error(f"The ranks have not finished within {_JOB_SECONDS} s.")
    if result.status - 128 in STOP_SIGNALS:
        sys.exit(announce("bps", result))
    if result.status:
        raise Error(result.message)


def _slow_copies(gpus: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    rates = [min(gpu["download_bytes_per_second"], gpu["upload_bytes_per_second"]) for gpu in gpus]
    for gpu, rate in zip(gpus, rates, strict=True):
        if gpu["device"] != "cpu" and rate < (usual := statistics.median_high(rates)) / 2:
            yield Finding(
                "slow-copies",
                gpu["device"],
                f"{gpu['device']} copies {size_text(rate)}/s, while other GPUs copy "
                f"{size_text(usual)}/s.",
                "Check the width of its PCIe link in `nvidia-smi -q`, and what else uses that GPU.",
            )


def examine(device: str, ranks: int, environ: Mapping[str, str]) -> dict[str, Any]:
    """Run the check. Returns the fields "gpus", "sums" and "findings" of `bps doctor --json`."""
    shares_a_device = device == "cpu" or 0 < visible_gpus(environ) < ranks
    stage = environ.get(_STAGE, "").strip().lower() or ("gloo" if shares_a_device else "auto")
    layouts: list[_Layout] = [jobs.on_one_host]
    # On one host the stage is a single all-reduce. It sends shards only if there is another host.
    if ranks > 2 and stage != "off":
        layouts.append(jobs.as_two_hosts)
    findings = []
    with tempfile.NamedTemporaryFile("r") as report:
        command = [sys.executable, *module_arguments(f"{__package__}.checkup"), device, report.name]
        try:
            for layout in layouts:
                _run(layout(command, ranks, {**environ, _STAGE: stage}))
        except Error as error:
            fix = f"Read the ranks' lines above. If only the stage fails, set {_STAGE}=off."
            findings.append(Finding("gpu-failure", device, f"The check has failed: {error}", fix))
        entries = [json.loads(line) for line in report]
    gpus = [gpu for entry in entries for gpu in entry.get("gpus", ())]
    sums = [entry["sum"] for entry in entries if "sum" in entry]
    if stage != "off" and any(each["stage"] == "off" for each in sums):
        problem = "The stage has stayed off, so each rank would copy all of its gradients."
        fix = f"The ranks' lines above say why. With {_STAGE}=nccl, a job stops in that case."
        findings.append(Finding("stage-off", _STAGE, problem, fix))
    findings += _slow_copies(gpus)
    return {"gpus": gpus, "sums": sums, "findings": [asdict(finding) for finding in findings]}
