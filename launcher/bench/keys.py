"""ps-lite's benchmark: workers push keys to servers and pull them back. Nothing is summed."""

from __future__ import annotations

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
from byteps_like._ops.operations import Kind

# The requests for each key in one iteration, by mode. Mode 0 times pushes and pulls separately.
_REQUESTS = {1: (Kind.PUT, Kind.GET), 2: (Kind.PUT,), 3: (Kind.GET,)}


class Keys:
    """One thread's keys, dealt out to the servers in turn. `owner` is unique in the job."""

    def __init__(self, owner: int, count: int, length: int, servers: int) -> None:
        self._first = owner * count
        self._servers = servers
        self.pushed = np.random.default_rng(owner).integers(0, 256, (count, length), np.uint8)
        self.pulled = ~self.pushed

    def iterate(self, *kinds: Kind) -> None:
        """Issue the requests for all keys, and then wait for them."""
        node = job.node
        values = {Kind.PUT: self.pushed, Kind.GET: self.pulled}
        requests = [
            node.request(kind, index % self._servers, self._first + index, values[kind][index])
            for index in range(len(self.pushed))
            for kind in kinds
        ]
        for request in reversed(requests):  # So that this thread wakes once, and not for each.
            request.wait()

    def timed(self, iterations: int, *kinds: Kind) -> int:
        """Return the nanoseconds of so many iterations. The data is checked afterwards, untimed."""
        if Kind.PUT in kinds:
            self.pushed += 1  # So that an old value cannot pass.
        np.invert(self.pushed, out=self.pulled)
        began = time.perf_counter_ns()
        for _ in range(iterations):
            self.iterate(*kinds)
        elapsed = time.perf_counter_ns() - began
        if Kind.GET not in kinds:
            self.iterate(Kind.GET)
        self.check()
        return elapsed

    def check(self) -> None:
        """Raise Error unless every key came back as it was pushed."""
        for index, (pushed, pulled) in enumerate(zip(self.pushed, self.pulled, strict=True)):
            if not np.array_equal(pushed, pulled):
                raise Error(
                    f"Key {self._first + index} came back from server {index % self._servers} "
                    f"with {np.count_nonzero(pushed != pulled)} wrong bytes."
                )


def _print_result(line: str) -> None:
    """Write a result to standard error, where ps-lite's benchmark writes it."""
    sys.stderr.write(line + "\n")  # In one write, so that threads' lines do not mix.


def _push_then_pull(keys: Keys, repeat: int) -> None:
    for verb, kind in (("push", Kind.PUT), ("pull", Kind.GET)):
        milliseconds = keys.timed(repeat, kind) / 1e6
        _print_result(
            f"{verb} {keys.pushed.shape[1]} bytes to each server, repeat={repeat}, "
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
            keys = Keys(basics.rank() * 1024 + thread, count, length, servers)
        except MemoryError:
            raise Error(f"{count} keys of {length} bytes do not fit in memory.") from None
        keys.iterate(Kind.PUT)
        if mode == 0:
            _push_then_pull(keys, repeat)
            return
        for done in range(0, total, log_every):
            if stop.is_set():
                return
            iterations = min(log_every, total - done)
            elapsed = keys.timed(iterations, *_REQUESTS[mode])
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
