"""A van that cannot work stops every role at its start, with the cause and the next step."""

import shutil
import sys
from pathlib import Path

import jobs
import pytest
from jobs import INIT, Job, all_fail_with
from van_checks import check_refused

import byteps_like

FABRIC = {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "tcp"}
no_device = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")), reason="needs a host without RDMA devices"
)


@no_device
@pytest.mark.parametrize("value", ["1", "ibverbs"])
def test_no_device(value):
    check_refused("DMLC_ENABLE_RDMA", "no RDMA device", "ibverbs-providers", DMLC_ENABLE_RDMA=value)


@no_device
def test_libfabric_does_not_fall_back_to_tcp():
    texts = "DMLC_ENABLE_RDMA", "no EFA", "EFA installer", "tcp;ofi_rxm", "FI_PROVIDER"
    check_refused(*texts, DMLC_ENABLE_RDMA="fabric", FI_PROVIDER="")


@no_device
def test_a_provider_that_is_not_there():
    check_refused("no device for FI_PROVIDER=efa", DMLC_ENABLE_RDMA="fabric", FI_PROVIDER="efa")


def loaded_libraries():
    return Path("/proc/self/maps").read_text()


def test_tcp_loads_neither_library():
    for mappings in jobs.run(loaded_libraries, ranks=[1, 1]):
        assert "_core." in mappings
        assert not any(name in mappings for name in ("libibverbs", "libfabric", "_van_"))


@pytest.mark.parametrize(
    ("value", "library", "package"),
    [("1", "libibverbs.so.1", "libibverbs1"), ("fabric", "libfabric.so.1", "libfabric1")],
)
def test_a_library_that_cannot_be_loaded(tmp_path, value, library, package):
    (tmp_path / library).touch()
    texts = "DMLC_ENABLE_RDMA", library, "Install", package
    check_refused(*texts, DMLC_ENABLE_RDMA=value, LD_LIBRARY_PATH=tmp_path)


@pytest.mark.parametrize(
    ("value", "package"), [("1", "libibverbs-dev"), ("fabric", "libfabric-dev")]
)
def test_a_van_that_was_not_built(tmp_path, value, package):
    without_vans = shutil.ignore_patterns("_van_*", "_launcher")
    shutil.copytree(
        Path(byteps_like.__file__).parent, tmp_path / "byteps_like", ignore=without_vans
    )
    with Job(2, 1, DMLC_ENABLE_RDMA=value, PYTHONPATH=tmp_path) as job:
        for role in ("scheduler", "server"):
            job.start(role, ["-c", "import byteps_like.server"], launcher=[sys.executable])
        for _ in range(2):
            job.start("worker", INIT, launcher=[])
        all_fail_with(job.roles, "DMLC_ENABLE_RDMA", "built without it", package)


@pytest.mark.parametrize("who", ["scheduler", "server", "worker", "all"])
def test_an_unknown_value(who):
    with Job(2, 1) as job:
        for role in ("scheduler", "server", "worker", "worker"):
            job.start(role, INIT, DMLC_ENABLE_RDMA="ucx" if who in (role, "all") else None)
        all_fail_with(job.roles, "DMLC_ENABLE_RDMA is 'ucx'", "ibverbs", "fabric")


def test_a_role_that_cannot_start_does_not_wait_for_the_scheduler():
    with Job(2, 1, DMLC_ENABLE_RDMA="yes") as job:
        all_fail_with([job.start("server")], "DMLC_ENABLE_RDMA is 'yes'", seconds=20)


def test_roles_that_chose_different_vans():
    with Job(2, 1, **FABRIC) as job:
        job.start("scheduler")
        job.start("server", DMLC_ENABLE_RDMA=None)
        for _ in range(2):
            job.start("worker", INIT)
        all_fail_with(job.roles, "DMLC_ENABLE_RDMA is 0 or unset (TCP) for a server", "but fabric")


def test_roles_that_chose_different_providers():
    with Job(2, **FABRIC) as job:
        job.start("scheduler")
        for provider in ("tcp", "shm"):
            job.start("worker", INIT, FI_PROVIDER=provider)
        all_fail_with(job.roles, "(shm)", "(tcp;ofi_rxm)", "FI_PROVIDER")


def test_too_little_memory_for_the_threads():
    variables = {"BYTEPS_IO_THREADS": 3, "BYTEPS_RDMA_MEMORY_MB": 8}
    check_refused(
        "BYTEPS_RDMA_MEMORY_MB is 8",
        "need 12",
        BYTEPS_SERVER_ENGINE_THREAD=1,
        **variables,
        **FABRIC,
    )
