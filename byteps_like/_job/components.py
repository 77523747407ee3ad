"""How the layers above keep state in a job, and hear of the job's changes.

A layer subclasses `Component`, and asks for its one instance:

    job.component(Averagers)              # lives as long as the process
    job.generation.component(Completions)  # is dropped when the generation ends

So no module needs a global that somebody must remember to reset.
"""

from __future__ import annotations

import enum
from typing import Any, ClassVar, TypeVar


class Layer(enum.IntEnum):
    """The order in which components hear of a change: each before those that it relies on."""

    PLUGIN = 0
    TRAINING = 1
    OPERATIONS = 2
    JOB = 3


class Component:
    """State that a job owns. A subclass takes no arguments, and overrides the methods it needs.

    `finish` and `close` may run in a signal handler, so they must not wait without a bound for a
    lock that the interrupted thread could hold.
    """

    layer: ClassVar[Layer] = Layer.PLUGIN

    def open(self) -> None:
        """Take part in the generation that the rank has just entered, of this job or a new one."""

    def settle(self) -> None:
        """Before a commit, wait for work that the script takes for done, and raise its failure."""

    def flush(self) -> None:
        """Submit every call that the script has made so far. This precedes `join()`."""

    def rejoin(self, last_rank: int) -> None:
        """Catch up with the rank that has called `join()` last. Every rank is here."""

    def finish(self) -> None:
        """Complete what is pending. The rank is about to leave, and can still exchange."""

    def close(self) -> None:
        """Release what needed the generation, which has ended, well or not."""

    def resume(self) -> None:
        """Match a newcomer's state. The rank has entered a later generation of the same job."""


C = TypeVar("C", bound=Component)


class Owner:
    """Holds one instance of each class of component that has been asked for."""

    def __init__(self) -> None:
        self._components: dict[type[Component], Any] = {}

    def component(self, kind: type[C]) -> C:
        """Return the instance of `kind`, which is made at the first call."""
        found: C | None = self._components.get(kind)
        if found is None:
            # If two threads get here at once, both return the instance that was stored first.
            found = self._components.setdefault(kind, kind())
        return found


def in_order(*owners: Owner) -> list[Component]:
    """All components of these owners, by layer and then by name, whichever was made first."""
    found = [component for owner in owners for component in list(owner._components.values())]
    return sorted(found, key=lambda component: (component.layer, type(component).__name__))
