"""The launcher's record of each role, and which of their failures is the job's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..children import Ending
from ..processes import Progress
from .fleet import Agent


@dataclass(eq=False)
class Role:
    agent: Agent
    labels: list[str]
    is_server: bool = False
    is_latecomer: bool = False
    is_retired: bool = False  # The launcher has taken its host out of the job.
    progress: Progress = field(default_factory=Progress)
    early_failure: Ending | None = None
    ending: Ending | None = None

    @property
    def failure(self) -> Ending | None:
        ending = self.early_failure or self.ending
        return ending if ending is not None and ending.status else None


def first_cause(failed: Sequence[Role], roles: Sequence[Role], is_elastic: bool) -> Ending:
    """`failed` is in the order in which the launcher has heard of them."""
    if is_elastic:  # What the job has outlived is no failure.
        latest = max(role.progress.generation for role in roles)
        failed = [role for role in failed if role.progress.generation == latest]
    failures = [role.failure for role in failed if role.failure is not None]
    cause = min(failures, key=lambda failure: failure.is_hearsay, default=Ending(0))
    named = re.match(r"worker rank (\d+) ", cause.message)
    if cause.is_hearsay and named and not is_elastic:  # Elastic ranks change their numbers.
        return cause._replace(label=named[1])
    return cause
