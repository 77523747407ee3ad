"""ps-lite's benchmark: workers push keys to servers and pull them back. Nothing is summed."""

from __future__ import annotations

import enum
import os
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import numpy as np

from byteps_like._config.settings import read_variable, whole_number
from byteps_like._errors import Error
from byteps_like._job import basics
from byteps_like._job.state import job
from byteps_like._native import core
from byteps_like._tables.holders import Process, holders
from byteps_like._tables.options import Options
from byteps_like._tables.stored import Request, StoredTable


class Work(enum.Flag):
    """What one iteration does with each key."""

    PUSH = enum.auto()
    PULL = enum.auto()


# By the number of the mode. Mode 0 times pushes and pulls separately.
_MODES = {1: Work.PUSH | Work.PULL, 2: Work.PUSH, 3: Work.PULL}


class Keys:
    """One thread's keys, equally many on each server. `owner` is unique in the job.

    Each server has a table of bytes, without copies. A long key is several of its rows.
    """

    def __init__(self, owner: int, count: int, length: int, servers: list[Process]) -> None:
        rows = -(-length // core.MAX_ROW_BYTES)
        width, rows = -(-length // rows), rows * count // len(servers)
        self.length = length
        self.pushed = np.random.default_rng(owner).integers(
            0, 256, (len(servers), rows, width), np.uint8
        )
        self.pulled = ~self.pushed
        self._batch = core.IdBatch(np.arange(owner * rows, (owner + 1) * rows))
        self._tables = []
        for server in servers:
            options = Options(f"bps bench {server.id}", width, "uint8", copies=1)
            self._tables.append(StoredTable(options, ends_with_generation=True))
            self._tables[-1].place([server])

    def iterate(self, work: Work) -> None:
        """Issue the requests for all keys, and then wait for them."""
        calls = [
            table.start(
                Request.ASSIGN if Work.PUSH in work else Request.PULL,
                table.routes().primaries,
                detail=int(work == Work.PUSH | Work.PULL),  # The reply then has the stored rows.
                batch=self._batch,
                rows=pushed if Work.PUSH in work else None,
                output=pulled if Work.PULL in work else None,
            )
            for table, pushed, pulled in zip(self._tables, self.pushed, self.pulled, strict=True)
        ]
        for table, call in zip(self._tables, calls, strict=True):
            if not table.wait(call):
                table.routes()  # It stops the job, and names the lost server.

    def timed(self, iterations: int, work: Work) -> int:
        """Return the nanoseconds of so many iterations. The data is checked afterwards, untimed."""
        if Work.PUSH in work:
            self.pushed += 1  # So that an old value cannot pass.
        np.invert(self.pushed, out=self.pulled)
        began = time.perf_counter_ns()
        for _ in range(iterations):
            self.iterate(work)
        elapsed = time.perf_counter_ns() - began
        if Work.PULL not in work:
            self.iterate(Work.PULL)
        self.check()
        return elapsed

    def check(self) -> None:
        """Raise Error unless every key came back as it was pushed."""
        for table, pushed, pulled in zip(self._tables, self.pushed, self.pulled, strict=True):
            if not np.array_equal(pushed, pulled):
                server = holders().name_of(table.routes().by_shard[0][0])
                wrong = np.count_nonzero(pushed != pulled)
                raise Error(f"The keys came back from {server} with {wrong} wrong bytes.")


def _servers() -> list[Process]:
    """The job's servers, as every worker has first heard of them."""
    known = holders()
    return known.processes(known.client.first_news_count)[: job.generation.settings.servers]


def _print_result(line: str) -> None:
    """Write a result to standard error, where ps-lite's benchmark writes it."""
    sys.stderr.write(line + "\n")  # In one write, so that threads' lines do not mix.


def _push_then_pull(keys: Keys, repeat: int) -> None:
    for verb, work in (("push", Work.PUSH), ("pull", Work.PULL)):
        milliseconds = keys.timed(repeat, work) / 1e6
        _print_result(
            f"{verb} {keys.length} bytes to each server, repeat={repeat}, "
            f"total_time={milliseconds:.3f}ms"
        )


def run(length: int, repeat: int, mode: int, servers: int, overrides: Mapping[str, str]) -> None:
    """Be one worker, with keys of `length` bytes. `overrides` replace environment variables."""

    def variable(name: str, default: int, highest: int) -> int:
        return read_variable(os.environ, name, whole_number(1, highest), default)

    count = servers * (variable("NUM_KEY_PER_SERVER", 40, 1 << 20) if mode else 1)
    log_every = variable("LOG_DURATION", 10, 1 << 62)
    total = variable("TOTAL_DURATION", 2_000_000_000, 1 << 62)
    threads = variable("BENCHMARK_NTHREAD", 1, 1024)
    stop = Event()

    def work(thread: int) -> None:
        try:
            keys = Keys(basics.rank() * 1024 + thread, count, length, _servers())
        except MemoryError:
            raise Error(f"{count} keys of {length} bytes do not fit in memory.") from None
        keys.iterate(Work.PUSH)
        if mode == 0:
            _push_then_pull(keys, repeat)
            return
        for done in range(0, total, log_every):
            if stop.is_set():
                return
            iterations = min(log_every, total - done)
            elapsed = keys.timed(iterations, _MODES[mode])
            # As in ps-lite, a push with its pull counts once, and "ns" are microseconds.
            _print_result(
                f"[{thread}]\tApplication goodput: {8 * length * count * iterations / elapsed:.6g} "
                f"Gbps.\tAvg latency = {elapsed / iterations / count / 1000:.6g} ns per key"
            )

    with ThreadPoolExecutor(threads) as pool, job.entered(overrides):
        try:
            for done in as_completed([pool.submit(work, thread) for thread in range(threads)]):
                done.result()
        finally:
            stop.set()
