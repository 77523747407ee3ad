"""Follows a script that fills each `grad` itself, with what torch.autograd.grad() has returned.

Nothing says when the script has finished. But to go on, as with clipping, it must read a gradient
that it has filled. That is when the gradients are averaged.

A script that accumulates also reads each gradient, but only once after each torch.autograd.grad(),
before it adds to that gradient. Such a read starts no average.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..._errors import UsageError
from . import access_hooks
from .gradient import Gradient
from .snapshot import Snapshot, checksum


class ManualGradients:
    """What the script has assigned, from a step's first torch.autograd.grad() until the step.

    Attributes:
        read: The gradients that the script has read. An access hook fired before each later change.
        checksums_of_averages: For each gradient that has been averaged, that of the result.
    """

    def __init__(self) -> None:
        self.read: set[Gradient] = set()
        self._latest: dict[Gradient, Snapshot] = {}
        self._filled_earlier: set[Gradient] = set()  # Before the latest torch.autograd.grad().
        self._unfilled: list[Gradient] = []  # Those that are not in `_filled_earlier`.
        self._found_empty: set[Gradient] = set()
        self.checksums_of_averages: dict[Gradient, int] = {}

    def note_new_values(self, gradients: Iterable[Gradient]) -> None:
        """Note that torch.autograd.grad() is returning."""
        with access_hooks.suspended():
            for gradient in gradients:
                if gradient in self._latest and self._is_filled(gradient):
                    self._filled_earlier.add(gradient)
                self._latest[gradient] = Snapshot(gradient.tensor, by_value=True)
        self._unfilled = [one for one in self._latest if one not in self._filled_earlier]

    def _is_filled(self, gradient: Gradient) -> bool:
        """Whether it has changed since the latest torch.autograd.grad() or average, not to zero."""
        tensor, latest = gradient.tensor, self._latest.get(gradient, Snapshot(None))
        return not latest.describes(tensor) and checksum(tensor) != 0

    def needs_average(self, gradient: Gradient) -> bool:
        """Note that the script reads this gradient, and return whether to average first."""
        if gradient.tensor is None:
            self._found_empty.add(gradient)
            return False
        self.read.add(gradient)
        if gradient in self._filled_earlier and any(map(self._is_filled, self._unfilled)):
            return True  # The latest values were for other parameters, so this one is complete.
        return self._is_filled(gradient)

    def lacking(self) -> list[Gradient]:
        """The gradients that the script has seen to be None, and has left so."""
        return [gradient for gradient in self._found_empty if gradient.tensor is None]

    def note_averages(self, averaged: Iterable[Gradient]) -> None:
        """Note that these gradients have just been averaged."""
        for gradient in averaged:
            self._latest[gradient] = Snapshot(gradient.tensor, by_value=True)
            self.checksums_of_averages[gradient] = self._latest[gradient].mark
        self._filled_earlier.clear()
        self._found_empty.clear()


def check_none_was_missed(lacking: Iterable[Gradient]) -> None:
    """Raise UsageError if the average has filled a gradient that the script has skipped as None.

    A clipping on this rank would leave that gradient out.
    """
    for gradient in lacking:
        if gradient.tensor is not None:
            raise UsageError(
                f'"{gradient.name}" was None when the script read it, but other ranks had a '
                "gradient for it. Call the optimizer's synchronize() on every rank after you "
                "have assigned the gradients, and before you read them."
            )
