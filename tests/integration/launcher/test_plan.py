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


def test_it_projects_the_cores_that_a_card_needs():
    """At 50 GB/s a pass over the bytes takes 5 cores, and the chunks take 1.9."""
    result = json.loads(plan("--rdma", "--json", link="400Gbit")[1])
    formats.check("plan-rdma", result)
    cores = result["rdma_host_cores"], result["rdma_server_cores"]
    assert cores == pytest.approx((11.9, 6.9), abs=0.01)
    text = plan("--rdma", "--ranks-per-host", 8, link="100Gbit")[1]
    assert "31 cores for I/O threads, and each server 2 cores. That is a projection." in text
    assert "for I/O threads. That is a projection." in plan("--rdma", workers=2)[1]
    assert "projection" not in plan("--rdma", workers=1)[1] + plan()[1]


def plan_for_gpus(*extra, **changes):
    """BERT-large on hosts with eight V100s."""
    bert = {"workers": 8, "link": "100Gbit", "model": "1345MB", "compute": "366ms", "pcie": "6GB/s"}
    return plan("--gpus-per-host", 8, *extra, **bert | changes)[1]


def test_with_the_stage_a_rank_copies_only_its_shard():
    staged, plain = (json.loads(plan_for_gpus("--json", *extra)) for extra in ([], ["--no-stage"]))
    formats.check("plan-gpus", staged)
    busy = {"link": 0.197, "pcie": 0.028, "memory": 0.067, "io_threads": 0.0195, "nvlink": 0.018}
    assert staged["resource_seconds"] == pytest.approx(busy, rel=0.01)
    busy |= {"pcie": 0.224, "memory": 0.303, "io_threads": 0.157, "nvlink": 0}
    assert plain["resource_seconds"] == pytest.approx(busy, rel=0.01)
    assert (staged["limit"], plain["limit"]) == ("link", "memory")
    assert plain["step_seconds"] == pytest.approx([0.122 + 0.303 + 0.244 / 12] * 9, rel=0.01)
    assert staged["step_seconds"][0] == staged["all_reduce_seconds"] == plain["all_reduce_seconds"]


def test_it_names_the_resource_that_limits():
    text = plan_for_gpus("--no-stage", pcie="3GB/s")
    assert "Start no server: the links are not" in text
    assert "limited by PCIe." in text
    one_gpu = plan("--gpus-per-host", 1, link="400Gbit", pcie="12GB/s")[1]
    assert "limited by each rank's I/O threads." in one_gpu
    assert "limited by the links between GPUs." in plan_for_gpus("--nvlink", "5GB/s")
    alone = json.loads(plan_for_gpus("--json", workers=1, pcie="50GB/s"))
    assert alone["resource_seconds"] == pytest.approx(
        {"link": 0, "pcie": 0, "memory": 0, "io_threads": 0, "nvlink": 1.75 * 1.345 / 370}
    )
    assert alone["step_seconds"][0] == alone["all_reduce_seconds"]


def test_the_flags_for_gpus_need_each_other():
    assert "need --gpus-per-host" in plan(pcie="6GB/s")[1]
    assert "needs --pcie" in plan_for_gpus(pcie=None)
    assert "not a rate such as" in plan_for_gpus(pcie="6Gb/s")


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
