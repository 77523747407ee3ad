"""Reads lists of hosts: from the command line, from files, and from a discovery script.

An entry is `[user@]name[:number] [slots=N] [max_slots=N] [port=N]`. Commas or line ends separate
entries, and `#` starts a comment. The number after a colon is the slots, except in dist_launcher's
files, where it is the ssh port. The argument `colon_means` says which.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import webencodings

from byteps_like import ConfigError
from byteps_like._config.settings import whole_number

MAX_SLOTS = 4096
_MAX_FILE_BYTES = 16 << 20
# A word has nothing that ssh could take for an option, or that a shell would interpret.
_WORD = r"\w[\w.-]*"
_IPV6 = r"[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*"
_HOST = re.compile(
    rf"(?:(?P<user>{_WORD})@)?"
    rf"(?:(?P<bare>{_IPV6})|(?:\[(?P<ipv6>{_IPV6})\]|(?P<name>{_WORD}))(?::(?P<number>[^:]*))?)",
    re.ASCII | re.IGNORECASE,
)
# The options of a host, each with its highest value.
_OPTIONS = {"slots": MAX_SLOTS, "max_slots": MAX_SLOTS, "port": 65535}


@dataclass(frozen=True)
class Host:
    """A host, with the number of ranks that it can run (its slots) and ssh's port and user."""

    name: str
    slots: int = 1
    port: int | None = None
    user: str | None = None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name} (port {self.port})"

    @property
    def identity(self) -> tuple[str, int | None]:
        """What tells hosts apart. Two ssh ports at one name count as two hosts."""
        return self.name, self.port


def user_name(text: str) -> str:
    """Return the text if it is a safe user name. Raises ValueError."""
    if not re.fullmatch(_WORD, text, re.ASCII):
        raise ValueError(text)
    return text


def _read_options(pairs: Iterable[tuple[str, str]]) -> dict[str, int]:
    options: dict[str, int] = {}
    for key, text in pairs:
        if key not in _OPTIONS:
            raise ValueError(f"{key!r} is not slots=N or port=N. Put each host on its own line")
        try:
            value = whole_number(1, _OPTIONS[key])(text)
        except ValueError as error:
            raise ValueError(f"its {key} must be {error}") from None
        if options.setdefault(key, value) != value:
            raise ValueError(f"it gives its {key} twice, as {options[key]} and as {value}")
    if options.get("slots", 1) > options.get("max_slots", MAX_SLOTS):
        raise ValueError("it has more slots than its max_slots")
    return options


def _read_entry(entry: str, colon_means: str) -> tuple[Host, int | None]:
    """Return the host, and its slots if the entry gives them. Raises ValueError with the cause."""
    if "\N{REPLACEMENT CHARACTER}" in entry or "\0" in entry:
        raise ValueError("it is not UTF-8 text, nor UTF-16 with a byte-order mark")
    first, *others = re.sub(r"\s*=\s*", "=", re.sub(r"\s*:\s*(?=\d)", ":", entry)).split()
    match = _HOST.fullmatch(first)
    if match is None or (match["name"] or "").isdigit():
        raise ValueError(f"{first!r} is no host name or address")
    pairs = []
    if (number := match["number"]) is not None:
        if colon_means == "slots" and re.fullmatch(r"22|[0-9]{4,}", number):
            raise ValueError(f"{number} may be a port. Write slots={number} or port={number}")
        pairs.append((colon_means, number))
    for word in others:
        key, _, value = word.lower().partition("=")
        pairs.append(("slots", word) if word.isdigit() else (key.replace("-", "_"), value))
    options = _read_options(pairs)
    name = (match["name"] or match["ipv6"] or match["bare"]).lower()
    slots = options.get("slots", options.get("max_slots"))
    return Host(name, slots or 1, options.get("port"), match["user"]), slots


def _merge(lines: Iterable[tuple[str, str]], colon_means: str, slots: int) -> list[Host]:
    """Read lines, each given with the words that locate it in an error message.

    A host without a number gets `slots` slots for each time that it is named.
    """
    hosts: dict[tuple[str, int | None], Host] = {}
    counted = set()  # The hosts whose slots were given as a number.
    for where, line in lines:
        for entry in filter(None, map(str.strip, line.split(","))):
            try:
                host, given = _read_entry(entry, colon_means)
                host = replace(host, slots=given or slots)
                if (earlier := hosts.get(host.identity)) is not None:
                    if given or host.identity in counted:
                        raise ValueError(f"{host} is named before too. Give its slots only once")
                    if host.user != earlier.user:
                        raise ValueError(f"{host} is named before, with another user")
                    host = replace(host, slots=host.slots + earlier.slots)
            except ValueError as error:
                raise ConfigError(f"{where}: cannot read {entry[:80]!r}: {error}.") from None
            hosts[host.identity] = host
            if given:
                counted.add(host.identity)
    return list(hosts.values())


def parse_list(flag: str, text: str) -> list[Host]:
    """Read the value of a flag such as -H. Raises ConfigError."""
    if hosts := _merge([(flag, text)], "slots", 1):
        return hosts
    raise ConfigError(f"{flag} names no host.")


def parse_lines(source: str, data: bytes, colon_means: str = "slots", slots: int = 1) -> list[Host]:
    """Read UTF-8 text, or UTF-16 that has a byte-order mark, with any line ends.

    Raises ConfigError, which names `source` and the line.
    """
    # A comment may be in any encoding. Bad bytes anywhere else are reported with their line.
    text, _ = webencodings.decode(data, "utf-8", "replace")
    lines = (
        (f"{source}, line {number}", line.partition("#")[0])
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
    )
    return _merge(lines, colon_means, slots)


def read_file(path: Path, colon_means: str = "slots", may_be_empty: bool = False) -> list[Host]:
    """Read a host file. Raises ConfigError."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the host file {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is too large for a host file.")
    hosts = parse_lines(str(path), data, colon_means)
    if not hosts and not may_be_empty:
        raise ConfigError(f"{path} names no host.")
    return hosts


def fill(hosts: Iterable[Host], ranks: int) -> list[Host]:
    """Take hosts in order until they hold `ranks` ranks. The last one may keep fewer slots."""
    used = []
    for host in hosts:
        if ranks > 0:
            used.append(replace(host, slots=min(host.slots, ranks)))
        ranks -= host.slots
    return used
