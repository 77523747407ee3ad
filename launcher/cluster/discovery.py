"""An elastic job's script that lists the hosts that it may use now."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from byteps_like import ConfigError

from ..hosts import Host, parse_lines
from ..ranks import as_arguments

_PAUSE_SECONDS = 1.0
_PATIENCE = 60.0


class Discovery:
    """Its first run must succeed. After a later failure, the last list stands."""

    def __init__(self, script: str, slots: int, cooldown: tuple[float, float] | None) -> None:
        self._command = as_arguments(
            [os.path.abspath(script) if os.path.isfile(script) else script]
        )
        self._script, self._slots, self._cooldown = script, slots, cooldown
        self._barred: dict[tuple[str, int | None], tuple[float, int]] = {}  # Until, and how often.
        self._running: int | None = None
        self._closing = threading.Event()
        self.listed = self._run()
        threading.Thread(target=self._repeat, name="bps-discovery", daemon=True).start()

    def __enter__(self) -> Discovery:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._kill()

    def bar(self, host: Host) -> None:
        """A host that has failed is not used again until it has left the list, or cooled down."""
        times = self._barred.get(host.identity, (0, 0))[1]
        least, most = self._cooldown or (float("inf"), float("inf"))
        pause = min(least * 2 ** min(times, 30), most)
        self._barred[host.identity] = time.monotonic() + pause, times + 1

    def usable(self) -> list[Host]:
        listed = {host.identity: host for host in self.listed}
        self._barred = {key: bar for key, bar in self._barred.items() if key in listed}
        now = time.monotonic()
        return [host for key, host in listed.items() if self._barred.get(key, (0, 0))[0] <= now]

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
                    listing, complaint = process.communicate(timeout=_PATIENCE)
                except BaseException:
                    self._kill()
                    raise
                finally:
                    self._running = None
        except subprocess.TimeoutExpired:
            raise ConfigError(f"{name} did not end within {_PATIENCE:g} s.") from None
        except OSError as error:
            raise ConfigError(f"{name} cannot be run: {error.strerror}.") from None
        if process.returncode:
            said = complaint.decode(errors="replace").strip()[-500:]
            raise ConfigError(f"{name} exited with status {process.returncode}. {said}".strip())
        return parse_lines(name, listing, slots=self._slots)

    def _repeat(self) -> None:
        told = ""
        while not self._closing.wait(_PAUSE_SECONDS):
            try:
                self.listed, told = self._run(), ""
            except ConfigError as error:
                if str(error) != told and not self._closing.is_set():
                    print(f"bps: {error} Its last list stands.", file=sys.stderr)
                told = str(error)
