"""Whole jobs on two Soft-RoCE devices. test_verbs.py runs this file in the guest."""

import functools
import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import jobs
import numpy as np
import pytest
import van_checks
from forked import ForkedRole
from guest import ADDRESSES, FABRIC, VERBS
from jobs import BPSLAUNCH, Job, Program, all_fail_with

# The emulated processor takes most of a minute to start roles that are not forks.
check_refused = functools.partial(van_checks.check_refused, seconds=jobs.WAIT_TIMEOUT)
SUMMED_BYTES = 3 * 4_000_000  # A lower bound on what van_checks.train sums.
MTU = 4096
TIMEOUT = 20  # The guest is slow, and other tests run beside it.


def counter(name):
    """Returns the value of a hardware counter on each device."""
    folders = [Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters") for device in ADDRESSES]
    for folder in folders:
        (folder / "lifespan").write_text("0")
    return np.array([int((folder / name).read_text()) for folder in folders])


def packets():
    return counter("rcvd_pkts")


def writes():
    """Returns each device's count of RDMA writes, provided that a device talks only to itself.

    Each send and each write uses up one receive, so writes = receives - sends.
    """
    return counter("rdma_recvs") - counter("rdma_sends")


@contextmanager
def changed(do, undo):
    """Runs the shell command `do` before the block, and `undo` after it."""
    subprocess.run(do, shell=True, check=True, timeout=60)
    try:
        yield
    finally:
        subprocess.run(undo, shell=True, check=True, timeout=60)


def locking(kib):
    """Returns the words before a command that limit its locked memory, even as root."""
    return ["setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={kib * 1024}"]


@pytest.fixture(scope="module", autouse=True)
def forked_roles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "role_class", ForkedRole)
        yield


@pytest.fixture
def launched_roles(monkeypatch):
    """Has the test's roles start and exit as a user's do, which takes many times as long."""
    monkeypatch.setattr(Job, "role_class", jobs.Process)


@pytest.fixture(scope="module")
def bits_over_tcp(forked_roles):
    return van_checks.trained_bits([1, 1], 0)


def train_and_count(bits_over_tcp, **variables):
    before = packets()
    assert van_checks.trained_bits([1, 1], 1, **variables) == bits_over_tcp
    return packets() - before


@pytest.mark.parametrize("van", [VERBS, FABRIC], ids=["verbs", "fabric"])
def test_both_live_devices_carry_a_job_with_the_bits_of_tcp(bits_over_tcp, van):
    add = "ip link add dead type veth peer unplugged && rdma link add rxe_dead type rxe netdev dead"
    with changed(add, "rdma link delete rxe_dead && ip link delete dead"):
        before = writes()
        assert sum(train_and_count(bits_over_tcp, **van)) * MTU > 2 * SUMMED_BYTES
        # Only writes are spread over the devices. Other packets take a link's first path, and
        # their number depends on timing.
        written = writes() - before
    assert min(written) > sum(written) / 4


def test_a_variable_narrows_the_devices_and_frees_the_address(bits_over_tcp):
    first, second = train_and_count(bits_over_tcp, DMLC_ENABLE_RDMA=1, BYTEPS_RDMA_DEVICES="rxe1")
    assert first == 0
    assert second * MTU > 2 * SUMMED_BYTES


def test_roles_on_different_devices(bits_over_tcp):
    before, program = packets(), Program(van_checks.train)
    with Job(2, BYTEPS_LOG_LEVEL="info", BYTEPS_RDMA_TRAFFIC_CLASS=106, **VERBS) as job:
        job.start("scheduler")
        for worker, device in enumerate(ADDRESSES):
            job.start("worker", program.command, DMLC_WORKER_ID=worker, BYTEPS_RDMA_DEVICES=device)
        job.succeed()
        assert "uses rxe1:1 (RoCE v2 on IPv4, GID 1, 198.18.0.2)." in job.roles[-1].output
    assert program.results() == [dense for dense, _ in bits_over_tcp]
    assert min(packets() - before) * MTU > SUMMED_BYTES


@pytest.mark.parametrize("van", [VERBS, FABRIC], ids=["verbs", "fabric"])
def test_forked_children_do_no_harm(launched_roles, van):
    van_checks.check_forks(**van)


def test_a_killed_peer_is_named_at_once():
    van_checks.check_a_killed_peer(**VERBS)


def test_a_frozen_peer_is_named():
    van_checks.check_a_frozen_peer(TIMEOUT, **VERBS)


def test_the_job_outlives_its_servers():
    van_checks.check_lost_servers(TIMEOUT, **VERBS)


@pytest.mark.parametrize(("van", "mib"), [(VERBS, 64), (FABRIC, 96)], ids=["verbs", "fabric"])
def test_the_kernel_sees_little_memory_pinned(van, mib):
    """ofi_rxm pins some 30 MiB of its own for each of the two endpoints."""
    pinned_kib = jobs.run(
        van_checks.sum_a_model, 128, ranks=[1, 1], BYTEPS_RDMA_DEVICES="rxe0", **van
    )
    assert 1024 < min(pinned_kib) <= max(pinned_kib) < mib * 1024


def test_a_staged_tensor_is_sent_and_received_in_place():
    program = Program(van_checks.sum_in_lasting_memory)
    with Job(2, BYTEPS_LOG_LEVEL="info", **VERBS) as job:
        job.start_all(program.command).succeed()
        for worker in job.workers:
            counts = van_checks.statistics(worker.output)
            assert counts["received"] > 30
            # The first results may find standing grants, which the first pushes have caused.
            assert counts["copies"] < counts["received"] / 4


def test_a_low_limit_on_locked_memory_gives_fewer_ports_and_threads_and_a_smaller_pool(
    bits_over_tcp,
):
    program = Program(van_checks.train)
    with Job(2, BYTEPS_IO_THREADS=3, **VERBS) as job:
        job.start_all(program.command, launcher=[*locking(2048), BPSLAUNCH]).succeed()
        for worker in job.workers:
            for text in ("only 1 of its ports", "1 of its 3 I/O threads", "a smaller pool"):
                assert worker.output.count(text) == 1, worker.output
            assert "may lock 2 MiB" in worker.output
    assert program.results() == [dense for dense, _ in bits_over_tcp]


def test_a_role_raises_its_soft_limit_on_locked_memory():
    prefix = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=65536:unlimited"]
    with Job(2, **VERBS) as job:
        job.start_all(jobs.INIT, launcher=[*prefix, BPSLAUNCH]).succeed()
        assert job.count("The RDMA van goes on with") == 0


def test_too_low_a_limit_on_locked_memory():
    texts = "cannot register 128 KiB with rxe0:1", "may lock 64 KiB (ulimit -l)", "--propagate=NONE"
    check_refused(*texts, prefix=locking(64), **VERBS)


def test_registration_fails_although_locked_memory_is_unlimited(tmp_path):
    limit = "rxe0 hca_object=4"  # The domain, the queues and the channel come before any region.
    do = (
        f"cd {tmp_path} && mount -t cgroup2 none . && cd {tmp_path} && "
        f"echo +rdma > cgroup.subtree_control && mkdir job && echo {limit} > job/rdma.max"
    )
    enter = ["sh", "-c", f'echo $$ > {tmp_path}/job/cgroup.procs && exec "$@"', "sh"]
    with changed(do, f"umount {tmp_path}"):
        check_refused("is unlimited for this process", "rdma.max", prefix=enter, **VERBS)


@pytest.mark.parametrize("van", [VERBS, FABRIC], ids=["verbs", "fabric"])
def test_an_address_of_no_rdma_port(van):
    texts = "127.0.0.1, belongs to no RDMA port", "198.18.0.1 (rxe0", "198.18.0.2 (rxe1"
    check_refused(*texts, **van | {"DMLC_NODE_HOST": None})


def test_an_efa_device_is_sent_to_libfabric():
    rename = "rdma dev set {} name {} && rdma dev set {} name {}"
    with changed(
        rename.format("rxe0", "efa_0", "rxe1", "efa_1"),
        rename.format("efa_0", "rxe0", "efa_1", "rxe1"),
    ):
        check_refused("efa_0 is an EFA device", "DMLC_ENABLE_RDMA=fabric", **VERBS)


def test_a_link_that_goes_down_ends_the_job_and_then_no_port_is_active():
    program = Program(van_checks.sum_until, None)
    with Job(2, DMLC_ENABLE_RDMA=1, BYTEPS_TIMEOUT=TIMEOUT) as job:
        job.start("scheduler")
        for device in ADDRESSES:
            job.start("worker", program.command, BYTEPS_RDMA_DEVICES=device)
        job.roles[1].wait_for_output("running")
        with changed(
            "ip link set eth0 down; ip link set eth1 down",
            "ip link set eth0 up; ip link set eth1 up",
        ):
            all_fail_with(job.roles, "ib_write_bw")
            assert "The RDMA port rxe0:1 has gone down." in job.roles[1].output
            # The reason is that of the last attempt to heal the link, however far that has come.
            ports = r"from rxe\d:1 to rxe\d:1|rxe\d:1 \(.*\) cannot connect to its peer's port"
            assert re.search(ports, job.roles[0].output)
            check_refused("no RDMA port is active: rxe0:1 is down", DMLC_ENABLE_RDMA=1)


def test_the_doctor_reads_the_ports_with_pyverbs():
    command = [*locking(8192), jobs.BPS, "doctor", "--json"]
    with jobs.Process(command, {"DMLC_ENABLE_RDMA": 1}) as doctor:
        assert doctor.wait() == 1
        result = json.loads(doctor.output)
    ports = [
        (p["name"], p["state"], p["mtu"], p["problem"]) for p in result["hosts"][0]["rdma_ports"]
    ]
    assert ports == [(f"{device}:1", "ACTIVE", MTU, "") for device in ADDRESSES]
    assert [finding["kind"] for finding in result["findings"]] == ["locked-memory"]
