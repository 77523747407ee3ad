"""The pinned memory of a rank: one allocation, of which each tensor in flight borrows a block.

A tensor that finds no room gets ordinary memory. Its copies are slower, but nothing waits for room.
Ranks may submit in different orders, so such a wait could be a deadlock.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import NamedTuple

import torch

from ..._config.settings import setting
from ..._job.components import Component
from ..._native import core
from .copier import Copier, Event

_ALIGNMENT = 512


class Block:
    """Host memory for one tensor. It is free again once this object is gone and its copies end.

    Attributes:
        last_copies: The event of the latest copy in each direction.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.last_copies: dict[str, Event] = {}


class _Returned(NamedTuple):
    start: int
    copier: Copier
    last_copies: dict[str, Event]


class PinnedPool(Component):
    """Lends blocks of its memory, which it allocates for the first. Any thread may use it."""

    def __init__(self) -> None:
        # PyTorch would round any other size up to a power of two.
        self._size: int = 1 << 20 << setting("pinned_memory_mb").bit_length() - 1
        self._memory: torch.Tensor | None = None
        self._lent: dict[int, int] = {}  # The end of each block, by its start.
        self._returned: deque[_Returned] = deque()  # A finalizer adds to it, without the lock.
        self._is_known_to_node = False
        self._lock = threading.RLock()

    def open(self) -> None:
        self._is_known_to_node = False

    def lend(self, copier: Copier, like: torch.Tensor) -> Block:
        """A block whose tensor has this shape and type."""
        with self._lock:
            self._take_back()
            start = self._first_gap(like.nbytes) if like.nbytes else None
            if start is None:
                return Block(torch.empty(like.shape, dtype=like.dtype, device="cpu"))
            if self._memory is None:
                self._memory = copier.host_tensor([self._size], torch.uint8)
            end = self._lent[start] = start + like.nbytes
            block = Block(self._memory[start:end].view(like.dtype).view(like.shape))
        weakref.finalize(block, self._returned.append, _Returned(start, copier, block.last_copies))
        return block

    def show_to(self, node: core.Node) -> None:
        """Let the generation's node know the memory, so that an RDMA van need not copy from it.

        The node keeps every array that it is given, so it gets only one.
        """
        with self._lock:
            if self._memory is not None and not self._is_known_to_node:
                node.keep_tensors_in(self._memory.numpy())
                self._is_known_to_node = True

    def _take_back(self) -> None:
        for _ in range(len(self._returned)):
            start, copier, last_copies = returned = self._returned.popleft()
            if all(map(copier.has_reached, last_copies.values())):
                del self._lent[start]
            else:
                self._returned.append(returned)

    def _first_gap(self, size: int) -> int | None:
        free = 0
        for start, end in sorted(self._lent.items()):
            if start - free >= size:
                return free
            free = end + -end % _ALIGNMENT
        return free if self._size - free >= size else None
