"""Runs a command in an emulated machine with Soft-RoCE devices."""

import sys

from jobs import ROOT, Process

ADDRESSES = {"rxe0": "198.18.0.1", "rxe1": "198.18.0.2"}
# The variables of a job on each van.
VERBS = {"DMLC_ENABLE_RDMA": 1, "DMLC_NODE_HOST": ADDRESSES["rxe0"]}
FABRIC = VERBS | {"DMLC_ENABLE_RDMA": "fabric", "FI_UNIVERSE_SIZE": 16}
# The interpreter would otherwise write its caches through the slow shared folder.
PYTHON = [sys.executable, "-B"]


def run_in_guest(command, seconds, devices=1, **variables):
    """Returns the output of a command that must succeed."""
    settings = {"SOFTROCE_TIMEOUT": seconds, "SOFTROCE_DEVICES": devices, "SOFTROCE_MEM": "3G"}
    # Tests beside it would starve the guest. Of two processors, one then spins for the other.
    command = ["nice", "-n", -10, ROOT / "tests/softroce-vm", *command]
    with Process(command, {"SOFTROCE_CPUS": 1} | settings | variables) as machine:
        return machine.succeed(seconds + 120)
