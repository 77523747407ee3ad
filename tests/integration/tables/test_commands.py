"""What `bps status`, the report and `bps plan` say of tables."""

import json

import jobs
import numpy as np
import pytest
from jobs import BPS, Job, Process, Program
from planted import bps_json, status

import byteps_like.numpy as bps
from byteps_like._tables.registry import drain

ROWS = 20_000


def output_of(*arguments, env=None):
    with Process([BPS, *arguments], env) as process:
        return process.succeed()


def hold_rows(stop):
    table = bps.Table("items", 16, "adagrad")
    table.push(np.arange(ROWS), np.ones((ROWS, 16)))
    table.step()
    drain()
    bps.barrier()
    print("under way", flush=True)
    while not bps.push_pull([float(stop.exists())], name="stop")[0]:
        table.pull([1])


def test_status_and_the_report_show_what_plan_foresees(netlab, tmp_path):
    program, lab = Program(hold_rows, tmp_path / "stop"), netlab(4)
    with Job(2, 2, lab, HOROVOD_TIMELINE=tmp_path / "trace.json", BYTEPS_JOB_TOKEN="x") as job:
        job.start_all(program.command).workers[0].wait_for_output("under way")
        (table,) = status(job, 0.5)["tables"]
        with Process([BPS, "status", "--interval", 0.3], job.variables, lab.prefix(0)) as asker:
            (line,) = (line for line in asker.succeed().splitlines() if line.startswith("items"))
        (tmp_path / "stop").touch()
        job.succeed()
    assert (table["name"], table["rows"], table["holders"]) == ("items", 2 * ROWS, 2)
    assert table["balance"] == 1 and line.split()[1] == "40,000"
    planned = bps_json("plan", "--table", f"{ROWS}x16", "--server-memory", "1GB")["table_bytes"]
    assert 0.9 * planned < table["bytes"] <= planned

    assert bps_json("timeline", tmp_path / "trace.json")["tables"] == [table]


def test_plan_counts_the_servers_for_tables():
    def servers(*options):
        plan = output_of("plan", "--server-memory", "256GB", "--json", "--table", *options)
        return json.loads(plan)["table_servers"]

    # With its state, a row takes 544 bytes, and a server has 204.8 GB for them.
    assert servers("4Bx64", "--copies", 1) == 11
    assert servers("4Bx64") == 23
    assert servers("2Bx64", "--table", "2Bx64") == 23
    assert servers("4Bx64", "--optimizer", "rowwise_adagrad", "--dtype", "bfloat16") == 8
    assert servers("4000Bx64") is None
    assert "They need 3 servers" in output_of("plan", "--table", "1Mx8", "--server-memory", "1GB")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--table", "1Mx8"], "--table needs --server-memory"),
        (["--table", "1M", "--server-memory", "1GB"], "such as 500Mx64"),
        (["--table", "1Mx8", "--server-memory", "1GB", "--workers", 2], "required: --link"),
    ],
)
def test_plan_names_what_it_lacks(options, cause):
    with Process([BPS, "plan", *options]) as process:
        jobs.all_fail_with([process], cause)
