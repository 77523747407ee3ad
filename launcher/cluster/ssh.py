"""The command that starts an agent on a host."""

from __future__ import annotations

import os
import shlex
import socket
import sys
from dataclasses import dataclass

from byteps_like._diagnosis.interfaces import read_interfaces

from ..hosts import Host

# The interpreter may need these to find the package.
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")


def module_arguments(name: str) -> tuple[str, str]:
    """As Python's -m, but a clone in the current folder does not hide the installed package."""
    search = "import sys; sys.path[:] = filter(None, sys.path)"
    return "-c", f"{search}; import runpy; runpy.run_module({name!r}, run_name='__main__')"


def is_loopback(host: Host) -> bool:
    return host.name in ("localhost", "::1") or host.name.startswith("127.")


def is_local(host: Host) -> bool:
    if host.port is not None or host.user is not None:
        return False
    own = socket.gethostname().lower()
    names = {own, own.partition(".")[0], *(each.address for each in read_interfaces())}
    return is_loopback(host) or host.name in names


@dataclass(frozen=True)
class Ssh:
    port: int | None = None
    user: str | None = None
    identity_file: str | None = None
    config_file: str | None = None
    python: str = sys.executable
    patience: float = 60  # For the agent's first word.

    def command(self, host: Host) -> list[str]:
        agent = module_arguments(f"{__package__}.agent")
        if is_local(host):
            return [sys.executable, *agent]
        # Nobody could answer a question: ssh has no terminal here.
        command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=30"]
        command += ["-o", f"ConnectTimeout={max(round(self.patience * 0.9), 1)}"]
        for flag, value in (
            ("-p", host.port or self.port),
            ("-l", host.user or self.user),
            ("-i", self.identity_file),
            ("-F", self.config_file),
        ):
            command += [flag, str(value)] if value else []
        paths = [f"{name}={os.environ[name]}" for name in _SEARCH_PATHS if name in os.environ]
        return [*command, "--", host.name, shlex.join(["exec", "env", *paths, self.python, *agent])]

    def advice(self, host: Host, complaint: str) -> str:
        """For an agent that has not started, from what ssh has written."""
        for sign, advice in (
            ("Host key verification failed", f"Run `ssh {host.name}` once, to accept its key."),
            ("Permission denied (", f"`ssh {host.name}` must work without a password."),
            ("Could not resolve", "Check the name. It is looked up in lower case."),
            ("connect to host", "Check that the host is up, and its ssh port (-p)."),
            ("No module named", f"Install byteps_like for {self.python} there, or give --python."),
            ("env: ", f"{host.name} needs {self.python} too, or give --python."),
        ):
            if sign in complaint:
                return advice
        return ""
