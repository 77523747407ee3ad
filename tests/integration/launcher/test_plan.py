"""`bps plan`: its estimates against measured times, its advice, and its units."""

import json

import formats
import pytest
from jobs import BPS, Process

JOB = {"--workers": 4, "--link": "1Gbit", "--model": "64MiB", "--compute": "0"}
JOB["--gradients"] = "uncoded"


def plan(*extra, **changes):
    flags = JOB | {f"--{name}": value for name, value in changes.items()}
    words = [word for pair in flags.items() if pair[1] is not None for word in pair]
    with Process([BPS, "plan", *words, *extra]) as process:
        return process.wait(), process.output


def test_it_gives_the_times_that_netlab_has_measured():
    result = json.loads(plan("--json")[1])
    formats.check("plan", result)
    steps = result["step_seconds"]
    assert [steps[0], steps[2], steps[4]] == pytest.approx([0.842, 0.674, 0.565], rel=0.01)
    assert (result["all_reduce_seconds"], result["servers"]) == (steps[0], 4)
    same = plan("--json", model=None, parameters="16.777216M", link="1000 Mbit/s")[1]
    assert json.loads(same)["step_seconds"] == pytest.approx(steps)
    serial = json.loads(plan("--json", "--no-overlap", compute="100ms")[1])
    assert serial["step_seconds"] == pytest.approx([step + 0.1 for step in steps])


@pytest.mark.parametrize(
    ("gradients", "gains"),
    [(None, (1.18, 1.76)), ("bfloat16", (1.41, 2.11)), ("autocast", (2.25, 2.83))],
)
def test_it_counts_on_the_lossless_code(gradients, gains):
    result = json.loads(plan("--json", gradients=gradients)[1])
    ring, steps = result["all_reduce_seconds"], result["step_seconds"]
    assert (ring / steps[0], ring / steps[4]) == pytest.approx(gains, abs=0.01)


def test_its_advice():
    assert "needs 5 cores" in plan(gradients="float32", link="50Gbit")[1]
    assert "Start 4 spare servers" in plan()[1]
    assert "hides nearly all" in plan(compute="5s")[1]
    assert "fewer than three" in plan(workers=2)[1]
    assert "fewer than three" in plan(workers=1)[1]


@pytest.mark.parametrize(
    "change",
    [
        {"link": "25"},
        {"link": "1GB/s"},
        {"link": "1GBps"},
        {"model": "4Mb"},
        {"link": "0G"},
        {"model": "4"},
        {"compute": "5"},
    ],
)
def test_a_number_without_a_clear_unit_is_refused(change):
    status, output = plan(**change)
    assert status == 2
    assert "such as" in output.splitlines()[-1]
