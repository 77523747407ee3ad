"""JobSpec: the job that a user has asked `bps run` for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..hostfile import Host

# The variables that describe the launcher's own host: its devices, its login or its batch job.
_OF_THIS_HOST = re.compile(
    r"(SSH|XDG|DBUS|SLURM|SLURMD|OMPI|PMI|PMIX|KUBERNETES|BASH_FUNC)_.*|_|DISPLAY|HOME|HOSTNAME"
    r"|KRB5CCNAME|LOGNAME|MAIL|OLDPWD|SHELL|SHLVL|TMPDIR|USER|DMLC_NODE_HOST"
    r"|(PBS|LSB|SGE|CUDA_MPS_PIPE|CUDA_MPS_LOG)_.*"
    r"|[A-Z]+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)


def portable(environ: Mapping[str, str]) -> dict[str, str]:
    """Keep only the variables that make sense on another host."""
    return {name: value for name, value in environ.items() if not _OF_THIS_HOST.fullmatch(name)}


@dataclass(frozen=True)
class JobSpec:
    """A job on one or several hosts.

    Attributes:
        command: What each rank runs.
        environment: The variables for every role.
        workers: The hosts to begin with. Each gets one rank for each slot.
        servers: The hosts of the spare servers. Each gets one server for each slot.
        interfaces: The names of the network interfaces to use. If empty, the fastest is chosen.
        scheduler_port: The scheduler's port, or 0 for any.
        min_ranks: 0, unless the job is elastic. Then it goes on while so many ranks are left.
        max_ranks: The size to which an elastic job may grow.
        max_resets: How often an elastic job may regroup. None is no limit.
        starts_ranks: If False, the command runs once on each worker, and starts the ranks itself.
        recordings: The folder for the timeline's recordings, if the job records.
        directory: The working directory on every host.
    """

    command: Sequence[str]
    environment: Mapping[str, str]
    workers: Sequence[Host]
    servers: Sequence[Host]
    interfaces: Sequence[str]
    scheduler_port: int
    min_ranks: int
    max_ranks: int
    max_resets: int | None
    starts_ranks: bool
    recordings: Path | None
    directory: str = field(default_factory=os.getcwd)

    @property
    def needs_scheduler(self) -> bool:
        """Whether the launcher must host a scheduler. A single fixed worker manages without."""
        return len(self.workers) > 1 or bool(self.servers) or self.min_ranks > 0
