"""The launcher's record of each role, and the choice of the failure that ended the job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..local.process import ExitResult
from ..local.supervisor import Progress
from .agent_pool import Agent


@dataclass(eq=False)
class RoleState:
    """What the launcher knows about the worker or server that one agent runs."""

    agent: Agent
    labels: list[str]  # One for each of its processes.
    is_server: bool = False
    is_newcomer: bool = False  # It was added to an elastic job that was already running.
    is_retired: bool = False  # The launcher has taken its host out of the job.
    is_lost: bool = False  # Its agent was lost after the role had begun a generation.
    progress: Progress = field(default_factory=Progress)
    early_failure: ExitResult | None = None  # A rank has ended before init(). Others may still run.
    result: ExitResult | None = None  # None while it runs.

    @property
    def failure(self) -> ExitResult | None:
        result = self.early_failure or self.result
        return result if result is not None and result.status else None

    @property
    def has_finished(self) -> bool:
        """Whether it has done its work and ended well, rather than being taken out of the job."""
        return self.result is not None and self.failure is None and not self.is_retired


def first_cause(
    failed: Sequence[RoleState], roles: Sequence[RoleState], is_elastic: bool
) -> ExitResult:
    """Choose the first failure that did not merely follow from another one.

    `failed` is in the order in which the launcher heard of the failures. If there is no failure,
    the result has the status 0.
    """
    if is_elastic:  # The job has recovered from failures in earlier generations.
        latest = max(role.progress.generation for role in roles)
        failed = [role for role in failed if role.progress.generation == latest]
    failures = [role.failure for role in failed if role.failure is not None]
    cause = min(failures, key=lambda failure: failure.is_secondary, default=ExitResult(0))
    if cause.is_secondary:
        # All workers report the same error. Only the one with the rank at fault knows its label.
        labels = (failure.label for failure in failures if failure.label)
        return cause._replace(label="" if is_elastic else next(labels, ""))
    return cause
