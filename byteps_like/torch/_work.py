"""An operation in flight, as torch.distributed wants it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import StallError
from .._operations import Operation
from . import _cuda

# A future's callbacks run where it is completed, and may wait for other futures. Threads are made
# only when all others are busy.
_completers = ThreadPoolExecutor(64, "bps-future")


class Work(dist.Work):
    """`finish` gets the operation's results, once, and must leave them in `outputs`."""

    def __init__(
        self,
        on_finished: Callable[[Work], Any],
        operation: Operation,
        outputs: Sequence[torch.Tensor],
        finish: Callable[[list[Any]], None] = lambda _: None,
    ) -> None:
        super().__init__()
        self._on_finished = on_finished
        self._operation, self._outputs = operation, list(outputs)
        self._finish: Callable[[list[Any]], None] | None = finish
        self._gpus = list({tensor.device for tensor in outputs if tensor.is_cuda})
        self._finished_at: list[Any] = []
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        if seconds and not all(pending.wait_for(seconds) for pending in self._operation.pendings):
            raise StallError(f"The operation has not ended after {seconds:g} s. It goes on.")
        with self._lock:
            try:
                results = self._operation.wait()
            finally:
                if self._operation.poll():
                    self._on_finished(self)
            if self._finish is not None:
                with torch.no_grad():
                    self._finish(results)
                self._finish = None
                self._finished_at = [_cuda.copier_for(gpu).mark() for gpu in self._gpus]
        for gpu, event in zip(self._gpus, self._finished_at, strict=True):
            _cuda.copier_for(gpu).order_after(event)
        return True

    def is_completed(self) -> bool:
        if not self._operation.poll():
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self._operation.poll() and self.exception() is None

    def exception(self) -> Any:
        try:
            if self._operation.poll():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            ended: torch.futures.Future[Any] = torch.futures.Future(devices=self._gpus)  # type: ignore[arg-type]
            # Only an error that a callback raises is one to C++. DDP crashes on set_exception().
            self._future = ended.then(lambda _: self.result())
            self._operation.when_ended(lambda: _complete(ended))
        return self._future


def _complete(future: torch.futures.Future[Any]) -> None:
    try:
        _completers.submit(future.set_result, None)
    except RuntimeError:  # Python is exiting.
        future.set_result(None)
