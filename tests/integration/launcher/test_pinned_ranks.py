"""`bps run` gives each rank cores of its own."""

import json
import os
import sys

from jobs import BPS, Process

from byteps_like._host.processors import read_processors


def test_real_ranks_are_pinned_and_pytorch_follows():
    script = "import os, torch; print([torch.get_num_threads(), *os.sched_getaffinity(0)])"
    with Process(
        [BPS, "run", "-np", 2, sys.executable, "-c", script], {"OMP_NUM_THREADS": ""}
    ) as job:
        (threads, *first), (_, *second) = map(json.loads, job.lines_of_ranks())
    processors = read_processors()
    assert {*first, *second} == os.sched_getaffinity(0)
    assert not {*first} & {*second} or len(processors.cores) == 1
    assert threads == max(int(min(len(processors.cores), processors.quota)) // 2, 1)
