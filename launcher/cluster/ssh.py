"""Builds the command that starts an agent on a host."""

from __future__ import annotations

import os
import shlex
import socket
import sys
from dataclasses import dataclass

from byteps_like._host.interfaces import read_interfaces

from ..hostfile import Host
from ..local.command_lines import module_arguments

# The remote Python may need these variables to start, and to find the package.
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")


def _is_loopback(host: Host) -> bool:
    return host.name in ("localhost", "::1") or host.name.startswith("127.")


def is_local(host: Host) -> bool:
    """Whether the host is this machine, so that its agent starts without ssh."""
    if host.port is not None or host.user is not None:
        return False
    own = socket.gethostname().lower()
    names = {own, own.partition(".")[0], *(each.address for each in read_interfaces())}
    return _is_loopback(host) or host.name in names


def is_remote(host: Host) -> bool:
    """Whether the host's agent needs the network to reach its launcher."""
    return not (is_local(host) or _is_loopback(host))


@dataclass(frozen=True)
class Ssh:
    """The user's options for ssh. A host's own port and user take precedence."""

    port: int | None = None
    user: str | None = None
    identity_file: str | None = None
    config_file: str | None = None
    python: str = sys.executable
    start_timeout: float = 60  # The seconds until the agent must have said hello.

    def command(self, host: Host) -> list[str]:
        agent = module_arguments("byteps_like._launcher.agent.main")
        if is_local(host):
            return [sys.executable, *agent]
        # BatchMode, because ssh has no terminal here on which to ask for a password.
        command = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=30"]
        command += ["-o", "ServerAliveCountMax=1000"]  # BYTEPS_TIMEOUT decides what is too long.
        command += ["-o", f"ConnectTimeout={max(round(self.start_timeout * 0.9), 1)}"]
        for flag, value in (
            ("-p", host.port or self.port),
            ("-l", host.user or self.user),
            ("-i", self.identity_file),
            ("-F", self.config_file),
        ):
            command += [flag, str(value)] if value else []
        paths = [f"{name}={os.environ[name]}" for name in _SEARCH_PATHS if name in os.environ]
        return [*command, "--", host.name, shlex.join(["exec", "env", *paths, self.python, *agent])]

    def advice(self, host: Host, stderr: str) -> str:
        """Suggest a fix for an agent that has not started, from what ssh or the shell wrote."""
        for sign, advice in (
            ("Host key verification failed", f"Run `ssh {host.name}` once, to accept its key."),
            ("Permission denied (", f"`ssh {host.name}` must work without a password."),
            ("Could not resolve", "Check the name. It is looked up in lower case."),
            ("connect to host", "Check that the host is up, and its ssh port (-p)."),
            ("No module named", f"Install byteps_like for {self.python} there, or give --python."),
            ("env: ", f"{host.name} needs {self.python} too, or give --python."),
        ):
            if sign in stderr:
                return advice
        return ""
