"""`bpslaunch`: how many ranks it starts, which variables they get, and bad input."""

import os
import sys

import jobs
import pytest
from jobs import BPSLAUNCH, Process

import byteps_like
from byteps_like._host.gpus import visible_gpus

WORKER = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1}


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 3),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1,2", "CUDA_VISIBLE_DEVICES": "2, 0"}, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1,2", "BYTEPS_LOCAL_SIZE": 4}, 4),
    ],
)
def test_how_many_ranks_a_worker_starts(monkeypatch, variables, count):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command = [BPSLAUNCH, "echo $BYTEPS_LOCAL_RANK/$BYTEPS_LOCAL_SIZE"]
    with Process(command, WORKER | variables) as launcher:
        assert sorted(launcher.succeed().split()) == [f"{rank}/{count}" for rank in range(count)]


def test_ranks_get_the_variables_of_torch_distributed():
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"
    names += " HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK HOROVOD_LOCAL_SIZE"
    command = [BPSLAUNCH, "echo " + " ".join(f"${name}" for name in names.split())]
    job = WORKER | {"DMLC_NUM_WORKER": 3, "DMLC_WORKER_ID": 1, "BYTEPS_LOCAL_SIZE": 2}
    job |= {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": 9000}
    for own, master in (
        ({}, "127.0.0.1 9001"),
        ({"MASTER_ADDR": "localhost", "MASTER_PORT": 7}, "localhost 7"),
    ):
        with Process(command, job | own) as launcher:
            lines = sorted(launcher.succeed().splitlines())
        assert lines == [f"{place} {master} {place}" for place in ("2 6 0 2", "3 6 1 2")]


def told_after_init():
    names = "RANK", "WORLD_SIZE", "HOROVOD_RANK", "HOROVOD_SIZE"
    return [int(os.environ[name]) for name in names]


def test_init_corrects_the_guesses_of_uneven_workers():
    assert jobs.run(told_after_init, ranks=[1, 2]) == [[rank, 3] * 2 for rank in range(3)]


def test_the_version_needs_no_role():
    with Process([BPSLAUNCH, "--version"]) as launcher:
        assert launcher.succeed() == f"{byteps_like.__version__}\n"


def test_a_rank_that_freezes_before_its_command_starts(tmp_path):
    helper = tmp_path / "freezes.py"
    helper.write_text("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    script = "import sys; from byteps_like._launcher.bpslaunch import main\n"
    script += "from byteps_like._launcher.local import exec_helper\n"
    script += f"exec_helper.__file__ = {str(helper)!r}\n"
    job = WORKER | {"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_TIMEOUT": 1}
    with Process([sys.executable, "-c", script + "sys.exit(main())", "true"], job) as launcher:
        jobs.all_fail_with([launcher], "Local rank", "silent for more than BYTEPS_TIMEOUT")


def test_gpus_are_counted_from_their_devices_unless_a_variable_lists_them(tmp_path):
    for name in ("nvidia0", "nvidia3", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    assert visible_gpus({}, tmp_path) == 2
    for no_list in ("all", "void", "", "nvidia.com/gpu=all", "/var/run/nvidia-container-devices"):
        assert visible_gpus({"NVIDIA_VISIBLE_DEVICES": no_list}, tmp_path) == 2
    for listed, count in (("none", 0), ("GPU-8de47821", 1), ("0:0,0:1,1:0", 3)):
        assert visible_gpus({"NVIDIA_VISIBLE_DEVICES": listed}, tmp_path) == count
    assert (
        visible_gpus({"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}, tmp_path) == 0
    )
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "3,-1,0"}, tmp_path) == 1
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, tmp_path) == 0


@pytest.mark.parametrize(
    ("command", "variables", "text"),
    [
        ([BPSLAUNCH, "true"], {}, "DMLC_ROLE is not set"),
        ([BPSLAUNCH], WORKER, "needs a command"),
        ([BPSLAUNCH, "true"], WORKER | {"DMLC_NUM_WORKER": 2}, "DMLC_PS_ROOT_URI is not set"),
        ([BPSLAUNCH], {"DMLC_ROLE": "scheduler"}, "DMLC_NUM_WORKER is not set"),
        ([sys.executable, "-c", "import byteps_like.server"], {}, "DMLC_ROLE must be server"),
        ([BPSLAUNCH, "true"], WORKER | {"BYTEPS_ENABLE_ASYN": 1}, "BYTEPS_ENABLE_ASYNC? Rename it"),
    ],
)
def test_bad_input_gets_one_line(command, variables, text):
    with Process(command, variables) as process:
        assert process.wait(30) == 1
        (line,) = process.output.splitlines()
    assert text in line
