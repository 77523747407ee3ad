"""What a user has asked of `bps run`, and what each agent is told of that."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..hosts import Host

# These describe the launcher's own host, login or batch job.
_OF_THIS_HOST = re.compile(
    r"(SSH|XDG|DBUS|SLURM|SLURMD|OMPI|PMI|PMIX|KUBERNETES|BASH_FUNC)_.*|_|DISPLAY|HOME|HOSTNAME"
    r"|KRB5CCNAME|LOGNAME|MAIL|OLDPWD|SHELL|SHLVL|TMPDIR|USER|DMLC_NODE_HOST"
)


def portable(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not _OF_THIS_HOST.fullmatch(name)}


@dataclass(frozen=True)
class Order:
    command: Sequence[str]
    environment: Mapping[str, str]
    workers: Sequence[Host]
    servers: Sequence[Host]
    interfaces: Sequence[str]
    scheduler_port: int
    min_ranks: int  # Zero unless the job is elastic.
    max_ranks: int
    most_resets: int | None
    starts_ranks: bool  # Otherwise the command runs once on each worker, and starts them.
    recordings: Path | None  # A timeline's folder.
    directory: str = field(default_factory=os.getcwd)

    @property
    def needs_scheduler(self) -> bool:
        return len(self.workers) > 1 or bool(self.servers) or self.min_ranks > 0
