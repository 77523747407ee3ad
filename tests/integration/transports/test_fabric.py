"""Whole jobs over libfabric's software providers."""

import signal
import sys

import call_counts
import faults
import jobs
import pytest
import van_checks
from jobs import BPS, ROOT, Job, Process, Program, all_fail_with


@pytest.fixture(params=["tcp;ofi_rxm", "shm", "strict"])
def van(request, native):
    if not request.param.startswith("strict"):
        return {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": request.param}
    variables = {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "tcp"}
    variables["LD_PRELOAD"] = native("strict_fabric.so")
    # A job then has a second endpoint for its packets, as on EFA.
    return variables | {"STRICT_FABRIC_FREE_REGIONS": 1 if request.param == "strict" else None}


strict_only = pytest.mark.parametrize("van", ["strict"], indirect=True)


@pytest.fixture(scope="module")
def bits_over_tcp():
    return van_checks.trained_bits([2, 1, 1], 0)


@pytest.mark.parametrize("van", ["tcp;ofi_rxm", "shm", "strict", "strict, bound"], indirect=True)
def test_the_bits_are_those_of_tcp(van, bits_over_tcp):
    threads = {"BYTEPS_IO_THREADS": 2, "BYTEPS_SERVER_ENGINE_THREAD": 3}
    assert van_checks.trained_bits([2, 1, 1], 2, **van, **threads) == bits_over_tcp


def test_forked_children_do_no_harm(van):
    van_checks.check_forks(**van)


def test_a_killed_peer_is_named_at_once(van):
    van_checks.check_a_killed_peer(**van)


def test_a_frozen_peer_is_named(van):
    van_checks.check_a_frozen_peer(**van)


def test_the_job_outlives_its_servers(van):
    van_checks.check_lost_servers(**van)


def test_servers_may_be_killed_at_any_moment():
    script = ROOT / "tests/system/rdma/killed_servers.py"
    with Process([sys.executable, script, "--jobs", 8, "tcp", "shm"]) as jobs_with_kills:
        assert jobs_with_kills.succeed().count("8 of 8 jobs went on") == 2


@strict_only
def test_lost_servers_do_not_use_up_the_registered_memory(van):
    """Each server is frozen first, so that posts to it and grants for it stay open for ever."""
    with faults.Training(2, 1, BYTEPS_RDMA_MEMORY_MB=4, BYTEPS_TIMEOUT=3600, **van) as job:
        server = job.begin().servers[0]
        for _ in range(8):
            server.popen.send_signal(signal.SIGSTOP)
            job.wait_until_still()
            job.lose(server, signal.SIGKILL)
            server = job.replace()
        job.finish()


@strict_only
def test_a_role_exits_although_the_library_never_closes_its_endpoint(van):
    program = Program(van_checks.sum_until, signal.SIGKILL)
    with Job(2, STRICT_FABRIC_STUCK="close", **van_checks.NO_TIMEOUTS, **van) as job:
        survivor = job.start_all(program.command).workers[0]
        all_fail_with([survivor], "worker rank 1 (", "is gone", "an I/O thread has not stopped")


@strict_only
@pytest.mark.parametrize("role", ["server", "worker"])
def test_a_role_exits_with_the_cause_although_the_library_keeps_its_thread(van, role):
    program = Program(van_checks.sum_until, None)
    with Job(2, 1, BYTEPS_LOCAL_SIZE=1, **van_checks.NO_TIMEOUTS, **van) as job:
        job.start("scheduler")
        stuck = job.start(role, program.command, DMLC_WORKER_ID=0, STRICT_FABRIC_STUCK="write")
        job.start("server" if role == "worker" else "worker", program.command, DMLC_WORKER_ID=0)
        victim = job.start("worker", program.command, DMLC_WORKER_ID=1)
        stuck.wait_for_output("strict_fabric: stuck")
        victim.ranks()[0].kill()
        all_fail_with([stuck], "worker rank 1 (", "is gone", "an I/O thread has not stopped")


def test_an_idle_job_sleeps(van):
    assert max(jobs.run(van_checks.idle_share, ranks=[1, 1], **van)) < 0.01


@strict_only
@pytest.mark.parametrize("at_the_start", [True, False])
def test_a_fabric_that_loses_everything_while_tcp_works(van, tmp_path, at_the_start):
    cut, program = tmp_path / "cut", Program(van_checks.sum_until, None)
    with Job(2, BYTEPS_TIMEOUT=5, STRICT_FABRIC_CUT=cut, **van) as job:
        if at_the_start:
            cut.touch()
        job.start_all(program.command)
        if not at_the_start:
            job.workers[0].wait_for_output("running")
            cut.touch()
        all_fail_with(job.roles, "nothing got through", "from lo to lo", "fi_pingpong")


@strict_only
@pytest.mark.parametrize(("limit", "keys"), [(None, 400), (4, 40)])
def test_registered_memory_is_bounded_although_a_server_keeps_what_it_gets(van, limit, keys):
    variables = {"NUM_KEY_PER_SERVER": keys, "TOTAL_DURATION": 2, "BYTEPS_LOG_LEVEL": "info"}
    with Job(1, 1, BYTEPS_RDMA_MEMORY_MB=limit, **variables, **van) as job:
        job.start_all(["bench"], launcher=[BPS]).succeed()
        for role in (*job.servers, *job.workers):
            counts = van_checks.statistics(role.output)
            assert counts["received"] > keys
            # The threads of tables, which hold these keys, have a second budget.
            assert counts["registered_kib"] <= 2 * (limit or 256) * 1024


@strict_only
def test_a_server_sums_without_a_copy(van):
    program = Program(van_checks.sum_a_model, 128)
    with Job(2, 2, BYTEPS_LOG_LEVEL="info", **van) as job:
        job.start_all(program.command).succeed()
        for server in job.servers:
            counts = van_checks.statistics(server.output)
            assert counts["received"] > 100
            assert counts["copies"] == 0


@strict_only
@pytest.mark.parametrize(("ranks", "servers"), [(1, 0), (1, 2), (4, 0), (4, 2)])
def test_a_host_copies_each_byte_twice_for_each_rank(native, van, ranks, servers):
    """A starved job has chunks too small to be counted, so the lower bounds here are loose."""
    counts = call_counts.count(native("call_counter.so"), ranks, servers, van)
    assert 0.2 * ranks < counts.copies < 2.02 * ranks


@strict_only
def test_a_staged_tensor_is_sent_from_where_it_lies(native, van):
    counts = call_counts.count(native("call_counter.so"), 1, 2, van, is_pinned=True)
    assert 0.1 < counts.copies < 1.02


@pytest.mark.parametrize("van", ["tcp;ofi_rxm", "shm"], indirect=True)
def test_a_provider_that_needs_no_registration_needs_no_copy(native, van):
    assert call_counts.count(native("call_counter.so"), 1, 0, van).copies < 0.02


def test_ranks_on_one_machine_keep_to_shared_memory(van):
    program = Program(van_checks.train)
    with Job(2, 1, BYTEPS_ENABLE_IPC=None, BYTEPS_LOG_LEVEL="info", **van) as job:
        job.start_all(program.command).succeed()
        assert [van_checks.statistics(worker.output)["posts"] for worker in job.workers] == [0, 0]


def test_ctrl_c_still_reaches_python(van):
    program = Program(van_checks.sum_until, signal.SIGINT)
    with Job(2, **van) as job:
        all_fail_with(job.start_all(program.command).roles, "KeyboardInterrupt")


def test_the_benchmark_as_one_command(van):
    with Process([BPS, "bench", "100000"], {"TOTAL_DURATION": 10, **van}) as bench:
        assert "Application goodput" in bench.succeed()


def test_bps_run_keeps_the_van_on_one_machine_without_shared_memory():
    variables = {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "tcp", "BYTEPS_ENABLE_IPC": 0}
    with Process([BPS, "run", "-np", 2, "--servers", "localhost", *jobs.INIT], variables) as job:
        assert "over fabric" in job.succeed()
