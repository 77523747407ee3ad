"""Compares the hosts' versions of their packages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from .._wording import listed
from .findings import Finding


def differences(found: Iterable[tuple[str, bool, Mapping[str, str]]]) -> Iterator[Finding]:
    """Takes hosts, each with whether it only serves, and the versions of what it has."""
    hosts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for host, only_serves, versions in found:
        for package, version in versions.items():
            if package == "byteps_like" or not only_serves:  # Servers compute in the core.
                release = version.rpartition(".")[0] if package == "python" else version
                hosts[package][release].add(host)
    for package, groups in hosts.items():
        usual, *odd = sorted(groups, key=lambda version: -len(groups[version]))
        if odd:
            places = (
                f"{version} on {listed(sorted(groups[version]))}" for version in (usual, *odd)
            )
            culprits = listed(sorted({host for version in odd for host in groups[version]}))
            yield Finding(
                "different-versions",
                culprits,
                f"The versions of {package} differ: {'; '.join(places)}.",
                f"Install {package} {usual} on {culprits}.",
            )
