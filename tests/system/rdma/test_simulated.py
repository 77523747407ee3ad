"""Jobs on the simulated fabric of tests/benchmarks/fabric. No real time enters these figures."""

import pytest
from simulated_fabric import simulate


@pytest.fixture(scope="module")
def program(native):
    return native("fabric")


@pytest.mark.parametrize("spares", [0, 4])
@pytest.mark.parametrize("efa", [0, 1])
def test_a_far_and_fast_link_is_kept_full(program, spares, efa):
    job = simulate(program, hosts=4, spares=spares, gbit=400, delay_us=75, efa=efa)
    assert job.share_of_limit > 0.9
    assert job.copies < 2.05


def test_a_worker_loads_all_of_its_ports_towards_servers_with_one(program):
    job = simulate(program, hosts=2, spares=16, ports=8, threads=3, buckets=8)
    assert job.workers["imbalance"] < 0.1


def test_a_staged_tensor_is_never_copied_on_verbs(program):
    job = simulate(program, hosts=4, gbit=400, delay_us=75, pinned=1)
    assert job.copies == 0
    assert job.share_of_limit > 0.9
