"""Unchanged scripts for the usual trainers give Gloo's results under --ddp and BYTEPS_DDP."""

import sys
from pathlib import Path

import jobs
import pytest
import torch
from netlab import INTERFACE, Cluster

SCRIPT = Path(__file__).with_name("trainers_script.py")
TRAINERS = ["lightning", "accelerate", "trainer", "fsdp2", "deepspeed"]
VARIABLES = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}

pytestmark = pytest.mark.timeout(1200)


def results_in(folder):
    """For each trainer and each rank: the backend, the number of ranks, and the tensors."""
    return {
        name: [torch.load(folder / f"{name}.{rank}.pt") for rank in range(2)] for name in TRAINERS
    }


def on_one_host(folder, *flags, **variables):
    """The host is emulated too, so that the script may choose its ports."""
    command = [jobs.BPS, "run", *flags, "-np", 2, sys.executable, SCRIPT, folder, *TRAINERS]
    variables |= VARIABLES | {"GLOO_SOCKET_IFNAME": "lo"}
    with Cluster(1) as lab, jobs.Process(command, variables, lab.prefix(0)) as job:
        return job.succeed()


@pytest.fixture(scope="module")
def on_gloo(as_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    output = on_one_host(folder, ACCELERATE_USE_CPU="true")
    assert "No rank has exchanged anything" in (last := output.splitlines()[-1]) and "--ddp" in last
    return results_in(folder)


def check_equal(results, on_gloo):
    for name in TRAINERS:
        for ours, theirs in zip(results[name], on_gloo[name], strict=True):
            assert (ours[:2], theirs[:2]) == (("byteps", 2), ("gloo", 2)), name
            torch.testing.assert_close(ours[2], theirs[2], msg=lambda text, name=name: name + text)


def test_on_one_host(on_gloo, tmp_path):
    assert "No rank has exchanged" not in on_one_host(tmp_path, "--ddp")
    check_equal(results_in(tmp_path), on_gloo)


def test_on_two_hosts_with_a_spare_server(on_gloo, netlab, tmp_path):
    lab = netlab(3)
    with jobs.Job(2, 1, lab, BYTEPS_DDP=1, GLOO_SOCKET_IFNAME=INTERFACE, **VARIABLES) as job:
        job.start_all([sys.executable, SCRIPT, tmp_path, *TRAINERS]).succeed()
    check_equal(results_in(tmp_path), on_gloo)
    assert lab.traffic(2)[1] > 1_000_000
