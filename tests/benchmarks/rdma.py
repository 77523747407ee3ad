"""The RDMA vans beside their libraries' own benchmarks. As a script, it is the guest's part."""

import json
import re
import socket
import statistics
import sys
from functools import partial
from pathlib import Path

import call_counts
import contestants
import psutil
import van_checks
from contestants import MIB, WITHOUT_CODER, one_tensor
from guest import FABRIC, PYTHON, VERBS, run_in_guest
from jobs import BPS, ROOT, Job, Process, Program, wait_until
from netlab import Cluster
from programs import build
from ranks import noise
from report import Table, time_text

SIZE = 1_000_000
TURNS = 5
KEYS_IN_CACHE = 4
VERBS_PROVIDER = FABRIC | {"FI_PROVIDER": "verbs;ofi_rxm"}


def _between_two(command, port_options, host, variables=None):
    """The client's output, from a program that is its own server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Process([*command, port_options[0], port], variables) as server:
        sockets = psutil.Process(server.popen.pid).net_connections
        wait_until(lambda: any(each.laddr.port == port for each in sockets()), 60)
        with Process([*command, port_options[1], port, host], variables) as client:
            return client.succeed()


def _ib_write_bw():
    command = ["ib_write_bw", "-d", "rxe0", "-x", 1, "-s", SIZE, "-n", 200, "-F", "--report_gbits"]
    outputs = (
        _between_two([*command, "-t", depth], ("-p", "-p"), "127.0.0.1") for depth in (8, 128)
    )
    return max(float(re.search(rf"{SIZE}\s+200\s+\S+\s+(\S+)", text)[1]) for text in outputs)


def _fi_pingpong(variables, iterations, size=SIZE):
    command = ["fi_pingpong", "-p", variables["FI_PROVIDER"], "-e", "rdm", "-S", size]
    host = variables.get("DMLC_NODE_HOST", "127.0.0.1")
    domain = {"tcp;ofi_rxm": ["-d", "lo"], "verbs;ofi_rxm": ["-d", "rxe0"], "shm": []}
    command += ["-I", iterations, *domain[variables["FI_PROVIDER"]]]
    output = _between_two(command, ("-B", "-P"), host, variables)
    return float(output.split()[-3]) * 8e-3


def _pushes(variables, iterations):
    with Job(1, 1, TOTAL_DURATION=4 * iterations, LOG_DURATION=iterations, **variables) as job:
        job.start_all(["bench", SIZE, 1, 2], launcher=[BPS]).succeed()
        return statistics.median(map(float, re.findall(r"goodput: (\S+)", job.workers[0].output)))


def _in_turns(variables, iterations, peer):
    """Gbit/s of ours and of the peer, for each turn."""
    return list(zip(*((_pushes(variables, iterations), peer()) for _ in range(TURNS)), strict=True))


def _sum_a_model(mebibytes):
    import byteps_like.numpy as bps

    layers = [noise.floats(1 << 20) for _ in range(mebibytes // 4)]
    for handle in [bps.byteps_push_pull(one, False, f"{i}") for i, one in enumerate(layers)]:
        noise.check(bps.synchronize(handle), bps.size(), bps.size())


def _counts(variables):
    """Returns a worker's and a server's counts, from a job with two of each."""
    program = Program(_sum_a_model, 256)
    with Job(2, 2, BYTEPS_LOG_LEVEL="info", **WITHOUT_CODER, **variables) as job:
        job.start_all(program.command).succeed()
        return [van_checks.statistics(role.output) for role in (job.workers[0], job.servers[0])]


def _from_guest(what):
    output = run_in_guest(
        [*PYTHON, Path(__file__).resolve(), what], 1200, PYTHONPATH=ROOT / "tests/support"
    )
    return json.loads(output.splitlines()[-1])


def _software(provider):
    return {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": provider}


def rdma_sums(options):
    table = Table("Work", "`tcp;ofi_rxm`, ms", "Our TCP van, ms", "Share", "Target")
    work, plain = one_tensor(2, 64 * MIB, 10), {"BYTEPS_ENCRYPT": 0}
    with Cluster(2) as lab:
        runs = [
            [partial(contestants.ours, lab, work, variables=plain | van)]
            for van in (_software("tcp;ofi_rxm"), {})
        ]
        (fabric,), (tcp,) = contestants.in_turns(TURNS, *runs)
    share = tcp.median / fabric.median
    cells = time_text(fabric), time_text(tcp), f"{share:.2f}", table.judge("0.85", share >= 0.85)
    table.add("64 MiB, 2 hosts, no limit", *cells)
    return table


def rdma_speed(options):
    table = Table("Van", "`bps bench`, Gbit/s", "Peer", "Peer, Gbit/s", "Share", "Target")

    def compare(label, rates, peer_name, target):
        ours, peer = (f"{statistics.median(r):.3g} ({min(r):.3g} to {max(r):.3g})" for r in rates)
        share = statistics.median(rates[0]) / statistics.median(rates[1])
        verdict = table.judge(f"{target:.0%}", share >= target)
        table.add(label, ours, f"`{peer_name}`", peer, f"{share:.0%}", verdict)

    for provider in ("tcp;ofi_rxm", "shm"):
        van = _software(provider)
        peer = partial(_fi_pingpong, van, 500, KEYS_IN_CACHE * SIZE)
        rates = _in_turns(van | {"NUM_KEY_PER_SERVER": KEYS_IN_CACHE}, 250, peer)
        compare(f"fabric, `{provider}`", rates, "fi_pingpong", 0.8)
    verbs, fabric = _from_guest("speed")
    compare("fabric, `verbs;ofi_rxm` on Soft-RoCE", fabric, "fi_pingpong", 0.8)
    compare("verbs on Soft-RoCE", verbs, "ib_write_bw", 0.85)
    return table


def rdma_work(options):
    table = Table("Van", "Role", "Posts", "Calls to post", "Completions", "Registered")
    verbs, fabric = _from_guest("work")
    for label, roles in (("verbs", verbs), ("fabric, `verbs;ofi_rxm`", fabric)):
        for role, counts in zip(("worker", "server"), roles, strict=True):
            each = [counts[name] / counts["sent"] for name in ("posts", "calls", "completions")]
            registered = f"{counts['registered_kib'] / 1024:.0f} MiB"
            table.add(label, role, *(f"{count:.2f}" for count in each), registered)
    return table


def rdma_copies(options):
    """The strict layer makes `tcp` ask for registered memory, and for polling, as EFA does."""
    strict = _software("tcp") | {"LD_PRELOAD": build("strict_fabric.so")}
    strict["STRICT_FABRIC_FREE_REGIONS"] = 1
    counter = build("call_counter.so")
    table = Table("A host's ranks", "Spares", "Tensors", "Copies", "At most", "System calls a MiB")
    rows = [(ranks, spares, False) for ranks in (1, 2, 4, 8) for spares in (0, 2)]
    for ranks, spares, is_staged in (*rows, (1, 0, True), (1, 2, True)):
        counts = call_counts.count(counter, ranks, spares, strict, is_staged)
        most = 0 if is_staged else 2 * ranks
        verdict = table.judge(str(most), counts.copies < most + 0.05)
        kind = "staged" if is_staged else "ordinary"
        table.add(
            ranks, spares, kind, f"{counts.copies:.2f}", verdict, f"{counts.system_calls:.0f}"
        )
    return table


if __name__ == "__main__":
    if sys.argv[1] == "work":
        results = [_counts(VERBS), _counts(VERBS_PROVIDER)]
    else:
        results = [_in_turns(VERBS, 1, _ib_write_bw)]
        results.append(_in_turns(VERBS_PROVIDER, 1, lambda: _fi_pingpong(VERBS_PROVIDER, 60)))
    print(json.dumps(results))
