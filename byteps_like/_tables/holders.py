"""The processes that can hold rows in this generation, and the rank's client of them.

The scheduler sends every rank the same news of these processes, in the same order. So a count of
news items stands for one list of them, on every rank.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

from .._job.components import Component, Layer
from .._job.state import job
from .._native import core
from .._text import printable


class Holder(NamedTuple):
    """One thread that holds shards. It keeps this name through all generations."""

    process: str
    thread: int


class Process(NamedTuple):
    """A server or a rank that has holders."""

    host: str
    id: str
    threads: int
    is_server: bool = True
    is_leaving: bool = False


class Holders(Component):
    """One generation's holders. Get it from `holders()`.

    Attributes:
        client: The core's client.
        news_count: How many news items this object has taken in.
        numbers: The number by which the client knows each holder that is not lost.
    """

    layer = Layer.OPERATIONS
    client: core.TableClient

    def __init__(self) -> None:
        self.news_count = -1
        self.numbers: dict[Holder, int] = {}
        self._news: list[core.HolderNews] = []
        self._names: list[str] = []  # By number.
        self._lock = threading.RLock()

    def refresh(self) -> None:
        """Take in the latest news. The first call waits until the job's holders have started."""
        if self.news_count >= 0 and self.news_count == self.client.news_count:
            return
        with self._lock:
            if self.news_count < 0:
                self.client = core.TableClient(job.node, job.generation.settings.stall_timeout)
            news = self.client.news()
            # A server that was lost before it had any holder thread may come back.
            lost = {item.process for item in news if item.is_lost and item.threads}
            every = {
                Holder(item.process, thread): printable(item.name)
                for item in news
                for thread in range(item.threads)
            }
            # A copy may have become a primary, whose new requests must not pass its late ones.
            self.client.hurry()
            self.numbers = {one: n for n, one in enumerate(every) if one.process not in lost}
            self._names, self._news, self.news_count = list(every.values()), news, len(news)

    def name_of(self, number: int) -> str:
        """Such as "server 2 (host7, 198.18.0.8)"."""
        return self._names[number]

    def _latest(self, news_count: int) -> list[core.HolderNews]:
        """Each process's last item among so many."""
        return list({item.process: item for item in self._news[:news_count]}.values())

    def lost_names(self) -> list[str]:
        return [printable(item.name) for item in self._latest(self.news_count) if item.is_lost]

    def processes(self, news_count: int) -> list[Process]:
        """The processes that were there after so many news items."""
        return sorted(
            Process(item.host, item.process, item.threads, item.is_server, item.is_leaving)
            for item in self._latest(news_count)
            if not item.is_lost
        )


def holders() -> Holders:
    """This generation's holders, with the latest news."""
    found = job.generation.component(Holders)
    found.refresh()
    return found
