"""What an engine's ranks run in test_engines.py: engine_rank.py STEP..."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np

import byteps_like.numpy as bps
from byteps_like import _basics

ENGINE_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
TASK = next((int(os.environ[name]) for name in ENGINE_RANKS if name in os.environ), None)


def report():
    bps.init()
    total = bps.allreduce(np.full(100_000, bps.rank() + 1.0), op=bps.Sum)
    assert (total == bps.size() * (bps.size() + 1) / 2).all()
    line = {"place": [bps.rank(), socket.gethostname(), bps.local_rank(), bps.local_size()]}
    line |= {"task": TASK, "size": bps.size(), "has_token": bool(_basics.job_settings().token)}
    line["threads"] = [os.environ.get(f"{name}_THREADS") for name in ("OMP_NUM", "TF_NUM_INTRAOP")]
    os.write(1, f"REPORT {json.dumps(line)}\n".encode())


def traffic():
    for _ in range(4):
        bps.allreduce(np.ones(500_000))


def leave():
    bps.shutdown()


def child():
    """It is no rank, although it has the task's variables."""
    if TASK == 0:
        code = "import byteps_like.numpy as bps; bps.init(); assert bps.size() == 1"
        subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def mpi():
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allgather(TASK) == list(range(MPI.COMM_WORLD.size))


def no_frameworks():
    assert not sys.modules.keys() & {"torch", "mpi4py"}


def last_is_absent():
    if TASK == 2:
        time.sleep(600)


def first_is_absent():
    if TASK == 0:
        time.sleep(600)


def ports_are_taken():
    if TASK == 0:
        taken.append(socket.create_server(("", int(os.environ["MASTER_PORT"]) + 1)))


def backend():
    import torch
    import torch.distributed as dist

    dist.init_process_group("byteps")
    dist.all_reduce(total := torch.ones(3))
    assert (dist.get_rank(), total[0]) == (TASK, bps.size())
    assert int(os.environ["LOCAL_RANK"]) == bps.local_rank()
    assert torch.get_num_threads() <= int(os.environ["OMP_NUM_THREADS"])


taken = []
for step in sys.argv[1:]:
    globals()[step]()
