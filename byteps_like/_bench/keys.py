"""ps-lite's benchmark: workers push keys to servers and pull them back. Nothing is summed."""

from __future__ import annotations

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import numpy as np

from .. import _basics
from .._errors import Error
from .._operations import Kind
from .._settings import read_variable, whole_number

_ROUND = {1: (Kind.PUT, Kind.GET), 2: (Kind.PUT,), 3: (Kind.GET,)}


class Keys:
    """One thread's keys, dealt out to the servers in turn."""

    def __init__(self, owner: int, count: int, length: int, servers: int) -> None:
        self._first = owner * count
        self._servers = servers
        self.pushed = np.random.default_rng(owner).integers(0, 256, (count, length), np.uint8)
        self.pulled = ~self.pushed

    def round(self, *kinds: Kind) -> None:
        """Issue the requests for all keys, then wait."""
        node = _basics.node()
        values = {Kind.PUT: self.pushed, Kind.GET: self.pulled}
        requests = [
            node.request(kind, index % self._servers, self._first + index, values[kind][index])
            for index in range(len(self.pushed))
            for kind in kinds
        ]
        for request in reversed(requests):  # So that this thread wakes once, and not for each.
            request.wait()

    def timed(self, rounds: int, *kinds: Kind) -> int:
        """Nanoseconds for that many rounds. The data is checked afterwards, off the clock."""
        if Kind.PUT in kinds:
            self.pushed += 1  # So that an old value cannot pass.
        np.invert(self.pushed, out=self.pulled)
        began = time.perf_counter_ns()
        for _ in range(rounds):
            self.round(*kinds)
        elapsed = time.perf_counter_ns() - began
        if Kind.GET not in kinds:
            self.round(Kind.GET)
        self.check()
        return elapsed

    def check(self) -> None:
        for index, (pushed, pulled) in enumerate(zip(self.pushed, self.pulled, strict=True)):
            if not np.array_equal(pushed, pulled):
                raise Error(
                    f"Key {self._first + index} came back from server {index % self._servers} "
                    f"with {np.count_nonzero(pushed != pulled)} wrong bytes."
                )


def _log(line: str) -> None:
    sys.stderr.write(line + "\n")  # In one write, so that threads' lines do not mix.


def _push_then_pull(keys: Keys, repeat: int) -> None:
    for verb, kind in (("push", Kind.PUT), ("pull", Kind.GET)):
        milliseconds = keys.timed(repeat, kind) / 1e6
        _log(
            f"{verb} {keys.pushed.shape[1]} bytes to each server, repeat={repeat}, "
            f"total_time={milliseconds:.3f}ms"
        )


def run(length: int, repeat: int, mode: int, servers: int) -> None:
    def variable(name: str, default: int, highest: int) -> int:
        return read_variable(os.environ, name, whole_number(1, highest), default)

    count = servers * (variable("NUM_KEY_PER_SERVER", 40, 1 << 20) if mode else 1)
    log_every = variable("LOG_DURATION", 10, 1 << 62)
    total = variable("TOTAL_DURATION", 2_000_000_000, 1 << 62)
    threads = variable("BENCHMARK_NTHREAD", 1, 1024)
    stop = Event()

    def work(thread: int) -> None:
        try:
            keys = Keys(_basics.rank() * 1024 + thread, count, length, servers)
        except MemoryError:
            raise Error(f"{count} keys of {length} bytes do not fit in memory.") from None
        keys.round(Kind.PUT)
        if mode == 0:
            _push_then_pull(keys, repeat)
            return
        for done in range(0, total, log_every):
            if stop.is_set():
                return
            rounds = min(log_every, total - done)
            elapsed = keys.timed(rounds, *_ROUND[mode])
            # As in ps-lite, a push with its pull counts once, and "ns" are microseconds.
            _log(
                f"[{thread}]\tApplication goodput: {8 * length * count * rounds / elapsed:.6g} "
                f"Gbps.\tAvg latency = {elapsed / rounds / count / 1000:.6g} ns per key"
            )

    with ThreadPoolExecutor(threads) as pool, _basics.joined():
        try:
            for done in as_completed([pool.submit(work, thread) for thread in range(threads)]):
                done.result()
        finally:
            stop.set()
