"""Runs a job with all features on Soft-RoCE, in which roles are killed and replaced.

python tests/system/rdma/together.py verbs verbs-fabric

The job is NumPy's, so it has no local stage. Each takes minutes in the emulated machine.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "support"))

import guest
import jobs
import mixed_training
from forked import ForkedRole
from mixes import Mix
from strikes import SCHEDULER, outlive_strikes

GUEST_SECONDS = 1800


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vans", nargs="+", choices=guest.VANS)
    parser.add_argument("--in-guest", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for van in options.vans:
        if options.in_guest:
            jobs.Job.role_class = ForkedRole
            variables = {"BYTEPS_MIN_RANKS": 1, **guest.VANS[van]}
            first = SCHEDULER, 0, 2  # Then come the first worker and the first server.
            outlive_strikes(0, mixed_training.train, Mix(), [1, 1], 2, first, **variables)
        else:
            command = [*guest.PYTHON, Path(__file__).resolve(), "--in-guest", van]
            print(guest.run_in_guest(command, GUEST_SECONDS), f"{van}: the job went on", flush=True)


if __name__ == "__main__":
    main()
