"""The sections that run jobs on the simulated fabric, whose program is in the folder fabric."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor

from programs import build
from report import Table
from simulated_fabric import simulate

# Each has a rate, a delay one way, and whether its queues are like EFA's.
LINKS = (100, 5, 0), (100, 75, 0), (400, 5, 0), (400, 75, 0), (400, 75, 1)
# A run with 128 hosts takes minutes, so those have only the hardest link.
HARDEST_LINK = LINKS[3]


def simulated_links(options):
    program = build("fabric")

    def share(hosts, spares, gbit, delay_us, efa):
        return simulate(program, hosts, spares, gbit, delay_us=delay_us, efa=efa).share_of_limit

    headings = [f"{gbit} Gbit/s, {delay} µs{', as EFA' * efa}" for gbit, delay, efa in LINKS]
    table = Table("Hosts + spares", *headings)

    def cell(result):
        return table.judge(f"{result:.1%}", result >= 0.9)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for hosts, spares in ((2, 0), (2, 2), (8, 0), (8, 8), (32, 0), (32, 32)):
            runs = [pool.submit(share, hosts, spares, *link) for link in LINKS]
            table.add(f"{hosts} + {spares}", *(cell(run.result()) for run in runs))
    for spares in (0, 128):  # One at a time, since each takes over 10 GB of memory.
        hardest = cell(share(128, spares, *HARDEST_LINK))
        table.add(f"128 + {spares}", *(hardest if link == HARDEST_LINK else "" for link in LINKS))
    return table


def simulated_ports(options):
    program = build("fabric")
    headings = "A worker's ports", "Its I/O threads", "Servers", "Share of the limit"
    table = Table(*headings, "Farthest port from the mean", "At most")
    for ports, threads in ((4, 3), (4, 8), (8, 3), (8, 8)):
        job = simulate(program, 4, 4 * ports, ports=ports, threads=threads)
        farthest = job.workers["imbalance"]
        cells = f"{job.share_of_limit:.0%}", f"{farthest:.1%}", table.judge("10%", farthest <= 0.1)
        table.add(ports, threads, 4 * ports, *cells)
    return table


def chunk_cost(options):
    """All hosts share one core's caches here, so a larger job costs more than it would."""
    program = build("fabric")
    table = Table("Hosts + spares", "Role", "Packets", "CPU time, µs", "Under")
    for hosts, spares in ((2, 0), (2, 2), (8, 8)):
        jobs = [simulate(program, hosts, spares, 400, steps=3) for _ in range(5)]
        for role in ("worker", "server")[: 2 if spares else 1]:
            counts = [getattr(job, f"{role}s") for job in jobs]
            times = [1e6 * each["cpu_seconds"] / each["writes"] for each in counts]
            time = statistics.median(times)
            table.add(
                f"{hosts} + {spares}",
                role,
                f"{counts[0]['packets'] / counts[0]['writes']:.1f}",
                f"{time:.1f} ({min(times):.1f} to {max(times):.1f})",
                table.judge("3", time < 3),
            )
    return table
