"""The names, flags and variables that the manual shows stay from release to release.

So do the names that `byteps_like.compat` offers in BytePS's and Horovod's modules.
After adding some, run this file with RECORD=1. That only adds lines, so remove any by hand.
"""

import os
import re
import sys

import pytest
from jobs import DATA, ROOT, Process
from needs import mxnet_python

RECORD = DATA / "surface.txt"
MODULES = """
    byteps_like byteps_like.numpy byteps_like.elastic byteps_like.ray
    byteps_like.torch byteps_like.torch.elastic byteps_like.torch.parallel
    byteps_like.tensorflow byteps_like.tensorflow.elastic
    byteps_like.jax byteps_like.keras byteps_like.keras.callbacks byteps_like.keras.elastic
    byteps.torch.ops byteps.torch.cross_barrier byteps.tensorflow.ops
    horovod.common horovod.torch horovod.tensorflow horovod.keras horovod.keras.callbacks
""".split()  # noqa: SIM905
MXNET_MODULES = ["byteps_like.mxnet", "byteps.mxnet.ops", "horovod.mxnet"]


def surface(python, *modules):
    with Process([python, ROOT / "tests/support/surface.py", *modules]) as listing:
        return {line[2:] for line in listing.succeed().splitlines() if line.startswith("> ")}


def subject_of(line):
    """The module that a line belongs to, or "bps" for a flag or a variable."""
    owners = [name for name in MODULES + MXNET_MODULES if line.startswith((f"{name}.", f"{name}:"))]
    return max(owners, key=len, default="bps")


@pytest.mark.parametrize("has_mxnet", [False, True], ids=["most", "mxnet"])
def test_the_public_surface_is_the_recorded_one(has_mxnet):
    subjects = MXNET_MODULES if has_mxnet else ["bps", *MODULES]
    found = surface(mxnet_python() if has_mxnet else sys.executable, *subjects)
    manual = " ".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    words = set(re.findall(r"[\w-]+", manual))
    # Flags that are accepted only so that horovodrun's command lines work are not promised here.
    shown = {line for line in found if not line.startswith("bps ") or line.split()[-1] in words}
    lines = set(RECORD.read_text().splitlines())
    if os.environ.get("RECORD"):
        lines |= shown
        RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
    recorded = {line for line in lines if subject_of(line) in subjects}
    assert sorted(recorded - found) == [], "these are gone or have changed"
    assert sorted(shown - recorded) == [], "these are new"
