"""Replays what the fuzzers have found, and the inputs that they start from."""

from pathlib import Path

import pytest
from jobs import Process


@pytest.mark.parametrize("target", ["wire", "packed", "rows", "compressed", "tables"])
def test_saved_inputs_do_no_harm(native, target):
    inputs = sorted(Path(__file__).parent.glob(f"*/{target}/*"))
    assert inputs
    with Process([native(f"fuzz-{target}"), *inputs]) as replay:
        assert f"Replayed {len(inputs)} inputs." in replay.succeed()
