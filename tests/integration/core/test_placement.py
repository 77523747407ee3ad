"""How many bytes cross each host's link, by the switch's own counters."""

import numpy as np
import pytest
from jobs import Job, Program, run

import byteps_like.numpy as bps

SIZE = 4 << 20


def one_sum():
    assert (bps.push_pull(np.ones(SIZE // 4, np.float32), name="x") == 1).all()


def one_broadcast():
    tensor = np.full(SIZE, bps.rank(), np.uint8)
    bps.broadcast_parameters([tensor], root_rank=1)
    assert (tensor == 1).all()


def traffic(lab, function, ranks, server_hosts, *arguments):
    """Run a job, and return what each host has sent and received, in units of SIZE."""
    program = Program(function, *arguments)
    with Job(len(ranks), len(server_hosts), lab, BYTEPS_LOSSLESS="off") as job:
        job.start_all(program.command, ranks, server_hosts).succeed()
    return np.array([lab.traffic(host) for host in range(lab.hosts)]) / SIZE


def resent(lab):
    return lab.resent_bytes() / SIZE


@pytest.mark.parametrize(
    ("ranks", "server_hosts", "loads"),
    [
        pytest.param([1] * 4, [], [1.5] * 4, id="no server"),
        pytest.param([1] * 4, [4, 5], [1.2] * 6, id="two spares"),
        pytest.param([1] * 3, [3, 4, 5], [1] * 6, id="as many spares as hosts"),
        pytest.param([3, 2], [], [1, 1], id="ranks sum on their host first"),
        pytest.param([2] * 3, [0, 1, 2], [4 / 3] * 3, id="a server on each worker host"),
        pytest.param([1] * 3, [0], [4 / 3] * 3, id="one badly placed server"),
        pytest.param([1] * 3, [0, 3, 3], [1.2] * 4, id="two servers on one spare host"),
    ],
)
def test_links_carry_what_the_model_says(netlab, ranks, server_hosts, loads):
    measured = traffic(lab := netlab(len(loads)), one_sum, ranks, server_hosts)
    np.testing.assert_allclose(measured, np.transpose([loads, loads]), rtol=0.06, atol=resent(lab))


def sums_that_tell_ranks_apart():
    for length in (1, 300_001):
        ramp = np.arange(length, dtype=np.int64)
        total = bps.push_pull(ramp + (1 << bps.rank()), False, "x")
        np.testing.assert_array_equal(total, 48 * ramp + (1 << 48) - 1)


def test_48_ranks_on_12_hosts_with_4_spares(netlab):
    lab = netlab(16)
    run(sums_that_tell_ranks_apart, ranks=[4] * 12, servers=4, lab=lab)
    assert all(min(lab.traffic(spare)) > 1 << 20 for spare in range(12, 16))


def test_a_broadcast_crosses_each_link_once(netlab):
    wanted = [[1, 0], [0.5, 1], [0.5, 1], [0, 0]]
    measured = traffic(lab := netlab(4), one_broadcast, [2, 1, 2], [3])
    np.testing.assert_allclose(measured, wanted, atol=0.06 + resent(lab))


def one_collective(kind):
    rank, quarter = bps.rank(), np.ones(SIZE // 4, np.uint8)
    if kind == "allgather":
        bps.allgather(quarter)
    elif kind == "lopsided allgather":
        bps.allgather(np.ones(SIZE * (rank == 0), np.uint8))
    elif kind == "reducescatter":
        bps.reducescatter(np.ones(SIZE, np.uint8), op=bps.Max)
    elif kind == "alltoall":
        bps.alltoall(np.ones(SIZE, np.uint8))
    elif kind == "to the next":
        bps.alltoall(quarter, [len(quarter) * (other == (rank + 1) % 4) for other in range(4)])
    elif rank % 2:
        bps.allreduce(np.ones(SIZE, np.uint8), process_set=bps.ProcessSet([1, 3]))


@pytest.mark.parametrize(
    ("kind", "ranks", "loads"),
    [
        ("allgather", [1] * 4, [[0.75, 0.75]] * 4),
        ("allgather", [3, 1], [[0.75, 0.25], [0.25, 0.75]]),
        ("lopsided allgather", [1] * 4, [[1, 0], *[[2 / 3, 1]] * 3]),
        ("reducescatter", [1] * 4, [[0.75, 0.75]] * 4),
        ("reducescatter", [3, 1], [[0.25, 0.75], [0.75, 0.25]]),
        ("alltoall", [1] * 4, [[0.75, 0.75]] * 4),
        ("to the next", [2, 1, 1], [[0.25, 0.25]] * 3),
        ("a process set", [1] * 4, [[0, 0], [1, 1]] * 2),
    ],
)
def test_a_collective_moves_only_the_bytes_that_it_needs(netlab, kind, ranks, loads):
    measured = traffic(lab := netlab(len(ranks)), one_collective, ranks, [], kind)
    np.testing.assert_allclose(measured, loads, atol=0.06 + resent(lab))


def sums_of_noise():
    noise = np.random.default_rng(bps.rank()).standard_normal(SIZE // 4, np.float32)
    noise.reshape(-1, 256)[:, :64] = 0  # Runs of zeros, as behind a ReLU.
    results = {bps.push_pull(noise, name="x").tobytes() for _ in range(14)}
    assert len(results) == 1, "the shares changed a bit of the result"


def test_a_slow_spare_loses_its_share_and_changes_no_bit(netlab):
    lab = netlab(4, 200)
    lab.limit(3, 10)
    program = Program(sums_of_noise)
    with Job(3, 1, lab) as job:
        job.start_all(program.command).succeed()
    full_share = 14 * 1.2 * SIZE
    assert 0 < lab.traffic(3)[0] < full_share / 3
