"""Runs the program of tests/benchmarks/fabric, and reads its figures."""

import json
import os
import statistics
import subprocess
from typing import NamedTuple

from byteps_like._launcher.diagnostics.model import link_load

TIMEOUT = 1800


class Simulated(NamedTuple):
    share_of_limit: float  # Of the rate that the links would allow with no header and no delay.
    copies: float  # Of each byte of a worker's tensors.
    workers: dict  # The counts of all workers together.
    servers: dict


def simulate(program, hosts, spares=0, gbit=100, ports=1, **others):
    """main.cc explains the settings."""
    settings = {"hosts": hosts, "spares": spares, "gbit": gbit, "ports": ports} | others
    command = [program, *(f"{name}={value}" for name, value in settings.items())]
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    job = json.loads(subprocess.check_output(command, env=huge_pages, timeout=TIMEOUT))
    limit = link_load(hosts, spares // ports) * job["bytes"] * 8e-9 / (gbit * ports)
    copies = job["workers"]["copied"] / (hosts * job["bytes"] * len(job["seconds"]))
    return Simulated(
        limit / statistics.mean(job["seconds"]), copies, job["workers"], job["servers"]
    )
