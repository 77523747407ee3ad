"""The line with which rank 0 says what job has come together."""

from __future__ import annotations

import sys
from collections import Counter

from ._roles import core
from ._settings import Settings
from ._wording import counted, printable


def _route(node: core.Node, settings: Settings) -> str:
    interfaces = Counter(printable(name) for name in node.interfaces_by_site)
    if interfaces.total() == 1:
        return "shared memory"
    names = [
        name if len(interfaces) == 1 else f"{name} ({count})"
        for name, count in interfaces.most_common(4)
    ]
    link = " on " if settings.van == "tcp" else ", set up on "
    return settings.van + link + ", ".join(names) + ", ..." * (len(interfaces) > len(names))


def greet(node: core.Node, settings: Settings) -> None:
    is_plain = node.ranks == 1 and not settings.distributed
    if is_plain or node.member.rank != 0 or node.generation or settings.log_level == "SILENT":
        return
    servers = len(node.interfaces_by_site) - node.hosts
    sys.stderr.write(
        f"byteps_like: {counted(node.ranks, 'rank')} on {counted(node.hosts, 'host')} and "
        f"{counted(servers, 'server')}, over {_route(node, settings)}.\n"
    )
