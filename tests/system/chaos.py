"""Runs one elastic job on six hosts, and kills or starts a role every few seconds.

It needs root. The job has a table, a compressor with state, the lossless code, encryption, commits
on disk and a local stage. The exit status is 1 if the job hangs, fails or gets a wrong result, or
if a process that is never killed keeps growing.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "support"))

import faults
import mixed_training_torch
import numpy as np
from mixed_training import COMMIT_EVERY
from mixes import VANS, Mix
from netlab import Cluster
from strikes import Strikes

RANKS = [2, 1, 1]
# The first worker and the first server are never killed, so that a leak would show in them.
SPARED = (0, 3)
HANG_SECONDS = 60
MAX_GROWTH_MIB = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--van", choices=["tcp", "fabric-tcp"], default="tcp")
    options = parser.parse_args()
    mix, chance = Mix(local_stage="gloo"), random.Random(options.seed)
    variables = {"BYTEPS_MIN_RANKS": 1, **mix.variables, **VANS[options.van]}
    with Cluster(6, 300) as lab, faults.Training(3, 3, lab, **variables) as job:
        job.begin(RANKS, mixed_training_torch.train, mix).wait_for_steps(2 * COMMIT_EVERY)
        strikes, memory = Strikes(job, options.seed, SPARED), []
        watched = [strikes.roles[host].family()[-1] for host in SPARED]
        end = time.monotonic() + 60 * options.minutes
        while time.monotonic() < end:
            steps = len(job.step_times())
            strikes.strike_at_random()
            time.sleep(chance.uniform(2, 5))
            job.wait_until(lambda steps=steps: len(job.step_times()) > steps, HANG_SECONDS)
            memory.append([process.memory_info().rss / 2**20 for process in watched])
        pause = max(np.diff(job.step_times()))
        steps = strikes.finish(HANG_SECONDS)
    quarter = len(memory) // 4
    second, last = (
        [statistics.median(readings) for readings in zip(*part, strict=True)]
        for part in (memory[quarter : 2 * quarter], memory[-quarter:])
    )
    print(f"{dict(strikes.done)}\n{steps} steps. The longest pause was {pause:.2f} s.")
    for role, before, after in zip(("worker", "server"), second, last, strict=True):
        print(
            f"The spared {role}: {before:.0f} MiB in the second quarter, {after:.0f} in the last."
        )
    return int(max(np.subtract(last, second)) > MAX_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
