"""The sections on what a lost role costs."""

import time

import faults
import numpy as np
from jobs import wait_until
from netlab import Cluster
from ranks import noise
from report import Table

import byteps_like.numpy as bps

TIMEOUT, TRIALS = 5, 3


def sum_a_model(directory):
    """Averages random bits. Every step must give exactly the result of the first."""
    tensor = noise.floats(2 << 20)
    first = bps.push_pull(tensor, name="model")
    noise.check(first, 1, bps.size())
    try:
        while not faults.must_stop(directory):
            assert np.array_equal(bps.push_pull(tensor, name="model"), first)
    except RuntimeError:
        (directory / f"raised{bps.rank()}").write_text(str(time.monotonic()))
        raise


def _strike(how, lab, host, process):
    {"killed": process.kill, "frozen": process.suspend, "unplugged": lambda: lab.unplug(host)}[
        how
    ]()


def _cost_of_a_server(how):
    """Returns the time lost, and the time of a step with the remaining spare servers.

    The time lost is that of the ten steps around the loss, less ten of the later steps.
    """
    with Cluster(8, 500) as lab, faults.Training(4, 4, lab, BYTEPS_TIMEOUT=TIMEOUT) as job:
        job.begin(1, sum_a_model).wait_for_steps(10)
        last, server = len(job.step_times()) - 1, job.servers[0]
        job.survive(server, lambda: _strike(how, lab, 4, server.family()[0]))
        job.wait_for_steps(20)
        times = job.step_times()
        job.finish()
    pace = np.median(np.diff(times[-10:]))
    return times[last + 10] - times[last] - 10 * pace, pace


def lost_servers(options):
    table = Table("The spare is", "Time lost, s", "Under", "A step afterwards, ms")
    for how, limit in (("killed", 1), ("frozen", TIMEOUT + 1), ("unplugged", TIMEOUT + 1)):
        lost, pace = max(_cost_of_a_server(how) for _ in range(TRIALS))
        table.add(how, f"{lost:.2f}", table.judge(limit, lost < limit), f"{pace * 1000:.0f}")
    return table


def _time_to_stop(role, how):
    """Returns the seconds until all other ranks have raised, and until all roles have exited."""
    with Cluster(5, 500) as lab:
        variables = {"BYTEPS_TIMEOUT": TIMEOUT, "DMLC_PS_ROOT_URI": lab.address(4)}
        with faults.Training(3, 1, lab, **variables) as job:
            job.scheduler_host = 4
            job.begin([2, 2, 1], sum_a_model)
            if role == "The scheduler":
                host, process, survivors = 4, job.roles.pop(0).family()[0], range(5)
            else:
                host, process, survivors = 2, job.workers[2].ranks()[0], range(4)
            began = time.monotonic()
            _strike(how, lab, host, process)
            wait_until(lambda: all(one.popen.poll() for one in job.roles), 60)
            exited = time.monotonic()
            raised = max(float((job.directory / f"raised{r}").read_text()) for r in survivors)
    return raised - began, exited - began


def lost_workers(options):
    table = Table(
        "Lost", "How", "All have raised, s (at most 7)", "All have exited, s (at most 12)"
    )
    for role in ("A rank", "The scheduler"):
        for how in ("killed", "frozen", "unplugged"):
            raised, exited = np.max([_time_to_stop(role, how) for _ in range(TRIALS)], axis=0)
            judged = (
                table.judge(f"{raised:.2f}", raised <= 7),
                table.judge(f"{exited:.2f}", exited <= 12),
            )
            table.add(role, how, *judged)
    return table
