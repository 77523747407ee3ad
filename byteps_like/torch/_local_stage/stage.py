"""A generation's local stage: the thread "bps-local", the host's group, and the calls in flight."""

from __future__ import annotations

import queue
import threading
import time
import weakref
from typing import Protocol

import torch

from ..._errors import ConfigError, Error
from ..._job.components import Component, Layer
from ..._job.generation import abandon
from ..._job.process_sets import ProcessSet, in_this_order
from ..._job.state import job
from ..._log import logger
from .. import _internals
from .._transfer import dense
from .._transfer.downloads import Downloads
from .groups import LIBRARIES, LocalGroup
from .layout import Layout, layout_of
from .opening import open_group
from .turns import Task, Turns
from .watch import TICK_SECONDS, Watch

_VERDICT_TICKS = 50
_JOIN_SECONDS = 10.0


class _Call(Protocol):
    def has_ended(self) -> bool: ...
    def resume(self) -> None: ...
    def submit_the_rest(self) -> None: ...


class Stage(Component):
    """What the calls of one generation share. The first call starts its threads.

    Attributes:
        calls: By their keys. Each is kept alive by whatever it waits for.
        group: The host's group, once it has passed its self-test.
        is_tried: Whether that test has ended, well or not.
    """

    layer = Layer.OPERATIONS

    def __init__(self) -> None:
        generation = job.generation
        self.node, self._choice = generation.node, generation.settings.local_stage
        self._library = LIBRARIES[generation.local_stage]
        self._rank, self._hosts = job.position.rank, self.node.ranks_by_host
        self._host = in_this_order(next(host for host in self._hosts if self._rank in host))
        self._layouts: weakref.WeakKeyDictionary[ProcessSet, Layout | None]
        self._layouts = weakref.WeakKeyDictionary()
        self._avoids_scripts_nccl = generation.local_stage == "nccl" and self._choice == "auto"
        self._has_met_scripts_nccl = False

        self.calls: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
        self.group: LocalGroup | None = None
        self._device: torch.device | None = None
        self.is_tried = False

        # Unlike Queue, this may be used by a signal handler that has interrupted its use.
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.post = self._tasks.put
        self.turns = Turns(self._host, self.post)
        self.watch = Watch(generation)
        self._thread: threading.Thread | None = None
        self._start_once = threading.Lock()

    def start(self) -> None:
        """Start the threads, unless they run."""
        if self._start_once.acquire(blocking=False):
            self.watch.start(lambda: self.post(self._end_calls), self._close_group)
            self._thread = threading.Thread(target=self._run, name="bps-local", daemon=True)
            self._thread.start()

    def layout_of(self, ranks: ProcessSet) -> Layout | None:
        if ranks not in self._layouts:
            self._layouts[ranks] = layout_of(ranks.ranks, self._hosts, self._rank)
        return self._layouts[ranks]

    def is_on(self) -> bool:
        """Whether this host takes tensors, or has yet to try."""
        # Two communicators whose calls have no common order can deadlock on the GPUs.
        if self._avoids_scripts_nccl and _internals.has_nccl_group():
            if not self._has_met_scripts_nccl:
                self._has_met_scripts_nccl = True
                self._say_why_off("the script has a process group on NCCL")
            return False
        return not self.is_tried or self.group is not None

    def takes(self, tensor: torch.Tensor) -> bool:
        """Whether this rank can put the tensor through the stage."""
        is_elsewhere = self._device not in (None, tensor.device)
        return self._library.takes(tensor) and not is_elsewhere and self.is_on()

    def open_for(self, tensor: torch.Tensor) -> None:
        """In a turn, make the group on the tensor's device, unless that has been tried."""
        if self.is_tried:
            return
        group = open_group(self._library, self._host, tensor.device, dense.streams_of(tensor))
        if not isinstance(group, str):
            self.group, self._device = group, tensor.device
        elif self._choice == "auto":
            self._say_why_off(group)
        else:
            raise ConfigError(f"BYTEPS_LOCAL_STAGE is {self._choice}, but {group}.")
        self.is_tried = True

    def _say_why_off(self, reason: str) -> None:
        if self._host.rank() == 0:
            logger.warning(f"The local stage is off, because {reason}.")

    def end_job(self, error: Exception) -> Error:
        """Have the job fail, since the host's ranks are out of step now. Return the cause.

        A library only sees that a connection has broken. The core gets time to name the lost rank.
        """
        patience = 0 if isinstance(error, Error) else _VERDICT_TICKS
        while True:
            try:
                self.node.check_open()
            except Error as failure:
                return error if isinstance(error, Error) else failure
            if patience == 0:
                abandon(self.node, error)
            patience -= 1
            time.sleep(TICK_SECONDS)

    def flush(self) -> None:
        for call in self._calls_in_flight():
            call.submit_the_rest()
        job.component(Downloads).flush()

    def finish(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self.flush()
            self.watch.finish()

    def close(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self.post(self._end_calls)
            self.post(None)
            self.watch.finish()
            self._thread.join(_JOIN_SECONDS)
            self._close_group()

    def _run(self) -> None:
        with torch.inference_mode():
            while (task := self._tasks.get()) is not None:
                task()
                del task  # It would keep its call's tensors until the next comes.

    def _calls_in_flight(self) -> list[_Call]:
        calls = [reference() for reference in self.calls.valuerefs()]
        return [call for call in calls if call is not None and not call.has_ended()]

    def _end_calls(self) -> None:
        """The generation is over, so no step of a call needs to wait for anything."""
        for call in self._calls_in_flight():
            while not call.has_ended():
                call.resume()

    def _close_group(self) -> None:
        if self.group is not None:
            self.group.close()
