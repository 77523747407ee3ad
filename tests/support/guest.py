"""The guest: an emulated machine with Soft-RoCE devices, in which tests run the RDMA vans."""

import sys

from jobs import ROOT, Process

ADDRESSES = {"rxe0": "198.18.0.1", "rxe1": "198.18.0.2"}
# The variables of a job on each van.
VERBS = {"DMLC_ENABLE_RDMA": 1, "DMLC_NODE_HOST": ADDRESSES["rxe0"]}
FABRIC = VERBS | {"DMLC_ENABLE_RDMA": "fabric", "FI_UNIVERSE_SIZE": 16}
VANS = {"verbs": VERBS, "verbs-fabric": FABRIC}
# Without -B the interpreter would write its caches through the slow shared folder.
PYTHON = [sys.executable, "-B"]
# How much longer than the guest's own timeout a test waits for the emulator to exit.
EXIT_SECONDS = 120


def in_guest(seconds, devices=1):
    """Returns a function like `jobs.Process`, which boots a guest and runs the command there.

    The guest has `devices` Soft-RoCE devices, and is switched off after `seconds`.
    """
    settings = {"SOFTROCE_TIMEOUT": seconds, "SOFTROCE_DEVICES": devices, "SOFTROCE_MEM": "3G"}
    # Other tests would starve the guest. So it gets a high priority, and only one processor:
    # with two, one would spin while it waits for the other.
    settings["SOFTROCE_CPUS"] = 1
    emulator = ["nice", "-n", -10, ROOT / "tests/support/softroce-vm"]
    return lambda command, variables: Process([*emulator, *command], settings | variables)


def run_in_guest(command, seconds, devices=1, **variables):
    """Runs a command that must succeed in a guest, and returns its output."""
    with in_guest(seconds, devices)(command, variables) as machine:
        return machine.succeed(seconds + EXIT_SECONDS)
