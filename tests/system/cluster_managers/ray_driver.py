"""The drivers of test_ray.py, which must run on a netlab host: ray_driver.py CHECK."""

import os
import socket
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import ray
from jobs import wait_until
from ray.util import placement_group_table

import byteps_like
import byteps_like.numpy as bps
from byteps_like.ray import RayExecutor


def describe(scale):
    bps.init()
    total = bps.allreduce(np.full(500_000, scale * (bps.rank() + 1.0)), op=bps.Sum)
    position = bps.rank(), bps.local_rank(), bps.local_size(), set(total)
    return position, socket.gethostname(), dict(os.environ)


class Counter:
    def __init__(self, first):
        self.value = first + bps.rank()

    def step(self):
        self.value += 10
        return self.value


def actors_here(kind):
    """Returns the actors of this class on the driver's host, which is the one without GPUs."""
    found, here = [], os.readlink("/proc/self/ns/net")
    for process in psutil.process_iter(["cmdline"]):
        with suppress(OSError):
            is_actor = "".join(process.info["cmdline"] or ()).startswith(f"ray::{kind}")
            found += [process] * (is_actor and os.readlink(f"/proc/{process.pid}/ns/net") == here)
    return found


def nothing_is_left():
    def is_free():
        free, whole = ray.available_resources(), ray.cluster_resources()
        return all(free.get(name) == whole[name] for name in ("CPU", "GPU"))

    def are_removed():
        return all(group["state"] == "REMOVED" for group in placement_group_table().values())

    wait_until(is_free)
    wait_until(are_removed)
    wait_until(lambda: not actors_here("Server") + actors_here("Rank"))


def gpu_ranks_and_a_server():
    executor = RayExecutor(3, num_servers=1, use_gpu=True)
    os.environ["FI_LOG_LEVEL"] = "warn"
    executor.start(Counter, [100], extra_env_vars={"FLAVOUR": "plain"})
    positions, hosts, environs = zip(*executor.run(describe, kwargs={"scale": 2}), strict=True)
    assert sorted(hosts) == ["host1", "host1", "host2"]
    for rank, (host, environ) in enumerate(zip(hosts, environs, strict=True)):
        assert positions[rank] == (rank, hosts[:rank].count(host), hosts.count(host), {12})
        assert environ["CUDA_VISIBLE_DEVICES"] == {"host1": "0,1", "host2": "0"}[host]
        assert (environ["FLAVOUR"], environ["BYTEPS_TIMEOUT"]) == ("plain", "200")
        assert environ["FI_LOG_LEVEL"] == "warn"
        assert environ["OMP_NUM_THREADS"] == environ["TF_NUM_INTRAOP_THREADS"] == "1"
        assert len(environ["BYTEPS_JOB_TOKEN"]) == 64
    assert len(actors_here("Server")) == 1
    assert executor.execute(Counter.step) == [110, 111, 112]
    assert executor.execute(Counter.step) == [120, 121, 122]
    executor.shutdown()
    executor.shutdown()


def fail_on_rank_1():
    if bps.rank() == 1:
        raise KeyError("the real fault")
    if bps.rank() == 2:
        time.sleep(600)
    bps.barrier()


def failures():
    with RayExecutor(3) as executor:
        with pytest.raises(KeyError, match="the real fault"):
            executor.run(fail_on_rank_1)
        with pytest.raises(byteps_like.UsageError, match="has ended"):
            executor.run(print)
    nothing_is_left()
    with pytest.raises(byteps_like.ConfigError, match="num_servers is 3, but only 2 nodes"):
        RayExecutor(1, num_servers=3).start()
    with pytest.raises(byteps_like.ConfigError, match="did not start 1 ranks with 9 CPUs"):
        RayExecutor(1, cpus_per_worker=9).start(extra_env_vars={"BYTEPS_START_TIMEOUT": "1"})
    for arguments in ({"num_servers": -1}, {"cpus_per_worker": "2"}, {"gpus_per_worker": 1}):
        with pytest.raises(byteps_like.UsageError, match=min(arguments)):
            RayExecutor(1, **arguments)


if __name__ == "__main__":
    ray.init()
    globals()[sys.argv[1]]()
    nothing_is_left()
