"""Keeps the ranks of a host from each starting a thread for every core."""

from __future__ import annotations

import os
import sys

import psutil

from .processors import read_processors


def share_threads(local_size: int) -> None:
    """Limit the frameworks' threads to this rank's share of the cores, unless the user has chosen.

    This is for ranks of srun and mpirun. The frameworks take the limit only from the environment.
    """
    processors = read_processors()
    share = str(processors.threads_for_each(local_size))
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    chosen = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
    if not os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip():
        os.environ["TF_NUM_INTRAOP_THREADS"] = chosen if chosen.isdigit() else share
    if chosen:
        return
    os.environ["OMP_NUM_THREADS"] = share
    # torch has read the variable already, and does not say whether its count is still its own.
    whole = {len(processors.cores), len(processors.cpus), os.cpu_count(), psutil.cpu_count(False)}
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() in whole:
        torch.set_num_threads(min(int(share), torch.get_num_threads()))
