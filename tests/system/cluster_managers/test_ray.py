"""RayExecutor on a real Ray cluster. Ray probes the network, so it runs only inside netlab."""

import sys
import tempfile
from pathlib import Path

import jobs
import pytest
from cluster_labs import Ray
from netlab import Cluster

DRIVER = [sys.executable, Path(__file__).with_name("ray_driver.py")]


@pytest.fixture(scope="module")
def cluster(as_root):
    """The nodes only claim their GPUs. Ray's sockets need a folder with a short path."""
    nodes = ["--num-cpus=1 --num-gpus=0", "--num-cpus=2 --num-gpus=2", "--num-cpus=1 --num-gpus=1"]
    with tempfile.TemporaryDirectory() as folder, Cluster(3) as lab, Ray(lab, Path(folder)) as ray:
        yield ray.boot(*nodes)


def drive(cluster, check):
    cluster.start(
        [*DRIVER, check], PYTHONPATH=jobs.ROOT / "tests/support", BYTEPS_TIMEOUT=200
    ).succeed()


def test_ranks_on_gpu_nodes_and_a_server_on_the_other(cluster):
    drive(cluster, "gpu_ranks_and_a_server")


def test_failures_name_their_cause_and_leave_nothing(cluster):
    drive(cluster, "failures")


def test_the_example(cluster):
    output = cluster.start([sys.executable, jobs.ROOT / "example/ray/fit_line.py"]).succeed()
    assert all(f"rank {rank}: [1.0, -2.0, 3.0]" in output for rank in range(2)), output
