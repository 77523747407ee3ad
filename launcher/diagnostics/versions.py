"""Compares the hosts' versions of their packages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from byteps_like._text import listed

from .findings import Finding


class HostVersions(NamedTuple):
    """The versions of the packages on one host."""

    host: str
    only_serves: bool  # The host runs a server, and no ranks.
    versions: Mapping[str, str]


def differences(found: Iterable[HostVersions]) -> Iterator[Finding]:
    """Report each package whose version differs between hosts. Python's patch level may differ."""
    hosts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for host, only_serves, versions in found:
        for package, version in versions.items():
            if package == "byteps_like" or not only_serves:  # A server uses no other package.
                release = version.rpartition(".")[0] if package == "python" else version
                hosts[package][release].add(host)
    for package, groups in hosts.items():
        usual, *odd = sorted(groups, key=lambda version: -len(groups[version]))
        if odd:
            descriptions = (
                f"{version} on {listed(sorted(groups[version]))}" for version in (usual, *odd)
            )
            culprits = listed(sorted({host for version in odd for host in groups[version]}))
            yield Finding(
                "different-versions",
                culprits,
                f"The versions of {package} differ: {'; '.join(descriptions)}.",
                f"Install {package} {usual} on {culprits}.",
            )
