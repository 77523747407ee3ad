"""Checks of whole jobs that every RDMA van must pass. Each takes the variables that pick a van.

Constant tensors are float64, which the lossless code leaves alone, so that their chunks stay large.
"""

import hashlib
import multiprocessing
import os
import re
import signal
import sys
import time
from pathlib import Path

import faults
import jobs
import numpy as np
from jobs import INIT, Job, Program, all_fail_with
from table_jobs import train_tables

import byteps_like.numpy as bps
from byteps_like._job.state import job as own_job

# These are longer than any test waits, so a role that stops has not merely run out of time.
NO_TIMEOUTS = {"BYTEPS_TIMEOUT": 3600, "BYTEPS_START_TIMEOUT": 3600}
STATISTICS = re.compile(
    r"sent (?P<sent>\d+) chunks and received (?P<received>\d+), with (?P<posts>\d+) posts in "
    r"(?P<calls>\d+) calls, (?P<completions>\d+) completions, (?P<copies>\d+) copies and "
    r"(?P<registered_kib>\d+) KiB"
)


def statistics(output):
    """Returns the counts that a role logs at its end, summed over its I/O threads."""
    threads = [match.groupdict() for match in STATISTICS.finditer(output)]
    assert threads, output
    return {name: sum(int(thread[name]) for thread in threads) for name in threads[0]}


def train():
    """Trains tensors from one number to 4 MB, and returns a hash of the weights' bits."""
    random = np.random.default_rng(bps.rank())
    weights = [random.random(size, np.float32) for size in (1, 2036, 2037, 70_001, 1_000_003)]
    weights.append(random.random(50_000).astype(np.float16))
    goals = [weight.copy() for weight in weights]
    for _ in range(3):
        gradients = [weight - goal / 3 for weight, goal in zip(weights, goals, strict=True)]
        handles = [bps.byteps_push_pull(g, name=f"layer{i}") for i, g in enumerate(gradients)]
        for weight, handle in zip(weights, handles, strict=True):
            weight -= bps.synchronize(handle)
    counts = bps.push_pull(np.arange(300_000) * (bps.rank() + 1), average=False, name="counts")
    assert (counts == np.arange(300_000) * sum(range(bps.size() + 1))).all()
    return hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()


def train_and_send_less():
    """Like `train`, with sparse chunks, rows, fragments, asynchronous weights and tables too."""
    random = np.random.default_rng(bps.rank())
    patchy = np.repeat(random.random(400, np.float32) * (random.random(400) < 0.1), 500)
    results = [bps.push_pull(patchy, name="patchy")]
    results += bps.push_pull_rows(random.integers(5000, size=900), random.random((900, 8)), 5000)
    dense = random.random(150_000, np.float32)
    results.append(bps.push_pull(dense, name="topk", compression=bps.Compression.topk(0.5)))
    results.append(np.zeros(50_000))
    bps.AsyncWeights({"shared": results[-1]}).add({"shared": np.arange(50_000)})
    bps.finish_async()
    digest = hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
    return train(), (digest, train_tables(steps=3))


def trained_bits(ranks, servers, **variables):
    return jobs.run(train_and_send_less, ranks=ranks, servers=servers, **variables)


def fork_while_summing():
    tensor = np.full(1_000_000, bps.rank() + 1.0)
    for step in range(2):
        handle = bps.byteps_push_pull(tensor, name="in flight during the fork")
        with multiprocessing.get_context("fork").Pool(2) as loaders:
            assert loaders.map(abs, [-step, -5]) == [step, 5]
            assert (bps.synchronize(handle) == 1.5).all()
    if (child := os.fork()) == 0:
        sys.exit(0)  # With every exit handler and destructor.
    assert os.waitpid(child, 0)[1] == 0
    assert (bps.push_pull(tensor, name="afterwards") == 1.5).all()


def check_forks(**variables):
    """A rank may fork without the libraries' fork variables, which `Process` never passes on."""
    jobs.run(fork_while_summing, ranks=[1, 1], **variables)


def sum_until(fate):
    """Sums for ever. In the fourth step rank 1 sends itself the signal `fate`, if it is set."""
    tensor = np.ones(250_000)
    for step in range(10**9):
        handle = bps.byteps_push_pull(tensor, name="layer.weight")
        if step == 3:
            print("running", flush=True)
            if bps.rank() == 1 and fate:
                os.kill(os.getpid(), fate)
        assert (bps.synchronize(handle) == 1).all()


def check_a_killed_peer(**variables):
    program = Program(sum_until, signal.SIGKILL)
    with Job(2, 1, **NO_TIMEOUTS, **variables) as job:
        job.start_all(program.command).workers[1].wait_for_output("running")
        all_fail_with(job.roles[:-1], "worker rank 1 (", "is gone")
        assert "byteps_like.PeerLostError" in job.workers[0].output


def check_a_frozen_peer(timeout=8, **variables):
    program = Program(sum_until, signal.SIGSTOP)
    with Job(2, 1, BYTEPS_TIMEOUT=timeout, **variables) as job:
        job.start_all(program.command).workers[1].wait_for_output("running")
        all_fail_with(job.roles[:-1], "worker rank 1 (")


def check_lost_servers(timeout=8, **variables):
    """One server is killed and replaced. The other freezes until the job has dropped it."""
    variables |= {"BYTEPS_TIMEOUT": timeout, "BYTEPS_JOB_TOKEN": "secret"}
    with faults.Training(2, 2, **variables) as job:
        killed, frozen = job.begin().servers
        job.lose(killed, signal.SIGKILL)
        job.replace()
        job.lose(frozen, signal.SIGSTOP)
        frozen.popen.send_signal(signal.SIGCONT)
        all_fail_with([frozen], "The job has dropped it")
        job.finish()


def sum_a_model(megabytes):
    """Sums a model of that size, and returns the KiB of memory that the kernel sees pinned."""
    layers = [np.ones(1 << 19) for _ in range(megabytes // 4)]
    handles = [bps.byteps_push_pull(layer, False, f"{i}") for i, layer in enumerate(layers)]
    assert all((bps.synchronize(handle) == bps.size()).all() for handle in handles)
    return int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def sum_in_lasting_memory():
    """Sums a tensor that lies where the van may register it, as a GPU's staged tensors do."""
    memory = np.ones(1 << 20)
    own_job.node.keep_tensors_in(memory)
    tensor = memory[1024:-1024]
    for _ in range(3):
        bps.synchronize(bps.byteps_push_pull(tensor, False, "staged"))
    assert (tensor == bps.size() ** 3).all()


def idle_share():
    """Returns the share of one core that this rank uses while the job is idle."""
    bps.push_pull(np.ones(1_000_000), name="x")
    time.sleep(1)
    before = time.process_time()
    time.sleep(3)
    return (time.process_time() - before) / 3


def check_refused(*texts, prefix=(), seconds=30, **variables):
    """Checks that every role stops by itself, and that its message has all the texts."""
    with Job(2, 1, **NO_TIMEOUTS, **variables) as job:
        job.start_all(INIT, launcher=(*prefix, jobs.BPSLAUNCH))
        all_fail_with(job.roles, *texts, seconds=seconds)
