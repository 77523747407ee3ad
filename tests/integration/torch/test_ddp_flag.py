"""`bps run --ddp` and BYTEPS_DDP, and what DDP's buckets look like in the usual tools."""

import sys

import jobs
import pytest
from jobs import BPS, Job, Process

NAMES_OTHER_BACKENDS = """
import os, sys, time, torch, torch.distributed as dist
from torch.distributed import init_process_group

init_process_group("nccl")
groups = [None, dist.new_group(backend="nccl"), dist.new_group(), dist.new_group(backend="gloo")]
assert list(map(dist.get_backend, groups)) == ["byteps", "byteps", "byteps", "gloo"]
for group in groups:
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == 2
assert (os.environ["ACCELERATE_USE_CPU"], os.environ["GROUP_RANK"]) == ("true", "0")

layers = torch.nn.Sequential(*(torch.nn.Linear(600, 600, bias=False) for _ in range(2)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
for _ in range(2):  # DDP then has its final buckets.
    model(torch.ones(600)).sum().backward()

def dawdle(gradient):
    time.sleep(4 * dist.get_rank())

layers[0].weight.register_hook(dawdle)
with torch.profiler.profile() as profile:
    dist.barrier(groups[-1])
    model(torch.ones(600)).sum().backward()
    if dist.get_rank() == 0:  # It is still in flight when the profiler stops.
        work = dist.broadcast(torch.ones(1), 0, async_op=True)
dist.barrier(groups[-1])
work.wait() if dist.get_rank() == 0 else dist.broadcast(torch.ones(1), 0)
events = [event for event in profile.events() if event.name.startswith("byteps:")]
wanted = ["byteps:all_reduce"] * 2 + ["byteps:broadcast"] * (dist.get_rank() == 0)
assert [event.name for event in events] == wanted
assert dist.get_rank() or events[1].time_range.elapsed_us() > 1e6, "it ended at its submission"
dist.destroy_process_group()
"""


def test_a_script_for_nccl_runs_on_our_backend_and_its_buckets_show(tmp_path):
    (script := tmp_path / "script.py").write_text(NAMES_OTHER_BACKENDS)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "BYTEPS_STALL_WARNING": 1}
    with Process([BPS, "run", "--ddp", "-np", 2, sys.executable, script], variables) as job:
        output = job.succeed()
    assert (
        '"gradient bucket 1" has waited' in output
        and 'last submitted "gradient bucket 0"' in output
    )
    assert 'keeps others waiting for "gradient bucket 1"' in output and "in dawdle" in output


IGNORES_ITS_GROUP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
torch.optim.SGD([torch.ones(1)]).step()
"""


def test_a_step_that_no_exchange_has_preceded_is_refused():
    with Process([BPS, "run", "--ddp", "-np", 2, sys.executable, "-c", IGNORES_ITS_GROUP]) as job:
        jobs.all_fail_with([job], "would train separate models", "Lightning", seconds=300)


def test_under_another_launcher_a_rank_that_forms_no_group_fails_but_not_its_child():
    child = [sys.executable, "-c", "import torch"]
    code = (
        f"import subprocess, torch; subprocess.run({child}, check=True); print('the child is well')"
    )
    variables = {"BYTEPS_DDP": 1, "RANK": 1, "WORLD_SIZE": 2}
    with Process([sys.executable, "-c", code], variables) as rank:
        jobs.all_fail_with([rank], "the child is well", "without forming a process", seconds=300)


NOTHING = [sys.executable, "-c", ""]
EXCHANGE = [sys.executable, "-c", "import byteps_like.numpy as bps; bps.init(); bps.barrier()"]


@pytest.mark.parametrize("hosts", [["-np", 2], ["-H", "localhost:2"]], ids=["here", "agents"])
@pytest.mark.parametrize(
    ("flags", "command", "status", "last_line"),
    [
        (["--ddp"], NOTHING, 1, "ended without forming a process group"),
        (["--ddp"], jobs.INIT, 0, "each has its own model"),
        ([], jobs.INIT, 0, "No rank has exchanged anything through byteps_like. To run a script"),
        ([], EXCHANGE, 0, "2 ranks on 1 host"),
    ],
)
def test_the_last_line_tells_of_a_job_that_exchanged_nothing(
    hosts, flags, command, status, last_line
):
    with Process([BPS, "run", *flags, *hosts, *command]) as job:
        assert job.wait() == status and last_line in job.output.splitlines()[-1]


def test_what_keeps_the_flag_from_working_is_refused():
    variables = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
    with Process([BPS, "run", "--ddp", "-np", 2, *NOTHING], variables) as job:
        jobs.all_fail_with([job], "TORCH_DEVICE_BACKEND_AUTOLOAD forbids")
    with Job(2, BYTEPS_DDP=1) as job:
        jobs.all_fail_with([job.start("worker", NOTHING)], "BYTEPS_DDP needs DMLC_WORKER_ID")
    with Job(1, BYTEPS_DDP=1) as job:
        worker = job.start("worker", NOTHING, BYTEPS_LOCAL_SIZE=2)
        jobs.all_fail_with([worker], "ended without forming a process group")
