"""Runs a worker or a server inside an agent, and forwards its output and its state."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from byteps_like import ConfigError, Error
from byteps_like._host import network

from ..local.command_lines import as_arguments, module_arguments
from ..local.log_files import LogFiles
from ..local.process import ExitResult, Task
from ..local.ranks import WorkerPosition, job_environment, rank_tasks
from ..local.supervisor import Supervisor, supervise
from .channel import HEARTBEAT_SECONDS, AgentChannel
from .delivery import Message
from .recordings import Sender

_BLOCK_BYTES = 1 << 16
# With so many blocks of output unacknowledged, the ranks' writes wait, as in any pipeline.
_MAX_UNREAD_BLOCKS = 32
# How often each pipe is read after the end. That empties it, but stops short of following a daemon
# that a rank has left behind.
_LAST_BLOCKS = 17


class RoleSpec(NamedTuple):
    """What an agent is to run: the fields of the launcher's "run" message.

    Attributes:
        command: A worker's command. It is empty for a server.
        environment: The variables to set, on top of the agent's own.
        directory: The working directory.
        recordings: The folder of the job's recordings, if it records.
        labels: The prefix for the output of each process.
        first_rank: The rank of the first process. None for a server, or a command that runs once.
        job_size: The number of ranks in the job.
        min_ranks: 1 if the worker goes on after some of its ranks have failed, and else 0.
        orphans_folder: Where the output goes if the launcher is lost. None if the role ends then.
    """

    command: list[str]
    environment: dict[str, str]
    directory: str
    recordings: str | None
    labels: list[str]
    first_rank: int | None
    job_size: int
    min_ranks: int
    orphans_folder: str | None


class RoleRunner:
    """Supervises one role's processes for the launcher, and obeys the launcher's messages."""

    def __init__(self, channel: AgentChannel, spec: RoleSpec) -> None:
        self._channel, self._spec = channel, spec
        self._pipes: dict[int, tuple[str, str]] = {}  # Each pipe's label, and "stdout" or "stderr".
        self._unread = 0  # The blocks of output that the launcher has yet to acknowledge.
        self._backlog: list[Message] = []
        self._progress: Message = {}  # What the launcher was told last.
        self._is_orphaned = False
        self._files: LogFiles | None = None  # They take the output once the launcher is lost.

    def run(self, backlog: list[Message]) -> None:
        """Run the role to its end. `backlog` has the messages that came right after "run"."""
        self._backlog = backlog
        folder = self._spec.recordings
        recordings = Sender(Path(folder)) if folder else None
        with ExitStack() as stack:
            try:
                result = self._supervise(stack)
            except Error as error:
                result = ExitResult(1, f"On {socket.gethostname()}: {error}")
            for descriptor in self._pipes:
                for _ in range(_LAST_BLOCKS):
                    self._forward(descriptor)
        if recordings is not None:
            recordings.send(self._channel)
        self._channel.send("ended", result=result._asdict())
        # The launcher dismisses the agent when it has read everything.
        while not self._channel.is_closed:
            self._channel.wait(HEARTBEAT_SECONDS)
        self._turn_to_files()
        self._note_in_files(result.message if result.status else "This host's part has ended well.")

    @network.explaining_descriptor_limit("The agent")
    def _supervise(self, stack: ExitStack) -> ExitResult:
        tasks = [self._with_pipes(task, stack) for task in self._tasks()]
        return supervise(tasks, self._spec.min_ranks, self._tell_job, self._wait)

    def _tasks(self) -> list[Task]:
        spec, host = self._spec, socket.gethostname()
        try:
            os.chdir(spec.directory)
        except OSError as error:
            if spec.command:  # A server can run anywhere.
                raise ConfigError(
                    f"Cannot enter {spec.directory}: {error.strerror}. Start `bps run` in a "
                    "directory that every worker has."
                ) from None
        environ = job_environment(os.environ) | spec.environment
        labels = spec.labels
        if spec.first_rank is None:  # A server, or a command that starts this host's ranks itself.
            server = [sys.executable, *module_arguments("byteps_like.server")]
            command = as_arguments(spec.command) if spec.command else server
            return [Task(f"{labels[0]} on {host}", command, environ, label=labels[0])]
        position = WorkerPosition(spec.first_rank, spec.job_size)
        tasks = rank_tasks(spec.command, len(labels), environ, position)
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
            data = os.read(descriptor, _BLOCK_BYTES)
            if self._files is not None:
                self._files.write(label, stream, data)
            self._channel.send("output", data, label=label, stream=stream)
            self._unread += 1

    def _note_in_files(self, text: str) -> None:
        if self._files is not None:
            for label in self._spec.labels:
                self._files.write(label, "stderr", os.fsencode(f"bps: {text}\n"))

    def _tell_job(self, result: ExitResult) -> None:
        self._channel.send("failing", result=result._asdict())

    def _wait(self, supervisor: Supervisor, descriptors: Sequence[int], seconds: float) -> None:
        """Wait for the supervisor. Meanwhile report progress, forward output and obey messages."""
        if (progress := supervisor.progress()._asdict()) != self._progress:
            self._progress = progress
            self._channel.send("progress", progress=progress)
        may_forward = self._unread < _MAX_UNREAD_BLOCKS or self._channel.is_closed
        wanted = [*descriptors, *(self._pipes if may_forward else ())]
        messages, ready = self._channel.wait(seconds, wanted)
        messages, self._backlog = self._backlog + messages, []
        for message in messages:
            self._obey(supervisor, message)
        if self._channel.is_closed and not self._is_orphaned:
            self._is_orphaned = True
            self._do_without_launcher(supervisor)
        for descriptor in ready & self._pipes.keys():
            self._forward(descriptor)

    def _do_without_launcher(self, supervisor: Supervisor) -> None:
        """Go on if this role is part of a running elastic job, and end it otherwise."""
        supervisor.is_paused = False
        supervisor.send_signal(signal.SIGCONT)
        # A server that stands by begins no generation, and ends when its scheduler does.
        is_in_job = supervisor.progress().has_begun or not self._spec.command
        if is_in_job:
            self._turn_to_files()
        if self._files is None:
            supervisor.terminate()

    def _turn_to_files(self) -> None:
        """In an elastic job whose launcher is lost, keep the output on this host from now on."""
        if self._files or self._spec.orphans_folder is None or self._channel.is_dismissed:
            return
        self._files = LogFiles(Path(self._spec.orphans_folder), appends=True)
        for message, data in self._channel.undelivered():
            if message["kind"] == "output":
                self._files.write(message["label"], message["stream"], data)
        self._note_in_files("The launcher is lost, so the output comes here.")

    def _obey(self, supervisor: Supervisor, message: Message) -> None:
        if message["kind"] == "read":
            self._unread -= 1
        elif message["kind"] == "abort":
            supervisor.abort()
        elif message["kind"] == "signal":
            supervisor.send_signal(message["number"])
        elif message["kind"] == "stop":
            supervisor.ask_to_stop(message["number"])
        elif message["kind"] == "kill":
            supervisor.kill()
        elif message["kind"] == "pause":
            self._channel.is_paused = supervisor.is_paused = message["on"]
            supervisor.send_signal(signal.SIGSTOP if message["on"] else signal.SIGCONT)
