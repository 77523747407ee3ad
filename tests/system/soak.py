"""Runs many jobs on netlab, each with one random fault at a random moment. Needs root.

Each job has a random van and a random mix of features. The exit status is 1 if any job hangs, gets
a wrong result, ends in the wrong way, or leaves anything.
"""

import argparse
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "support"))

import faults
import mixed_training
import mixed_training_torch
import mixes
import psutil
from netlab import Cluster

TIMEOUT, START_TIMEOUT = 4, 12
TORCH_START_TIMEOUT = 40  # The ranks first import PyTorch, beside the other jobs.
HANG_SECONDS = 90
SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "interrupted": signal.SIGINT}
GOES_ON = "The job goes on with"
SILENCING = ["unplugged", "deaf", "mute"]
PASSING = ["reset", "outage"]  # After these, every role must go on.


class Trial(NamedTuple):
    seed: int
    ranks: list[int]
    servers: int
    threads: int
    is_elastic: bool
    victim: str
    host: int  # The victim's. Each role has a host of its own, and the scheduler has the last.
    # But if the victim is the first host, the scheduler shares that with a worker.
    fault: str
    moment: str
    delay: float
    van: str
    mix: mixes.Mix


def draw(seed):
    chance = random.Random(seed)
    ranks = [chance.choice([1, 1, 2]) for _ in range(chance.choice([2, 2, 3]))]
    victim = chance.choice(["rank", "server", "scheduler"] * 3 + ["launcher", "first host"])
    servers = chance.randint(victim == "server", 2)
    host = {
        "server": len(ranks) + chance.randrange(servers or 1),
        "scheduler": len(ranks) + servers,
        "first host": 0,
    }.get(victim, chance.randrange(len(ranks)))
    choices = {
        "launcher": ["killed", "interrupted"],
        "first host": ["killed", "unplugged", *PASSING],
    }.get(victim, ["killed", "killed", "frozen", "interrupted", *SILENCING, *PASSING * 2])
    fault = chance.choice(choices)
    moment = chance.choice(["start", "training", "training", "training", "end"])
    delay = chance.random() * {"start": 2, "training": 0.7, "end": 0.15}[moment]
    threads = chance.randint(1, 2)
    is_elastic = chance.random() < (0.8 if victim == "first host" else 0.3)
    van = chance.choice(["tcp", "tcp", "fabric-tcp"])  # libfabric's shm does not cross hosts.
    mix = mixes.draw(chance, torch_share=0.2)
    return Trial(
        seed, ranks, servers, threads, is_elastic, victim, host, fault, moment, delay, van, mix
    )


def strike(trial, lab, role):
    others = [host for host in range(lab.hosts) if host != trial.host]
    chance = random.Random(trial.seed)
    if trial.fault == "reset":
        for _ in range(chance.randint(1, 5)):
            lab.reset_connections(trial.host)
            time.sleep(chance.random() * 0.3)
    elif trial.fault == "outage":
        lab.unplug(trial.host)
        time.sleep(chance.random() * 0.85 * TIMEOUT)
        lab.plug(trial.host)
    elif trial.fault == "unplugged":
        lab.unplug(trial.host)
    elif trial.fault in ("deaf", "mute"):
        for other in others:
            lab.cut(*((other, trial.host) if trial.fault == "deaf" else (trial.host, other)))
    elif trial.victim == "first host":
        lab.kill_all(trial.host)
    elif trial.victim != "rank":
        role.popen.send_signal(SIGNALS[trial.fault])
    else:
        with suppress(psutil.Error):  # It may have ended.
            launcher = psutil.Process(role.popen.pid)  # At first this process is netlab's shell.
            while launcher.name() != "bpslaunch" or not (children := launcher.children()):
                if role.popen.poll() is not None:
                    return
                time.sleep(0.01)
            children[-1].send_signal(SIGNALS[trial.fault])


def can_go_on(trial):
    if trial.victim == "scheduler" or trial.fault in PASSING:
        return True
    if trial.victim == "server":
        return trial.servers > 1 or not trial.mix.has_table  # One server has the only copy.
    if not trial.is_elastic or trial.fault not in SILENCING:
        return trial.is_elastic
    # The ranks of a silent host may be going on. A tie is won by the scheduler's side.
    silent, heard = trial.ranks[trial.host], sum(trial.ranks) - trial.ranks[trial.host]
    return heard > silent or (heard == silent and trial.victim != "first host")


def judge(trial, lab, job, victims):
    """Returns what became of the job, or raises an AssertionError if that outcome is wrong."""
    others = [role for role in job.roles if role not in victims]
    if can_go_on(trial) and trial.moment != "end":
        wanted = len(job.step_times()) + 10
        faults.wait_until(
            lambda: len(job.step_times()) >= wanted or others[0].popen.poll() is not None,
            HANG_SECONDS,
        )
        (job.directory / "stop").touch()
    statuses = {bool(role.wait(HANG_SECONDS)) for role in others}
    (job.directory / "stop").touch()  # A victim with most of the ranks goes on by itself.
    for victim in victims:
        if trial.victim != "rank":
            victim.popen.send_signal(signal.SIGCONT)
        victim.wait(HANG_SECONDS)
    assert not job.count("AssertionError"), "a wrong sum, or another check of a rank's"
    going_on = [any(GOES_ON in role.output for role in part) for part in (others, victims)]
    assert trial.fault not in SILENCING or not all(going_on), "two parts of the job went on"
    if trial.fault in PASSING:
        assert not job.count(faults.TAKEN_OVER) and not job.count(GOES_ON), "a loss"
    if trial.moment == "training" or trial.fault in PASSING:
        assert statuses == {not can_go_on(trial)}, "it went on or stopped when it should not"
    names = rf"host{trial.host}\b|{re.escape(lab.address(trial.host))}\b"
    names += "|Missing: " * (trial.moment == "start")
    for role in others:
        if role.popen.returncode:
            assert re.search(names, role.output.splitlines()[-1]), "the cause is not named"
    faults.wait_until(lambda: not any(map(lab.leftovers, range(lab.hosts))), 5)
    return "stopped and named the cause" if True in statuses else "went on to its end"


def run(trial):
    workers = len(trial.ranks)
    variables = {
        "BYTEPS_TIMEOUT": TIMEOUT,
        "BYTEPS_START_TIMEOUT": TORCH_START_TIMEOUT if trial.mix.local_stage else START_TIMEOUT,
        "BYTEPS_IO_THREADS": trial.threads,
        "BYTEPS_SERVER_ENGINE_THREAD": trial.threads,
        "BYTEPS_MIN_RANKS": 1 if trial.is_elastic else None,
        "BYTEPS_JOB_TOKEN": trial.seed,
        **mixes.VANS[trial.van],
        **trial.mix.variables,
    }
    with Cluster(workers + trial.servers + 1, 300) as lab:
        last = 0 if trial.victim == "first host" else lab.hosts - 1
        variables["DMLC_PS_ROOT_URI"] = lab.address(last)
        with faults.Training(workers, trial.servers, lab, **variables) as job:
            job.scheduler_host = last
            train = (mixed_training_torch if trial.mix.local_stage else mixed_training).train
            try:
                job.begin(trial.ranks, train, trial.mix, waits=trial.moment != "start")
                if trial.moment == "end":
                    (job.directory / "stop").touch()
                    faults.wait_until((job.directory / "ending").exists, HANG_SECONDS)
                time.sleep(trial.delay)
                victim = [*job.workers, *job.servers, job.scheduler][trial.host]
                strike(trial, lab, victim)
                victims = [victim, *[job.scheduler] * (trial.victim == "first host")]
                return judge(trial, lab, job, [] if trial.fault in PASSING else victims)
            except AssertionError as error:
                outputs = (f"--- status {r.popen.poll()}\n{r.output[-1500:]}" for r in job.roles)
                print(trial, str(error)[:300], *outputs, sep="\n", flush=True)
                return "FAILED"


def shared_memory():
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()
    return {*segments, *Path("/dev/shm").iterdir()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--at-once", type=int, default=3)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Roles must not ignore SIGINT.
    trials = [draw(seed) for seed in range(options.seed, options.seed + options.jobs)]
    before = shared_memory()
    with ProcessPoolExecutor(options.at_once) as pool:
        outcomes = list(pool.map(run, trials))
    for field in ("victim", "fault", "moment", "is_elastic", "van"):
        print(f"{field}: {dict(Counter(getattr(trial, field) for trial in trials))}")
    for field in mixes.Mix._fields:
        print(f"{field}: {dict(Counter(getattr(trial.mix, field) for trial in trials))}")
    left = shared_memory() - before
    print(f"outcome: {dict(Counter(outcomes))}\nshared memory left: {len(left)}")
    return int("FAILED" in outcomes or bool(left))


if __name__ == "__main__":
    sys.exit(main())
