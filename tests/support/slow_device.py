"""An emulated device, whose tensors take the path of a GPU's."""

import math
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from byteps_like.torch._transfer import dense, staging

PIECE = 64 << 10


class SlowDevice:
    """Its memory is the CPU's, and its streams are threads. Host memory starts as rubbish.

    Attributes:
        computing: The script's stream. A test can give it work, which copies must wait for.
        side: The same for the side stream.
    """

    def __init__(self):
        self.computing, self.side, self._down, self._up = (ThreadPoolExecutor(1) for _ in range(4))
        self.uploads, self.upload_seconds, self.before_download = 0, 0.001, lambda: None
        self.downloaded_bytes = self.uploaded_bytes = self.pinned_bytes = 0
        self._thread = threading.local()

    def host_tensor(self, shape, dtype):
        """Like CUDA's pinned memory, it begins at a page."""
        size = math.prod(shape) * dtype.itemsize
        pages = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8)
        start = -pages.data_ptr() % mmap.PAGESIZE
        tensor = pages[start : start + size].view(dtype).view(shape).fill_(99)
        self.pinned_bytes += tensor.nbytes
        return tensor

    @property
    def is_on_side_stream(self):
        return getattr(self._thread, "is_on_side_stream", False)

    @contextmanager
    def side_stream(self):
        before, self._thread.is_on_side_stream = self.is_on_side_stream, True
        try:
            yield
        finally:
            self._thread.is_on_side_stream = before

    new_stream = side_stream

    def mark(self):
        return (self.side if self.is_on_side_stream else self.computing).submit(int)

    def has_reached(self, event):
        return event.done()

    def download(self, host, device, after):
        def copy():
            after.result()
            self.before_download()
            with torch.inference_mode():
                host.copy_(device)
            self.downloaded_bytes += host.nbytes

        return self._down.submit(copy)

    def upload(self, device, host, after):
        def copy():
            after.result()
            time.sleep(self.upload_seconds)
            with torch.inference_mode():
                device.copy_(host)
            self.uploads += 1
            self.uploaded_bytes += host.nbytes

        return self._up.submit(copy)

    def wait(self, event, _used=None):
        event.result()

    order_after = wait

    def drain(self):
        self._up.submit(int).result()


def plug_in():
    os.environ.setdefault("BYTEPS_PINNED_MEMORY_MB", "16")
    device = SlowDevice()
    dense.COPIERS["cpu"] = lambda _: device
    staging.PIECE_BYTES = PIECE
    return device
