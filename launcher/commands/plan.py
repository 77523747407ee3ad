"""`bps plan`: estimates how many spare servers a job should have."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from typing import Any

from ..diagnostics import model
from .arguments import count, quantity

EPILOG = """\
Count hosts for --workers, not ranks: a host's link carries the gradients once for all of its ranks.

example: bps plan --workers 8 --link 25Gbit --model 440MB --compute 150ms"""

_JSON_VERSION = 1
# The plan is the fewest servers whose step takes at most this multiple of the best possible time.
_WORTHWHILE = 1.03
_MAX_ROWS = 17
_DECIMAL = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_BITS = {p + unit: size / 8 for p, size in _DECIMAL.items() for unit in ("", "bit", "bit/s", "bps")}
_BYTES = {f"{prefix}b": size for prefix, size in _DECIMAL.items()} | {
    f"{prefix}ib": 1024.0**power for power, prefix in enumerate(_DECIMAL, 1)
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=count(1, 1 << 16), required=True, metavar="N", help="number of hosts")
    add(
        "--link",
        type=quantity(_BITS, "a link's speed such as 500Mbit or 25Gbit", unclear="Bps"),
        required=True,
        metavar="SPEED",
        help="the speed of each host's link in each direction, such as 25Gbit",
    )
    size = parser.add_mutually_exclusive_group(required=True).add_argument
    size(
        "--model",
        type=quantity(_BYTES, "a size such as 440MB or 1.5GiB", unclear="[KMGT]i?b"),
        metavar="SIZE",
        help="the size of one step's gradients, such as 440MB",
    )
    size(
        "--parameters",
        type=quantity({"": 1, "k": 1e3, "m": 1e6, "b": 1e9}, "a number such as 110M or 1.5B"),
        metavar="N",
        help="or the number of parameters, such as 110M",
    )
    add(
        "--compute",
        type=quantity({"s": 1, "ms": 1e-3}, "a time such as 150ms or 1.2s", may_be_zero=True),
        required=True,
        metavar="TIME",
        help="the time of a step on one rank alone, such as 150ms",
    )
    add(
        "--gradients",
        choices=model.CODED_SHARES,
        default="float32",
        help="their kind, which decides what the lossless code saves [float32]",
    )
    add(
        "--ranks-per-host",
        type=count(1, 4096),
        default=1,
        metavar="N",
        help="it matters only under autocast [1]",
    )
    add("--no-overlap", action="store_true", help="send gradients only after the backward pass")
    add("--json", action="store_true", help="print the result as JSON")


def _plan(arguments: argparse.Namespace) -> dict[str, Any]:
    """Compute the JSON document. `step_seconds[k]` is the time of a step with k spare servers."""
    workers, gradients = arguments.workers, arguments.gradients
    size = arguments.model or arguments.parameters * (2 if gradients == "bfloat16" else 4)
    push = model.coded_share(gradients, arguments.ranks_per_host)
    result = model.coded_share(gradients, arguments.ranks_per_host * workers)

    def step(link_load: float) -> float:
        exchange = link_load * size / (arguments.link * model.PAYLOAD_SHARE)
        return model.step_seconds(arguments.compute, exchange, not arguments.no_overlap)

    steps = [step(model.coded_link_load(workers, k, push, result)) for k in range(workers + 1)]
    # A host codes what it sends, and decodes what it receives.
    coded_rate = 4 * arguments.link / (push + result) if result < 1 and workers > 1 else 0
    return {
        "version": _JSON_VERSION,
        "all_reduce_seconds": step(model.link_load_of_a_ring(workers)),
        "step_seconds": steps,
        "coding_cores": coded_rate / model.CODER_SPEED,
        "servers": next(
            k for k, seconds in enumerate(steps) if seconds <= _WORTHWHILE * min(steps)
        ),
    }


def _describe(plan: dict[str, Any], compute: float) -> Iterator[str]:
    steps, ring, best = plan["step_seconds"], plan["all_reduce_seconds"], plan["servers"]
    yield f"{'Spare servers':>13}{'Step, ms':>12}{'Beside all-reduce':>20}{'Waiting':>10}"
    stride = -(-len(steps) // _MAX_ROWS)
    shown = sorted({*range(0, len(steps), stride), best, len(steps) - 1})
    for label, seconds in (("all-reduce", ring), *((k, steps[k]) for k in shown)):
        gain, waiting = (ring / seconds, 1 - compute / seconds) if seconds else (1, 0)
        yield f"{label:>13}{seconds * 1000:>12,.1f}{gain:>19.2f}x{waiting:>10.0%}"
    if best:
        yield (
            f"\nStart {best} spare server{'s' * (best > 1)}, each on a host of its own.\n"
            f"A step is then {ring / steps[best]:.2f} times as fast as with all-reduce, and more "
            "would gain under 3%."
        )
    elif len(steps) <= 3:
        yield "\nStart no server: they gain nothing with fewer than three worker hosts."
    else:
        yield "\nStart no server: the computing hides nearly all of the exchange."
    if (cores := math.ceil(plan["coding_cores"])) > 1:
        yield f"The lossless code needs {cores} cores on each host to keep up."
    if steps[best] > 2 * compute and len(steps) > 2:
        yield "The job still waits for most of each step. Compression or a larger batch would help."


def main(arguments: argparse.Namespace) -> int:
    plan = _plan(arguments)
    print(json.dumps(plan) if arguments.json else "\n".join(_describe(plan, arguments.compute)))
    return 0
