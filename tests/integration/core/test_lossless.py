"""The lossless code: it changes no bit, and keeps bytes off the links."""

import hashlib

import jobs
import ml_dtypes
import numpy as np
import pytest

import byteps_like.numpy as bps

LENGTH = 150_001


def gradient(dtype, length=LENGTH):
    """Random values. "autocast" is float32 that was computed in bfloat16."""
    values = np.random.default_rng(bps.rank()).normal(0, 0.01, length)
    if dtype == "autocast":
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)
    return values.astype(dtype)


def with_odd_values(values):
    """Adds a NaN with a payload, an infinity, denormals, negative zeros and a run of zeros."""
    bits = values.view(f"u{values.itemsize}")
    sign = 1 << 8 * values.itemsize - 1
    bits[bps.rank()], bits[100:110], bits[200:300] = 2 * sign - 2, np.arange(10), sign
    values[7], values[50_000:90_000] = np.inf, 0
    return values


def hashes_of_every_collective():
    hashes = {}
    for dtype in ("float32", "autocast", "float16", ml_dtypes.bfloat16):
        own = with_odd_values(gradient(dtype))
        ids = np.random.default_rng(bps.rank()).integers(3000, size=1500)
        results = {
            "sum": bps.allreduce(own, op=bps.Sum),
            "average": bps.allreduce(own),
            "in place": bps.allreduce_(own.copy()),
            "scaled": bps.allreduce(own, prescale_factor=0.3, postscale_factor=7),
            "maximum": bps.allreduce(own, op=bps.Max),
            "reducescatter": bps.reducescatter(own),
            "allgather": bps.allgather(own),
            "alltoall": bps.alltoall(own[:150_000]),
            "broadcast": bps.broadcast(own, 1),
            "rows": bps.push_pull_rows(ids, own[1:].reshape(1500, 100), 3000)[1],
        }
        if bps.rank() == 1:
            assert results["broadcast"].tobytes() == own.tobytes()
        for name, result in results.items():
            hashes[str(dtype), name] = hashlib.sha256(result.tobytes()).hexdigest()
    return hashes


@pytest.mark.parametrize(("ranks", "servers"), [([1, 1, 1], 1), ([2, 1], 0)], ids=str)
def test_every_collective_has_the_bits_that_it_has_without_the_code(ranks, servers):
    on, off = (
        jobs.run(hashes_of_every_collective, ranks=ranks, servers=servers, BYTEPS_LOSSLESS=value)
        for value in ("on", "off")
    )
    assert on == off


def sent_by_this_host():
    with open("/sys/class/net/eth0/statistics/tx_bytes") as file:
        return int(file.read())


def bytes_of_each_collective():
    own, counts = gradient("autocast", 600_000), {}
    calls = {
        "average": lambda: bps.allreduce(own),
        "reducescatter": lambda: bps.reducescatter(own),
        "allgather": lambda: bps.allgather(own),
        "broadcast": lambda: bps.broadcast(own, 0),
        "rows": lambda: bps.push_pull_rows(np.arange(3000), own.reshape(3000, 200), 3000),
    }
    for name, call in calls.items():
        bps.barrier()
        before = sent_by_this_host()
        call()
        bps.barrier()
        counts[name] = sent_by_this_host() - before
    return counts


def test_by_default_a_slow_link_carries_far_fewer_bytes(netlab):
    """With three ranks, the average's division would fill the low bits if it came first."""
    lab = netlab(3, 200)
    coded, plain = (
        jobs.run(bytes_of_each_collective, ranks=[1, 1, 1], lab=lab, **variables)
        for variables in ({}, {"BYTEPS_LOSSLESS": "off"})
    )
    shares = {
        name: sum(host[name] for host in coded) / sum(host[name] for host in plain)
        for name in coded[0]
    }
    assert shares.pop("rows") < 0.7
    assert max(shares.values()) < 0.5, shares


def two_sums():
    for _ in range(2):
        before = sent_by_this_host()
        bps.allreduce(gradient("autocast"))
        bps.barrier()
    return (sent_by_this_host() - before) / (4 * LENGTH)


def test_a_link_is_not_coded_if_either_end_turns_the_code_off(netlab):
    program = jobs.Program(two_sums)
    with jobs.Job(2, 0, netlab(2, 200)) as job:
        job.start("scheduler")
        for host, value in enumerate(("on", "off")):
            job.start("worker", program.command, host, DMLC_WORKER_ID=host, BYTEPS_LOSSLESS=value)
        job.succeed()
    assert min(program.results()) > 0.9
