"""Finds jobs that have run without this package, although one of its launchers started them."""

from __future__ import annotations

from collections.abc import Mapping

from byteps_like import ConfigError
from byteps_like._config.settings import Settings, read_some
from byteps_like._errors import NO_GROUP_ADVICE

from .process import ExitResult


def check_can_replace_backends(settings: Settings, environ: Mapping[str, str]) -> None:
    """Raise ConfigError if BYTEPS_DDP is set, but the ranks could not follow it."""
    if settings.replaces_backends and environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise ConfigError(
            "--ddp and BYTEPS_DDP need PyTorch to load this package, which "
            "TORCH_DEVICE_BACKEND_AUTOLOAD forbids. Unset that variable."
        )


def judged(result: ExitResult, ranks: int, environ: Mapping[str, str]) -> ExitResult:
    """Return the job's result, with a remark or a failure if its ranks have exchanged nothing."""
    if result.status or result.has_exchanged or ranks == 1:
        return result
    text = "No rank has exchanged anything through byteps_like."
    if not read_some(environ, "replaces_backends").replaces_backends:
        advice = "To run a script for torch.distributed on it, add --ddp or set BYTEPS_DDP=1."
        return result._replace(message=f"{text} {advice}")
    if result.has_entered:
        return result._replace(message=f"{text} If they have trained, each has its own model.")
    text = f"The {ranks} ranks have ended without forming a process group, so each has run alone."
    return result._replace(status=1, message=f"{text} {NO_GROUP_ADVICE}")
