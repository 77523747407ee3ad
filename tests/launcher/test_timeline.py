import json
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

import jobs
import numpy as np
import pytest
from jobs import BPS, Job, Process, Program
from needs import need
from planted import blamed, bps_json, train_with, training

import byteps_like.numpy as bps
from byteps_like import UsageError
from byteps_like._diagnosis import recordings
from byteps_like._diagnosis.clocks import Clock, Reading

SAMPLE = Path(__file__).with_name("version-1.bpstrace")
NAMES = ["</script><script>document.title='x'</script>", "<img src=x> \"'&amp;", "a\0\x1b\n\u202eé"]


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


def overlapping(trace):
    with pytest.raises(UsageError, match="start_timeline"):
        bps.start_timeline("/proc/nowhere/trace.json")
    bps.push_pull([1.0], name="before")
    bps.start_timeline(trace, mark_cycles=True)
    for _ in range(8):
        time.sleep(0.03 * (1 + bps.rank()))
        tensors = {name: np.ones(20_000 << index, np.float32) for index, name in enumerate(NAMES)}
        handles = [bps.byteps_push_pull(tensors[name], name=name) for name in NAMES]
        assert all((bps.synchronize(handle) == 1).all() for handle in handles)
    bps.stop_timeline()
    bps.push_pull([1.0], name="after")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Three workers and a server. With root, the second's clock is a day ahead."""
    trace = tmp_path_factory.mktemp("recorded") / "trace.json"
    program = Program(overlapping, trace)
    ahead = ["unshare", "--time", "--monotonic", "86400", "--fork"] * (os.geteuid() == 0)
    with Job(3, 1, HOROVOD_TIMELINE="DYNAMIC") as job:
        job.start("scheduler")
        job.start("server")
        for worker in range(3):
            job.start("worker", [*ahead * (worker == 1), *program.command], DMLC_WORKER_ID=worker)
        job.succeed()
    return trace, bps_json("timeline", trace)


def test_one_trace_has_workers_and_servers_on_one_clock(recorded):
    horovods, summary = recorded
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


BROWSE = """
import json, os, sys, tempfile
from selenium import webdriver
options = webdriver.ChromeOptions()
options.binary_location = sys.argv[2]
flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
for flag in [*flags.split(), f"user-data-dir={tempfile.mkdtemp(dir='.')}", "window-size=1000,1500"]:
    options.add_argument(f"--{flag}")
with webdriver.Chrome(options, webdriver.ChromeService(sys.argv[3])) as browser:
    browser.get(sys.argv[1])
    print(json.dumps(browser.execute_script(sys.argv[4]) | {"log": browser.get_log("browser")}))
"""
SEEN = """
const all = selector => [...document.querySelectorAll(selector)];
const drawn = selector => all(selector).filter(one => one.getBoundingClientRect().width > 1).length;
return {
  verdict: all("#verdict")[0].innerText,
  names: all("#tensors td:first-child").map(cell => cell.textContent),
  foreign: all("script, img").length + performance.getEntriesByType("resource").length,
  drawn: [drawn("#steps g"), drawn("#ranks svg"), drawn("#links polyline"), drawn("#tensors svg")],
  fits: document.documentElement.scrollWidth <= innerWidth,
};
"""


def test_the_report_in_a_browser(recorded, netlab):
    _, summary = recorded
    programs = [shutil.which("chromium"), shutil.which("chromedriver")]
    need(all(programs), "it needs Chromium and its driver")
    command = [sys.executable, "-c", BROWSE, Path(summary["report"]).as_uri(), *programs, SEEN]
    quiet = {"SE_AVOID_STATS": "true", "SE_OFFLINE": "true"}
    with Process(command, quiet, netlab(1).prefix(0)) as browser:
        seen = json.loads(browser.succeed().splitlines()[-1])
    assert seen["verdict"] == summary["verdict"]
    assert set(seen["names"]) == {*NAMES[:2], "a\\x00\\x1b\\n\\u202eé"}
    assert seen["drawn"] == [len(summary["steps"]), 3, 4, 3] and len(summary["steps"]) >= 6
    assert (seen["foreign"], seen["log"], seen["fits"]) == (0, [], True)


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
        assert abs(whole[0]["ts"] / 1e6 - time.time()) < jobs.PATIENCE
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
        (b"BPSTRACE\2\0\0\0", "format version 2"),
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
