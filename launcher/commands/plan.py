"""`bps plan`: estimates how many spare servers a job should have."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from typing import Any

from byteps_like import UsageError
from byteps_like._text import counted, size_text

from ..diagnostics import gpu_model, model, rdma_model, table_model
from .arguments import count, quantity

EPILOG = """\
Count hosts for --workers, not ranks: a host's link carries the gradients once for all of its ranks.

example: bps plan --workers 8 --link 25Gbit --model 440MB --compute 150ms

For hosts with GPUs, add their number and the rate of their copies, which `bps doctor --gpu` shows.

example: bps plan --workers 8 --link 100Gbit --model 1.3GB --compute 366ms \\
                  --gpus-per-host 8 --pcie 6GB/s

For a table, give its size and the servers' memory. The other options may then be left out.

example: bps plan --table 4Bx64 --optimizer adagrad --server-memory 256GB"""

_JSON_VERSION = 1
# The plan is the fewest servers whose step takes at most this multiple of the best possible time.
_WORTHWHILE = 1.03
_MAX_ROWS = 17
_DECIMAL = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_BITS = {p + unit: size / 8 for p, size in _DECIMAL.items() for unit in ("", "bit", "bit/s", "bps")}
_BYTES = {f"{prefix}b": size for prefix, size in _DECIMAL.items()} | {
    f"{prefix}ib": 1024.0**power for power, prefix in enumerate(_DECIMAL, 1)
}
_number = quantity({"": 1, "k": 1e3, "m": 1e6, "b": 1e9}, "a number such as 110M or 1.5B")
_size = quantity(_BYTES, "a size such as 440MB or 1.5GiB", unclear="[KMGT]i?b")
_rate = quantity(
    {f"{unit}/s": size for unit, size in _BYTES.items()},
    "a rate such as 12GB/s",
    unclear="[KMGT]i?b",
)
_RESOURCES = {
    "link": "each host's link",
    "pcie": "PCIe",
    "memory": "the host's memory",
    "io_threads": "each rank's I/O threads",
    "nvlink": "the links between GPUs",
}


def _table(text: str) -> tuple[float, int]:
    rows, separator, width = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not rows and a width, such as 500Mx64")
    return _number(rows), count(1, 1 << 15)(width)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=count(1, 1 << 16), metavar="N", help="number of hosts")
    add(
        "--link",
        type=quantity(_BITS, "a link's speed such as 500Mbit or 25Gbit", unclear="Bps"),
        metavar="SPEED",
        help="the speed of each host's link in each direction, such as 25Gbit",
    )
    size = parser.add_mutually_exclusive_group().add_argument
    size(
        "--model",
        type=_size,
        metavar="SIZE",
        help="the size of one step's gradients, such as 440MB",
    )
    size(
        "--parameters",
        type=_number,
        metavar="N",
        help="or the number of parameters, such as 110M",
    )
    add(
        "--compute",
        type=quantity({"s": 1, "ms": 1e-3}, "a time such as 150ms or 1.2s", may_be_zero=True),
        metavar="TIME",
        help="the time of a step on one rank alone, such as 150ms",
    )
    add(
        "--gradients",
        choices=model.CODED_SHARES,
        default="float32",
        help="their kind, which decides what the lossless code saves [float32]",
    )
    ranks = parser.add_mutually_exclusive_group().add_argument
    ranks(
        "--ranks-per-host",
        type=count(1, 4096),
        default=1,
        metavar="N",
        help="it matters only under autocast, and with --rdma [1]",
    )
    ranks(
        "--gpus-per-host",
        type=count(1, 4096),
        metavar="N",
        help="or the GPUs of each host, with a rank on each",
    )
    add("--no-overlap", action="store_true", help="send gradients only after the backward pass")
    add("--rdma", action="store_true", help="project the cores that it takes to fill an RDMA card")
    add("--json", action="store_true", help="print the result as JSON")
    add = parser.add_argument_group("with --gpus-per-host").add_argument
    add("--pcie", type=_rate, metavar="RATE", help="of each GPU's copies each way, such as 12GB/s")
    add("--nvlink", type=_rate, metavar="RATE", help="NCCL's bus bandwidth in a host [typical]")
    add("--no-stage", action="store_true", help="each rank copies all of its gradients")
    add = parser.add_argument_group("tables").add_argument
    add(
        "--table",
        type=_table,
        action="append",
        metavar="ROWSxWIDTH",
        help="the size of a table, such as 500Mx64; repeat it for each table",
    )
    add("--server-memory", type=_size, metavar="SIZE", help="the memory of each server's host")
    add(
        "--optimizer",
        choices=table_model.OPTIMIZERS,
        default="adagrad",
        help="the tables' rule [adagrad]",
    )
    add("--dtype", choices=table_model.DTYPES, default="float32", help="of the rows [float32]")
    add("--copies", type=count(1, 8), default=2, metavar="N", help="of each row [2]")


def _gpu_host(arguments: argparse.Namespace) -> gpu_model.Host | None:
    if arguments.gpus_per_host is None:
        if arguments.pcie or arguments.nvlink or arguments.no_stage:
            raise UsageError("--pcie, --nvlink and --no-stage need --gpus-per-host.")
        return None
    if arguments.pcie is None:
        raise UsageError("--gpus-per-host needs --pcie. `bps doctor --gpu` measures that rate.")
    typical = gpu_model.typical_host(arguments.gpus_per_host, arguments.pcie)
    return typical._replace(nvlink=arguments.nvlink or typical.nvlink)


def _plan(arguments: argparse.Namespace, host: gpu_model.Host | None) -> dict[str, Any]:
    """Compute the JSON document. `step_seconds[k]` is the time of a step with k spare servers."""
    workers, gradients = arguments.workers, arguments.gradients
    size = arguments.model or arguments.parameters * (2 if gradients == "bfloat16" else 4)
    ranks = host.gpus if host else arguments.ranks_per_host
    push = model.coded_share(gradients, ranks)
    result = model.coded_share(gradients, ranks * workers)
    crossing = size / (arguments.link * model.PAYLOAD_SHARE)
    on_link = [
        crossing * model.coded_link_load(workers, k, push, result) for k in range(workers + 1)
    ]
    in_host = host.seconds(size, workers, not arguments.no_stage) if host else {}

    def step(*busy_seconds: float) -> float:
        """The resources work at the same time, so the exchange takes as long as the busiest."""
        return model.step_seconds(arguments.compute, max(busy_seconds), not arguments.no_overlap)

    steps = [step(seconds, *in_host.values()) for seconds in on_link]
    best = next(k for k, seconds in enumerate(steps) if seconds <= _WORTHWHILE * min(steps))
    # A ring loads the links as we do without spare servers, and has no code.
    ring = step(crossing * model.link_load(workers, 0), host.ring_seconds(size) if host else 0)
    # A host codes what it sends, and decodes what it receives.
    coded_rate = 4 * arguments.link / (push + result) if result < 1 and workers > 1 else 0
    plan: dict[str, Any] = {
        "all_reduce_seconds": ring,
        "step_seconds": steps,
        "coding_cores": coded_rate / model.CODER_SPEED,
        "servers": best,
    }
    if arguments.rdma:
        # With the stage, a host's ranks together exchange each byte once, as one rank would.
        whole = 1 if host and not arguments.no_stage else ranks
        plan["rdma_host_cores"] = rdma_model.host_cores(
            arguments.link, workers, best, whole, is_on_gpu=host is not None
        )
        plan["rdma_server_cores"] = rdma_model.server_cores(arguments.link)
    if host:
        busy = {"link": on_link[best]} | in_host
        limit = max(busy, key=lambda resource: busy[resource])
        plan |= {"resource_seconds": busy, "limit": limit if busy[limit] else None}
    return plan


def _describe(plan: dict[str, Any], compute: float) -> Iterator[str]:
    steps, ring, best = plan["step_seconds"], plan["all_reduce_seconds"], plan["servers"]
    is_host_the_limit = plan.get("limit") not in (None, "link")
    yield f"{'Spare servers':>13}{'Step, ms':>12}{'Beside all-reduce':>20}{'Waiting':>10}"
    stride = -(-len(steps) // _MAX_ROWS)
    shown = sorted({*range(0, len(steps), stride), best, len(steps) - 1})
    for label, seconds in (("all-reduce", ring), *((k, steps[k]) for k in shown)):
        gain, waiting = (ring / seconds, 1 - compute / seconds) if seconds else (1, 0)
        yield f"{label:>13}{seconds * 1000:>12,.1f}{gain:>19.2f}x{waiting:>10.0%}"
    if best:
        yield (
            f"\nStart {counted(best, 'spare server')}, each on a host of its own.\n"
            f"A step is then {ring / steps[best]:.2f} times as fast as with all-reduce, and more "
            "would gain under 3%."
        )
    elif len(steps) <= 3:
        yield "\nStart no server: they gain nothing with fewer than three worker hosts."
    elif is_host_the_limit:
        yield "\nStart no server: the links are not what limits the exchange."
    else:
        yield "\nStart no server: the computing hides nearly all of the exchange."
    if (cores := math.ceil(plan["coding_cores"])) > 1:
        yield f"The lossless code needs {cores} cores on each host to keep up."
    if on_host := math.ceil(plan.get("rdma_host_cores", 0)):
        on_server = counted(math.ceil(plan["rdma_server_cores"]), "core")
        yield (
            f"To fill its card, each host needs {counted(on_host, 'core')} for I/O threads"
            f"{f', and each server {on_server}' if best else ''}. That is a projection."
        )
    if steps[best] > 2 * compute and len(steps) > 2 and not is_host_the_limit:
        yield "The job still waits for most of each step. Compression or a larger batch would help."


def _describe_resources(plan: dict[str, Any], host: gpu_model.Host) -> Iterator[str]:
    rates = host._asdict()
    yield f"{'Resource':<25}{'Rate':>12}{'Busy, ms':>12}"
    for resource, seconds in plan["resource_seconds"].items():
        rate = f"{size_text(rates[resource])}/s" if resource in rates else ""
        yield f"{_RESOURCES[resource]:<25}{rate:>12}{seconds * 1000:>12,.1f}"
    servers, limit = counted(plan["servers"], "spare server"), _RESOURCES[plan["limit"]]
    yield f"\nWith {servers}, the exchange is limited by {limit}."


def _plan_tables(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.server_memory is None:
        raise UsageError("--table needs --server-memory.")
    size = sum(
        rows * table_model.bytes_of_a_row(width, arguments.dtype, arguments.optimizer)
        for rows, width in arguments.table
    )
    servers = table_model.servers_for(size, arguments.copies, arguments.server_memory)
    return {"table_bytes": size * arguments.copies, "table_servers": servers}


def _describe_tables(plan: dict[str, Any], copies: int) -> Iterator[str]:
    size = size_text(plan["table_bytes"])
    yield f"The tables take {size}, with their optimizer's state and {copies} of each row."
    if (servers := plan["table_servers"]) is None:
        yield "No number of such servers can hold them. Use hosts with more memory."
        return
    spare = ", which have room to make up for one that is lost" * (copies > 1)
    yield f"They need {counted(servers, 'server')}{spare}."


def main(arguments: argparse.Namespace) -> int:
    given = {
        "--workers": arguments.workers,
        "--link": arguments.link,
        "--compute": arguments.compute,
        "--model or --parameters": arguments.model or arguments.parameters,
    }
    missing = [option for option, value in given.items() if value is None]
    host = _gpu_host(arguments)
    if missing and (len(missing) < len(given) or host or arguments.rdma or not arguments.table):
        raise UsageError(f"These options are required: {', '.join(missing)}.")
    plan: dict[str, Any] = {"version": _JSON_VERSION}
    parts = []
    if not missing:
        plan |= _plan(arguments, host)
        parts.append("\n".join(_describe(plan, arguments.compute)))
    if host and plan["limit"]:
        parts.append("\n".join(_describe_resources(plan, host)))
    if arguments.table:
        plan |= _plan_tables(arguments)
        parts.append("\n".join(_describe_tables(plan, arguments.copies)))
    print(json.dumps(plan) if arguments.json else "\n\n".join(parts))
    return 0
