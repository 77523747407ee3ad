"""Runs an elastic job's discovery script, which lists the hosts that the job may use now."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from byteps_like import ConfigError

from ..hostfile import Host, parse_lines
from ..local.command_lines import as_arguments
from ..log import logger

_PAUSE_SECONDS = 1.0
_SCRIPT_TIMEOUT = 60.0


class _Ban(NamedTuple):
    until: float = 0
    failures: int = 0


class Discovery:
    """Runs the script once a second, on a thread of its own.

    The first run must succeed. If a later one fails, the last list stays in force.

    Args:
        script: A file, or a command line for the shell.
        slots: The slots of a host for which the script gives none.
        cooldown: The shortest and the longest ban of a failed host, in seconds.

    Attributes:
        listed: The hosts of the latest successful run.
    """

    def __init__(self, script: str, slots: int, cooldown: tuple[float, float] | None) -> None:
        self._command = as_arguments(
            [os.path.abspath(script) if os.path.isfile(script) else script]
        )
        self._script, self._slots, self._cooldown = script, slots, cooldown
        self._bans: dict[tuple[str, int | None], _Ban] = {}  # By the hosts' identities.
        self._running: int | None = None  # The script's process group, while it runs.
        self._closing = threading.Event()
        self.listed = self._run()
        threading.Thread(target=self._repeat, name="bps-discovery", daemon=True).start()

    def __enter__(self) -> Discovery:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._kill()

    def ban(self, host: Host) -> None:
        """Stop using a failed host, until it has left the list or its cooldown has passed.

        The cooldown doubles with each failure. Without a cooldown, only leaving the list helps.
        """
        failures = self._bans.get(host.identity, _Ban()).failures
        shortest, longest = self._cooldown or (float("inf"), float("inf"))
        pause = min(shortest * 2 ** min(failures, 30), longest)
        self._bans[host.identity] = _Ban(time.monotonic() + pause, failures + 1)

    def usable(self) -> list[Host]:
        """Return the listed hosts that are not banned."""
        listed = {host.identity: host for host in self.listed}
        self._bans = {key: ban for key, ban in self._bans.items() if key in listed}
        now = time.monotonic()
        return [host for key, host in listed.items() if self._bans.get(key, _Ban()).until <= now]

    def _kill(self) -> None:
        if (group := self._running) is not None:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)

    def _run(self) -> list[Host]:
        name = f"The discovery script {self._script}"
        try:
            with subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as process:
                self._running = process.pid
                try:
                    listing, stderr = process.communicate(timeout=_SCRIPT_TIMEOUT)
                except BaseException:
                    self._kill()
                    raise
                finally:
                    self._running = None
        except subprocess.TimeoutExpired:
            raise ConfigError(f"{name} did not end within {_SCRIPT_TIMEOUT:g} s.") from None
        except OSError as error:
            raise ConfigError(f"{name} cannot be run: {error.strerror}.") from None
        if process.returncode:
            said = stderr.decode(errors="replace").strip()[-500:]
            raise ConfigError(f"{name} exited with status {process.returncode}. {said}".strip())
        return parse_lines(name, listing, slots=self._slots)

    def _repeat(self) -> None:
        last_error = ""
        while not self._closing.wait(_PAUSE_SECONDS):
            try:
                self.listed, last_error = self._run(), ""
            except ConfigError as error:
                if str(error) != last_error and not self._closing.is_set():
                    logger.warning("%s Its last list stands.", error)
                last_error = str(error)
