"""torch.distributed on the backend "byteps", from a script that does not import this package."""

import sys
from contextlib import ExitStack
from pathlib import Path

import jobs
import pytest
from devices import DEVICES

SCRIPT = Path(__file__).with_name("stock_script.py")
PYTORCHS_TESTS = Path(__file__).with_name("pytorchs_tests.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def script(*checks, device="cpu"):
    return [SCRIPT, device, *checks]


def passed(processes, ranks):
    output = "".join(process.succeed() for process in processes)
    assert sorted(line for line in output.splitlines() if line.startswith("passed")) == [
        f"passed on rank {rank} of {ranks}" for rank in range(ranks)
    ], output


@pytest.mark.parametrize("device", DEVICES)
def test_every_call_and_the_stock_wrappers_with_spare_servers(device):
    """Hosts of different sizes, and a scheduler that assigns their numbers."""
    checks = "calls", "loose_ends", "any_source", "timeouts", "errors", "mixed", "ddp", "ddp_join"
    checks += "fsdp", "calls_on_one_tensor", "any_source_after_a_rank_has_finished"
    command = [sys.executable, *script(*checks, device=device)]
    with jobs.Job(2, 1, GLOO_SOCKET_IFNAME="lo") as job:
        job.start("scheduler")
        job.start("server")
        passed([job.start("worker", command, BYTEPS_LOCAL_SIZE=size) for size in (1, 3)], 4)
        job.succeed()


def test_the_scheduler_may_be_on_another_host_than_rank_0(netlab):
    with jobs.Job(2, 0, netlab(3)) as job:
        job.start("scheduler")
        command = [sys.executable, *script("plugin")]
        passed([job.start("worker", command, 1 + i, DMLC_WORKER_ID=i) for i in range(2)], 2)


def test_under_bps_run():
    checks = "plugin", "an_early_irecv", "a_timeout_above_the_stall_limit", "a_pause_is_no_timeout"
    command = [jobs.BPS, "run", "-np", 2, sys.executable, *script(*checks)]
    with jobs.Process(command, {"BYTEPS_STALL_TIMEOUT": 2.5}) as job:
        passed([job], 2)


def test_a_default_group_of_mixed_backends():
    command = [jobs.BPS, "run", "-np", 2, sys.executable, *script("ddp", "plugin")]
    variables = {"BACKEND": "cpu:gloo,cuda:byteps", "GLOO_SOCKET_IFNAME": "lo"}
    with jobs.Process(command, variables) as job:
        passed([job], 2)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("ranks", "passing", "skipped"), [(2, 91, 194), (4, 115, 170)])
def test_the_backend_tests_that_pytorch_ships(ranks, passing, skipped):
    """The numbers are Gloo's, on the PyTorch that ./dev installs. Most skips are for a GPU."""
    with jobs.Process([sys.executable, PYTORCHS_TESTS, "byteps", ranks]) as runner:
        assert f"{passing} passed, {skipped} skipped, 0 failed" in runner.succeed(1100)


def test_under_torchrun_on_one_host(netlab):
    command = [
        *TORCHRUN,
        "--nproc-per-node",
        2,
        "--master-port",
        29500,
        *script("ddp", "compiled_ddp", "plugin"),
    ]
    with jobs.Process(command, prefix=netlab(1).prefix(0)) as job:
        passed([job], 2)


@pytest.mark.parametrize(("servers", "first"), [(0, "calls"), (0, "init_first"), (1, "init_first")])
def test_under_torchrun_on_two_hosts(netlab, servers, first):
    lab = netlab(3)
    with jobs.Job(2, servers, lab) as job:
        if servers:
            job.start("scheduler")
            job.start("server", host=2)
        nodes = []
        for node, ranks in enumerate((2, 1)):
            command = [*TORCHRUN, "--nnodes", 2, "--node-rank", node, "--nproc-per-node", ranks]
            command += ["--master-addr", lab.address(0), *script(first, "plugin")]
            process = jobs.Process(command, job.variables if servers else {}, lab.prefix(node))
            nodes.append(job.enter_context(process))
        passed(nodes, 3)
        job.succeed()
    assert (lab.traffic(2)[1] > 100_000) == bool(servers)


def test_ranks_that_are_given_a_file_and_no_variables(tmp_path):
    with ExitStack() as stack:
        command = [sys.executable, *script("plugin")]
        methods = [
            {"INIT_METHOD": f"file://{tmp_path}/store?rank={r}&world_size=2"} for r in range(2)
        ]
        passed([stack.enter_context(jobs.Process(command, method)) for method in methods], 2)


def test_a_lost_rank_is_an_error_in_ddp_and_no_crash():
    with jobs.Job(2) as job:
        survivor, _ = job.start_all([sys.executable, *script("death")]).workers
        jobs.all_fail_with([survivor], "backward() raised", "rank 1")


SPAWNER = """
import time, torch

def rank(number, store):
    torch.distributed.init_process_group("byteps", store, rank=number, world_size=2)
    if number:
        raise ValueError("the real fault")
    time.sleep(600)

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, (f"file://{__file__}.store",), 2)
"""


def test_an_exception_under_spawn_ends_the_job(tmp_path):
    (tmp_path / "spawner.py").write_text(SPAWNER)
    with jobs.Process([sys.executable, tmp_path / "spawner.py"]) as process:
        jobs.all_fail_with([process], "the real fault")


@pytest.mark.parametrize("status", [0, 3])
def test_a_script_for_gloo_ends_its_job_by_its_status(status):
    code = "import sys, time, torch.distributed as dist; dist.init_process_group('gloo')\n"
    code += "dist.barrier()\n"  # Gloo fails a rank that is still connecting when its peer leaves.
    code += f"if {status} and dist.get_rank(): sys.exit({status})\n"
    code += f"time.sleep({status} * 200); dist.destroy_process_group()"
    with jobs.Job(2, GLOO_SOCKET_IFNAME="lo") as job:
        job.start_all([sys.executable, "-c", code])
        if status:
            jobs.all_fail_with([job.scheduler], "rank 1", "status 3")
            jobs.all_fail_with(job.workers)
        else:
            job.succeed()
