"""`bps bench`: each mode moves the bytes that it reports, and wrong data is noticed."""

import json
import re

import formats
import numpy as np
import pytest
from byteps_like._launcher.bench.keys import Keys, Work, _servers
from jobs import BPS, Job, Process, run

import byteps_like

LINE = r"\[(\d+)\]\tApplication goodput: (\S+) Gbps\.\tAvg latency = (\S+) ns per key\n"


@pytest.mark.parametrize(("mode", "sent", "received"), [(1, 7, 6), (2, 7, 3), (3, 1, 6)])
def test_each_mode_moves_what_it_reports(netlab, mode, sent, received):
    """Six iterations, after one push. Mode 2 also pulls at each report, to check the data."""
    lab = netlab(3)
    variables = {"NUM_KEY_PER_SERVER": 3, "LOG_DURATION": 2, "TOTAL_DURATION": 6}
    with Job(1, 2, lab, BENCHMARK_NTHREAD=2, **variables) as job:
        job.start_all(["bench", 600_000, 10, mode], launcher=[BPS]).succeed()
        lines = re.findall(LINE, job.workers[0].output)
    assert sorted(thread for thread, _, _ in lines) == list("000111")
    for _, goodput, latency in lines:
        assert float(goodput) * float(latency) * 1000 == pytest.approx(8 * 600_000, rel=1e-4)
    one_iteration = 2 * 3 * 600_000  # For each server: threads, keys, bytes.
    for server in (1, 2):
        moved = np.array(lab.traffic(server)) / one_iteration
        np.testing.assert_allclose(
            moved, [received, sent], atol=0.2 + lab.resent_bytes() / one_iteration
        )


def test_mode_0_as_one_command():
    with Process([BPS, "bench", 1000, 3, 0, "--workers", 2, "--servers", 2]) as process:
        output = process.succeed()
    for verb in ("push", "pull"):
        line = rf"{verb} 1000 bytes to each server, repeat=3, total_time=[\d.]+ms\n"
        assert len(re.findall(line, output)) == 2


def pull_another_value():
    keys, other = Keys(0, 2, 1000, _servers()), Keys(0, 2, 1000, _servers())
    other.pushed[0, 1, 500] ^= 1
    other.iterate(Work.PUSH)
    with pytest.raises(byteps_like.Error, match=r"came back from server 0 .* with 1 wrong bytes"):
        keys.timed(1, Work.PULL)


def test_wrong_data_is_noticed():
    run(pull_another_value, ranks=[1], servers=1, BYTEPS_FORCE_DISTRIBUTED=1)


def test_sweep(tmp_path):
    file = tmp_path / "report.json"
    file.write_text("an earlier report")
    options = ["--workers", 4, "--servers", 2, "--max-size", "1K", "--link-mbit", 100]
    with Process([BPS, "bench", "--sweep", "--json", file, *options]) as process:
        _, *table = process.succeed().splitlines()  # After the start-up line.
    assert table[0] == "4 ranks on 4 hosts, 2 spare servers, links of 100 Mbit/s (given)"
    report = json.loads(file.read_text())
    formats.check("sweep", report)
    assert [row["bytes"] for row in report["sizes"]] == [4, 16, 64, 256, 1024]
    for row, line in zip(report["sizes"], table[2:], strict=True):
        assert line.split()[:2] == [str(row["bytes"]), f"{row['seconds'] * 1000:.3f}"]
        assert row["algorithm_gbps"] == pytest.approx(8e-9 * row["bytes"] / row["seconds"])
        assert row["bus_gbps"] == pytest.approx(1.5 * row["algorithm_gbps"])
        assert row["share_of_limit"] == pytest.approx(1.2 * row["algorithm_gbps"] / 0.1)


def test_the_sweep_never_measures_more_than_the_link_has(netlab, tmp_path):
    with Job(2, 0, netlab(2, 200)) as job:
        command = ["bench", "--sweep", "--max-size", 4, "--json", tmp_path / "report"]
        job.start_all(command, launcher=[BPS]).succeed()
    assert 0 < json.loads((tmp_path / "report").read_text())["link_gbps"] < 0.2


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        (["0"], {}, "'0' is not a size"),
        (["10", "1", "4"], {}, "from 0 to 3"),
        (["--servers", "0"], {}, "need a server"),
        (["--json", "x"], {}, "belong to --sweep"),
        (["--sweep", "--min-size", "1G"], {}, "above --max-size"),
        (["--sweep", "--json", "/nowhere/x"], {}, "Cannot write --json /nowhere/x"),
        (["--sweep", "--workers", "4"], {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1}, "--workers"),
        ([], {"LOG_DURATION": "0"}, "LOG_DURATION is '0'"),
    ],
)
def test_bad_input(arguments, variables, text):
    with Process([BPS, "bench", *arguments], variables) as process:
        assert process.wait(60) != 0
        assert text in process.output
        assert "Traceback" not in process.output
