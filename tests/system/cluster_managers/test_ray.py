"""RayExecutor and Ray Train on a real cluster. Ray probes the network, so it runs in netlab."""

import sys
import tempfile
from pathlib import Path

import jobs
import pytest
from cluster_labs import Ray
from netlab import INTERFACE, Cluster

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


def ray_train(cluster, placement, **variables):
    """Returns each rank's backend and result."""
    variables |= {"GLOO_SOCKET_IFNAME": INTERFACE, "BYTEPS_JOB_TOKEN": jobs.TOKEN}
    script = Path(__file__).with_name("ray_train_driver.py")
    pairs = [f"{name}={value}" for name, value in variables.items() if value is not None]
    cluster.start([sys.executable, script, placement, *pairs]).succeed()
    return [(cluster.folder / f"result.{rank}").read_text().split() for rank in range(2)]


def test_ray_train_equals_gloo_on_one_node_and_on_two_with_a_spare_server(cluster):
    (backend, wanted), _ = ray_train(cluster, "STRICT_PACK")
    assert backend == "gloo"
    assert ray_train(cluster, "STRICT_PACK", BYTEPS_DDP=1) == [["byteps", wanted]] * 2
    with jobs.Job(2, 1, cluster.lab) as job:
        job.start("scheduler")
        job.start("server", host=2)
        results = ray_train(cluster, "STRICT_SPREAD", BYTEPS_DDP=1, **job.variables)
        job.succeed()
    assert results == [["byteps", wanted]] * 2


def test_the_example(cluster):
    output = cluster.start([sys.executable, jobs.ROOT / "example/ray/fit_line.py"]).succeed()
    assert all(f"rank {rank}: [1.0, -2.0, 3.0]" in output for rank in range(2)), output
