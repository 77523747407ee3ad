"""Recordings of real jobs, and the traces and reports that `bps timeline` makes of them."""

import json
import re
import time
from collections import defaultdict
from pathlib import Path

import jobs
import numpy as np
import pytest
from jobs import BPS, Process, Program
from planted import blamed, bps_json, train_with, training
from recorded_job import NAMES, record

import byteps_like.numpy as bps
from byteps_like._recording import recordings
from byteps_like._recording.clocks import Clock, Reading

SAMPLE = jobs.DATA / "version-1.bpstrace"


def spans_by_role(trace):
    """Checks that the spans of each track nest, in the order in which a viewer meets them."""
    events = json.loads(Path(trace).read_text())["traceEvents"]
    roles = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
    stacks, found = defaultdict(list), defaultdict(list)
    for span in sorted((one for one in events if one["ph"] == "X"), key=lambda one: one["ts"]):
        stack, end = stacks[span["tid"]], span["ts"] + span["dur"]
        while stack and stack[-1] <= span["ts"]:
            stack.pop()
        assert span["dur"] > 0 and (not stack or end <= stack[-1]), span
        assert bool(stack) == (span["name"] in ("waiting for other ranks", "transfer")), span
        stack.append(end)
        found[roles[span["pid"]].partition(" (")[0]].append(span)
    return found


def named(spans, name, groups=("tensors", "steps", "Comm")):
    return [span for span in spans if span["name"] == name and span["cat"] in groups]


def test_one_trace_has_workers_and_servers_on_one_clock(tmp_path):
    horovods, summary = record(tmp_path)
    roles = spans_by_role(summary["trace"])
    assert sorted(roles) == ["rank 0", "rank 1", "rank 2", "server 0"]
    assert spans_by_role(horovods)["rank 2"]
    assert named(roles["server 0"], NAMES[2], ["serving"])
    doubt = 2e6 * summary["clock_doubt_seconds"] + 100
    assert doubt < 30_000
    for name in NAMES:
        calls = list(zip(*(named(roles[f"rank {r}"], name) for r in range(3)), strict=True))
        assert len(calls) == 8
        for spans in calls:  # No rank has the result before the last has submitted.
            last_start = max(span["ts"] for span in spans)
            assert last_start < min(span["ts"] + span["dur"] for span in spans) + doubt
    assert not named(roles["rank 0"], "before") and not named(roles["rank 0"], "after")
    assert {tensor["name"] for tensor in summary["tensors"]} == set(NAMES)


def test_bytepss_variables_and_a_crash(tmp_path):
    variables = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_DIR": tmp_path}
    variables |= {"BYTEPS_TRACE_START_STEP": 3, "BYTEPS_TRACE_END_STEP": 7}
    program = Program(train_with, tmp_path / "stop", {"compute": [0.02], "size": 1 << 20})
    files = [tmp_path / f"{rank}/comm.json" for rank in range(2)]
    with Process([BPS, "run", "-np", 2, *program.command], variables) as job:
        jobs.wait_until(lambda: all(map(Path.exists, files)) or job.popen.poll() is not None)
    for file in files:
        events = json.loads(file.read_text())["traceEvents"]
        whole = named(events, "Comm.byteps.fc.weight")
        assert [(one["tid"], one["ph"], one["cat"]) for one in whole] == [
            ("total", "X", "Comm")
        ] * 4
        assert all(one["pid"] == one["args"]["name"] == one["name"] for one in whole)
        assert abs(whole[0]["ts"] / 1e6 - time.time()) < jobs.WAIT_TIMEOUT
        assert json.loads(file.read_text())["displayTimeUnit"] == "ms"
        for stage in ("COORDINATE_PUSH", "PUSH"):
            parts = named(events, f"Comm.byteps.fc.weight.{stage}")
            for part, total in zip(parts, whole, strict=True):
                assert part["pid"] == total["pid"] and part["tid"].isdigit()
                assert part["dur"] <= total["dur"]
    assert [step["step"] for step in bps_json("timeline", tmp_path)["steps"]] == [3, 4, 5, 6]

    variables["BYTEPS_TRACE_END_STEP"] = 10**9
    earlier = set(recordings.find([tmp_path]))

    def has_stepped():
        found = recordings.read_all(set(recordings.find([tmp_path])) - earlier)
        return len(found) == 2 and all(len(one.steps) > 6 for one in found)

    with Process([BPS, "run", "-np", 2, *program.command], variables):
        jobs.wait_until(has_stepped)
    roles = spans_by_role(bps_json("timeline", tmp_path)["trace"])
    assert named(roles["rank 0"], "step 8") and named(roles["rank 1"], "step 8")


def test_the_report_names_a_lost_server(tmp_path):
    with training(None, tmp_path, [1, 1], 1, compute=[0.02]) as job:
        job.roles.remove(job.servers[0])
        job.servers[0].popen.kill()
        job.workers[0].wait_for_output("take over")
    report = bps_json("timeline", tmp_path)
    assert blamed(report)["lost-server"] == "server 0"
    assert re.fullmatch(r"The job lost server 0 \(.*\) in step [1-9]\d*\.", report["verdict"])


def sum_without_names(trace):
    bps.start_timeline(trace)
    for length in (1, 2, 2):
        bps.allreduce(np.ones(length))
    bps.stop_timeline()


def test_unnamed_operations_of_one_size_are_added_up(tmp_path):
    jobs.run(sum_without_names, tmp_path / "trace.json")
    tensors = bps_json("timeline", tmp_path)["tensors"]
    assert {one["name"]: one["calls"] for one in tensors} == {
        "unnamed.*, 8 B": 1,
        "unnamed.*, 16 B": 2,
    }


def waits_with_long_names(trace):
    bps.start_timeline(trace)
    began = time.monotonic()
    time.sleep(3 * bps.rank())
    handles = [bps.byteps_push_pull(np.ones(1), name=str(number) * 4000) for number in range(8)]
    for handle in handles:
        bps.synchronize(handle)
    bps.stop_timeline()
    return time.monotonic() - began


def test_large_samples_come_less_often(tmp_path):
    """Rank 0's pending names make a sample of 32 KiB, as the sites of a large job do."""
    program = Program(waits_with_long_names, tmp_path / "trace.json")
    Process([BPS, "run", "-np", "2", *program.command]).succeed()
    (recording,) = tmp_path.glob("*/*-rank0-*.bpstrace")
    assert 3 < recording.stat().st_size / (32 << 10) < max(program.results()) + 4


def test_version_1_is_read_wherever_it_is_cut(tmp_path):
    whole = recordings.read(SAMPLE)
    assert [step.totals.step for step in whole.steps] == [1, 2, 3]
    assert [one.name for one in whole.operations] == ["weights"] + [
        "fc.weight",
        "fc.bias",
        "stop",
    ] * 3
    data, file, counts = SAMPLE.read_bytes(), tmp_path / "cut.bpstrace", []
    for size in range(len(data) + 1):
        file.write_bytes(data[:size])
        counts.append(len(cut.operations) if (cut := recordings.read(file)) else 0)
    assert counts == sorted(counts) and set(counts) == set(range(11))
    file.write_bytes(data.replace(b"fc.bias", b"fc.\xff\xfeas") + bytes(100))
    assert "fc.\\xff\\xfeas" in [one["name"] for one in bps_json("timeline", tmp_path)["tensors"]]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, "no recording"),
        (b"BPSTRACE\4\0\0\0", "format version 4"),
        (b"BPSTRACE\1\0\0\0\0\1\0\0\0x", "damaged"),
        (b"something else", "not a recording"),
    ],
)
def test_what_cannot_be_read(tmp_path, content, text):
    if content:
        (tmp_path / "one.bpstrace").write_bytes(content)
    with Process([BPS, "timeline", tmp_path]) as process:
        assert process.wait() == 1
        (line,) = process.output.splitlines()
    assert text in line


def test_a_clock_follows_drift_and_ignores_slow_answers():
    def true(time):
        return 5000 + time * (1 + 1e-4)

    readings = []
    for time_ in np.arange(0, 1000, 0.5):
        back = 0.3 if time_ % 5 or 500 <= time_ < 510 else 5e-5
        readings.append(Reading(time_, true(time_ + 5e-5), time_ + 5e-5 + back))
    clock = Clock(readings)
    assert max(abs(clock(time) - true(time)) for time in range(1000)) < 2e-3
