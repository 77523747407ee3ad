"""A release's names, flags and variables stay. After adding some, run this with RECORD=1."""

import os
import sys

from jobs import ROOT, Process
from needs import mxnet_python

from byteps_like.compat._aliases import _MODULES

RECORD = ROOT / "tests/surface.txt"


def public_modules():
    for path in sorted((ROOT / "byteps_like").rglob("*.py")):
        parts = [
            part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
        ]
        if not any(part[0] == "_" or part in ("server", "compat") for part in parts):
            yield ".".join(parts)


def test_the_public_surface_is_the_recorded_one():
    for_horovod = {name for name in _MODULES.values() if ".compat." in name}
    modules, found = ["bps", *public_modules(), *for_horovod], set()
    for python in (sys.executable, mxnet_python()):
        own = [name for name in modules if ("mxnet" in name) == (python != sys.executable)]
        with Process([python, ROOT / "tests/surface.py", *own]) as listing:
            found |= {line[2:] for line in listing.succeed().splitlines() if line.startswith("> ")}
    if os.environ.get("RECORD"):
        RECORD.write_text("".join(f"{line}\n" for line in sorted(found)))
    recorded = set(RECORD.read_text().splitlines())
    assert sorted(recorded - found) == [], "these are gone or have changed"
    assert sorted(found - recorded) == [], "these are new"
