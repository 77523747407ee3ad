"""Runs jobs on an RDMA van, and in each kills a server at a random moment. All must go on.

python tests/system/rdma/killed_servers.py --jobs 200 tcp shm verbs verbs-fabric

The last two run on Soft-RoCE, in the emulated machine. The exit status is 1 if any job has failed.
"""

import argparse
import random
import signal
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "support"))

import faults
import guest
import mixes
from forked import ForkedRole

ON_THIS_MACHINE = {provider: mixes.VANS[f"fabric-{provider}"] for provider in ("tcp", "shm")}
GUEST_SECONDS_FOR_A_JOB = 60


class ForkedTraining(faults.Training):
    role_class = ForkedRole


def outlive_a_server(seed, variables):
    """The moment lies anywhere in a step. No timeout may be what ends the server's links."""
    chance = random.Random(seed)
    with ForkedTraining(2, 2, BYTEPS_TIMEOUT=3600, **variables) as job:
        job.begin(waits=False).wait_for_steps(2)
        earlier, later = job.step_times()[-2:]
        time.sleep(chance.uniform(0, later - earlier))
        server = chance.choice(job.servers)
        job.lose(server, signal.SIGKILL)
        job.finish()
    assert not list(Path("/dev/shm").glob(f"{server.popen.pid}:*")), "its files are left behind"


def failures_among(seeds, variables):
    failures = 0
    for seed in seeds:
        try:
            outlive_a_server(seed, variables)
        except (AssertionError, TimeoutError):
            failures += 1
            print(f"seed {seed}:\n{traceback.format_exc()}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vans", nargs="+", choices=[*ON_THIS_MACHINE, *guest.VANS])
    parser.add_argument("--jobs", type=int, default=200, help="for each van [200]")
    parser.add_argument("--in-guest", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    has_failed = False
    for van in options.vans:
        if van in ON_THIS_MACHINE or options.in_guest:
            failures = failures_among(range(options.jobs), (ON_THIS_MACHINE | guest.VANS)[van])
            print(f"{van}: {options.jobs - failures} of {options.jobs} jobs went on", flush=True)
            has_failed |= failures != 0
            continue
        seconds = GUEST_SECONDS_FOR_A_JOB * (options.jobs + 1)
        command = [*guest.PYTHON, Path(__file__).resolve(), "--in-guest", "--jobs", options.jobs]
        with guest.in_guest(seconds)([*command, van], {}) as machine:
            has_failed |= machine.wait(seconds + guest.EXIT_SECONDS) != 0
            print(machine.output, end="", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
