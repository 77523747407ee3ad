"""The sections on tables."""

import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import contestants
import faults
import jobs
import numpy as np
import psutil
import table_jobs
from contestants import Work
from netlab import Cluster
from report import Comparisons, Table, time_text

import byteps_like.numpy as bps
from byteps_like._tables.registry import drain

ROWS = 41_000, 128, 1_000_000  # A rank's distinct rows in a step, their width, and the table's.
KILLS = 100


def _work(hosts, task, case, script="rank_tables.py", iterations=3):
    return Work(hosts, (case,), (iterations,), task=task, warm_up=1, script=script)


def table_steps(options):
    table = Comparisons()
    for hosts, target in ((4, 2.2), (8, 4)):
        work = _work(hosts, "embedding", ROWS, iterations=3 if hosts == 4 else 2)
        with Cluster(2 * hosts, 1000) as lab:
            peers = [partial(contestants.gloo_once, lab, work, name) for name in ("cubic", "bbr")]
            ours, peer = contestants.in_turns(
                1, [partial(contestants.ours, lab, work, hosts)], peers
            )
        table.compare(f"41,000 Zipf rows, n=k={hosts}", ours, "DDP on Gloo", peer, target)

    os.environ["TORCHREC"] = str(options.torchrec)
    work = _work(4, "dlrm", (2048, 64))
    with Cluster(4, 1000) as lab:
        peers = [
            partial(contestants.gloo_once, lab, work, "cubic", sharding=sharding)
            for sharding in ("planned", "table_wise", "mixed")
        ]
        ours, peer = contestants.in_turns(2, [partial(contestants.ours, lab, work)], peers)
    table.compare("DLRM, 26 tables, n=4, k=0", ours, "TorchRec on Gloo", peer, 1.5)

    work = _work(2, "pulls_and_pushes", ROWS, "rank_rows.py", iterations=10)
    with Cluster(4) as lab:
        peers = [partial(contestants.ps_lite, lab, work, 2, threads) for threads in (1, 2)]
        ours, peer = contestants.in_turns(2, [partial(contestants.ours, lab, work, 2)], peers)
    table.compare("Pulls and pushes, n=k=2, no limit", ours, "MXNet's dist_sync", peer, 3)
    return table


def _ids(law, step):
    """A rank's distinct ids of a step. With "Zipf", the r-th row's chance goes as 1 / r."""
    count, _, table_rows = ROWS
    keys = np.random.default_rng([bps.rank(), step]).exponential(size=table_rows)
    return np.argpartition(keys * (np.arange(1, table_rows + 1) if law == "Zipf" else 1), count)[
        :count
    ]


def time_prefetches(law):
    """Returns the seconds of a lookup, and of a step: without a lookup, with one, and prefetched.

    The computing is a sleep, since the cores are shared. Every step pushes its gradients.
    """
    table, steps = bps.Table("rows", ROWS[1]), 10
    batches, gradients = [_ids(law, step) for step in range(steps)], np.ones(ROWS[:2], np.float32)

    def run(compute, looks_up, prefetches=False, pushes=True):
        times = []
        for ids, following in zip(batches, batches[1:] + batches[:1], strict=True):
            times.append(time.perf_counter())
            table.pull(ids if looks_up else ids[:1024])  # These too wait for every shard's step.
            if prefetches:
                table.prefetch(following)
            time.sleep(compute)
            if pushes:
                table.push(ids, gradients)
                table.step()
        drain()
        bps.barrier()
        return median(np.diff(times)[1:])

    run(0, True)
    lookup = float(bps.allreduce(np.float64(run(0, True, pushes=False))))
    return lookup, run(lookup, False), run(lookup, True), run(lookup, True, prefetches=True)


def table_prefetch(options):
    table = Table(
        "Ids",
        "A lookup, ms",
        "A step without one, ms",
        "With one",
        "With a prefetched one",
        "The wait for that, of a lookup (under 20%)",
    )
    for law in ("uniform", "Zipf"):
        with Cluster(8, 1000) as lab:
            results = jobs.run(time_prefetches, law, ranks=[1] * 4, servers=4, lab=lab)
        lookup, without, plain, prefetched = np.max(results, axis=0)
        share = (prefetched - without) / lookup
        times = (f"{1000 * seconds:.0f}" for seconds in (lookup, without, plain, prefetched))
        table.add(law, *times, table.judge(f"{share:.0%}", share < 0.2))
    return table


def grow_a_table(server_file):
    """Grows a table by steps, and measures at 5 and at 50 million rows."""
    server = psutil.Process(int(server_file.read_text()))
    table, count = bps.Table("rows", 64, "sgd"), 50_000
    gradients, random = np.ones((count, 64), np.float32), np.random.default_rng(0)
    table.pull(np.arange(count))
    empty, rows, results = server.memory_info().rss, 0, []

    def step(ids, pulls=True, pushes=True):
        began = time.perf_counter()
        if pulls:
            table.pull(ids)
        if pushes:
            table.push(ids, gradients)
            table.step()
            table.pull(ids[:256])
        return time.perf_counter() - began

    def repeated(**what):
        """Returns the median time of a step, and the rows for each second of the server's CPU."""
        batches = [random.choice(rows, count, replace=False) for _ in range(100)]
        before = sum(server.cpu_times()[:2])
        seconds = median(step(ids, **what) for ids in batches)
        return seconds, 100 * count / (sum(server.cpu_times()[:2]) - before)

    for size in (5_000_000, 50_000_000):
        growing = [
            step(np.arange(first, first + count), False) for first in range(rows, size, count)
        ]
        rows = len(table)
        results.append(
            {
                "rows": rows,
                "pause": max(growing[1:]) - median(growing),
                "overhead": (server.memory_info().rss - empty) / rows - 256,
                "pulled": repeated(pushes=False)[1],
                "updated": repeated(pulls=False)[1],
                "step": repeated()[0],
                "worker": jobs.mebibytes("VmRSS"),
            }
        )
    return results


def table_server(options):
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(2) as lab,
        jobs.Job(1, 1, lab, BYTEPS_FORCE_DISTRIBUTED=1, BYTEPS_SERVER_ENGINE_THREAD=1) as job,
    ):
        program = jobs.Program(grow_a_table, Path(folder, "pid"))
        job.start("scheduler")
        Path(folder, "pid").write_text(str(job.start("server", host=1).popen.pid))
        job.start("worker", program.command)
        job.succeed(contestants.RUN_TIMEOUT)
    ((small, large),) = program.results()
    table = Table("What", "5 million rows", "50 million rows", "Target")

    def add(label, key, text, target, is_met):
        table.add(label, text(small[key]), text(large[key]), table.judge(target, is_met))

    for key in ("pulled", "updated"):
        is_met = min(small[key], large[key]) >= 3e6
        add(
            f"Million rows {key} in a second of the server's CPU",
            key,
            lambda n: f"{n / 1e6:.1f}",
            "3",
            is_met,
        )
    add(
        "The server's bytes a row, beyond its values",
        "overhead",
        "{:.0f}".format,
        "32",
        max(small["overhead"], large["overhead"]) <= 32,
    )
    milliseconds = lambda seconds: f"{1000 * seconds:.0f}"  # noqa: E731
    add(
        "A step on 50,000 rows, ms",
        "step",
        milliseconds,
        "within 20%",
        large["step"] <= 1.2 * small["step"],
    )
    add(
        "The longest pause while growing, ms",
        "pause",
        milliseconds,
        "100",
        max(small["pause"], large["pause"]) <= 0.1,
    )
    add(
        "The worker's memory, MiB",
        "worker",
        "{:.0f}".format,
        "no growth",
        large["worker"] <= small["worker"] + 16,
    )
    return table


def train_for_a_kill(directory):
    tables = table_jobs.some_tables()
    for step in range(60):
        for one in tables:
            table_jobs.take_step(one, step, count=20_000, among=200_000)
        faults.log_step(directory)
    return table_jobs.bits_of(*tables)


def _run_with_a_kill(lab, chance):
    """Returns the bits, and the time from the 10th step to the last. None kills no server."""
    with faults.Training(2, 3, lab) as job:
        job.begin(1, train_for_a_kill).wait_until(lambda: len(job.step_times()) >= 10)
        if chance is not None:
            job.lost.append(chance.choice(job.servers))
            time.sleep(chance.uniform(0, 20 * median(np.diff(job.step_times()))))
            job.lost[0].popen.kill()
        (bits,) = set(job.finish())
        assert job.count(table_jobs.RESTORED) == len(job.lost)
        times = job.step_times()
    return bits, times[-1] - times[9]


def table_losses(options):
    with Cluster(5, 1000) as lab:
        bits, usual = zip(*(_run_with_a_kill(lab, None) for _ in range(5)), strict=True)
        runs = [_run_with_a_kill(lab, random.Random(seed)) for seed in range(KILLS)]
    same = sum({found} == set(bits) for found, _ in runs)
    lost = [seconds - median(usual) for _, seconds in runs]
    table = Table("Runs", "With the undisturbed bits", "Time lost, s", "In the worst run (under 1)")
    worst = table.judge(f"{max(lost):.2f}", max(lost) < 1)
    table.add(KILLS, table.judge(str(same), same == KILLS), f"{median(lost):.2f}", worst)
    return table


def time_checkpoints(folder):
    """Returns the checkpoint's bytes, and the seconds of three saves and of three loads."""
    table, ids = bps.Table("rows", 64, "adagrad"), np.arange(100_000)
    for step in range(5):
        table.push(ids + 100_000 * (step * bps.size() + bps.rank()), np.ones((100_000, 64)))
        table.step()
    drain()
    times = []
    for action in [bps.save_tables] * 3 + [bps.load_tables] * 3:
        bps.barrier()
        began = time.perf_counter()
        action(folder)
        times.append(time.perf_counter() - began)
    return sum(file.stat().st_size for file in Path(folder).glob("*/*")), times[:3], times[3:]


def _disk_rate(folder):
    data, began = os.urandom(16 << 20), time.perf_counter()
    for number in range(32):
        with open(Path(folder, f"probe{number}"), "wb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
    return 32 * len(data) / (time.perf_counter() - began)


def table_checkpoints(options):
    table = Table("The folder is", "Call", "Time, ms", "MB/s", "Of the limit (70%)")
    with tempfile.TemporaryDirectory() as shared, Cluster(4, 1000) as lab:
        disk, link = _disk_rate(shared), contestants.iperf3(lab)
        for where, folder, links in (("shared", shared, 2), ("only on rank 0", "own", 1)):
            size, *times = jobs.run(time_checkpoints, folder, ranks=[1, 1], servers=2, lab=lab)[0]
            for call, seconds in zip(("`save_tables`", "`load_tables`"), times, strict=True):
                rate = size / median(seconds)
                share = rate / min(disk, links * link)
                cells = time_text(contestants.Timing(seconds, 0)), f"{rate / 1e6:.0f}"
                table.add(where, call, *cells, table.judge(f"{share:.0%}", share >= 0.7))
    return table
