"""In an agent: runs a worker or a server, and passes on what it writes and how it fares."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from byteps_like import ConfigError

from ..children import Ending, Task
from ..processes import Watch, supervise
from ..ranks import as_arguments, job_environment, rank_tasks
from .line import Line, Message
from .recordings import Sender
from .ssh import module_arguments

_CHUNK_BYTES = 1 << 16
# Beyond this, writers wait until the launcher has caught up, as in any pipeline.
_MOST_UNREAD_CHUNKS = 32
_LAST_CHUNKS = 17  # More than a pipe holds. A daemon that a rank has left behind may write on.


class Role:
    def __init__(self, line: Line, order: Message) -> None:
        self._line, self._order = line, order
        self._pipes: dict[int, tuple[str, str]] = {}  # The label, and "stdout" or "stderr".
        self._unread = 0
        self._backlog: list[Message] = []
        self._progress: Message = {}
        self._is_abandoned = False

    def run(self, backlog: list[Message]) -> None:
        self._backlog = backlog
        folder = self._order["recordings"]
        recordings = Sender(Path(folder)) if folder else None
        with ExitStack() as stack:
            try:
                tasks = [self._with_pipes(task, stack) for task in self._tasks()]
                ending = supervise(tasks, self._order["min_ranks"], self._tell_job, self._attend)
            except ConfigError as error:
                ending = Ending(1, f"On {socket.gethostname()}: {error}")
            for descriptor in self._pipes:
                for _ in range(_LAST_CHUNKS):
                    self._forward(descriptor)
        if recordings is not None:
            recordings.send(self._line)
        self._line.send("ended", ending=ending)

    def _tasks(self) -> list[Task]:
        order, host = self._order, socket.gethostname()
        try:
            os.chdir(order["directory"])
        except OSError as error:
            if order["command"]:
                raise ConfigError(
                    f"Cannot enter {order['directory']}: {error.strerror}. Start `bps run` in a "
                    "directory that every worker has."
                ) from None
        environ = job_environment(os.environ) | order["environment"]
        labels = order["labels"]
        if not order["command"]:
            command = [sys.executable, *module_arguments("byteps_like.server")]
            return [Task(f"{labels[0]} on {host}", command, environ, label=labels[0])]
        if order["place"] is None:  # The command starts this host's ranks itself.
            command = as_arguments(order["command"])
            return [Task(f"{labels[0]} on {host}", command, environ, label=labels[0])]
        tasks = rank_tasks(order["command"], len(labels), environ, tuple(order["place"]))
        return [
            task._replace(name=f"Rank {label} on {host}", label=label)
            for task, label in zip(tasks, labels, strict=True)
        ]

    def _with_pipes(self, task: Task, stack: ExitStack) -> Task:
        writers = []
        for stream in ("stdout", "stderr"):
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            stack.callback(os.close, writer)
            os.set_blocking(reader, False)
            self._pipes[reader] = task.label, stream
            writers.append(writer)
        return task._replace(output=(writers[0], writers[1]))

    def _forward(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            label, stream = self._pipes[descriptor]
            self._line.send("output", os.read(descriptor, _CHUNK_BYTES), label=label, stream=stream)
            self._unread += 1

    def _tell_job(self, ending: Ending) -> None:
        self._line.send("failing", ending=ending)

    def _attend(self, watch: Watch, descriptors: Sequence[int], seconds: float) -> None:
        if (progress := watch.progress()._asdict()) != self._progress:
            self._progress = progress
            self._line.send("progress", progress=progress)
        may_forward = self._unread < _MOST_UNREAD_CHUNKS or self._line.is_cut
        wanted = [*descriptors, *(self._pipes if may_forward else ())]
        messages, ready = self._line.wait(seconds, wanted)
        for descriptor in ready & self._pipes.keys():
            self._forward(descriptor)
        messages, self._backlog = self._backlog + messages, []
        for message in messages:
            self._obey(watch, message)
        if self._line.is_cut and not self._is_abandoned:
            self._is_abandoned = True
            watch.send(signal.SIGCONT)
            watch.terminate()

    def _obey(self, watch: Watch, message: Message) -> None:
        if message["kind"] == "read":
            self._unread -= 1
        elif message["kind"] == "abort":
            watch.abort()
        elif message["kind"] == "signal":
            watch.on_signal(message["number"])
        elif message["kind"] == "pause":
            self._line.is_paused = watch.is_paused = message["on"]
            watch.send(signal.SIGSTOP if message["on"] else signal.SIGCONT)
