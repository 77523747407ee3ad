"""Tables outlive lost servers and ranks, and move to new servers, without changing a bit."""

import os
import signal

import faults
import jobs
import numpy as np
import pytest
from faults import Training
from jobs import Job, Program, all_fail_with
from table_jobs import RESTORED, count_elastically, processes_of, train_tables

import byteps_like
import byteps_like.numpy as bps


def assert_undisturbed(results, ranks):
    ((steps, bits),) = set(results)
    assert jobs.run(train_tables, None, steps, ranks=ranks, servers=1)[0] == (steps, bits)


def test_servers_are_killed_added_and_asked_to_leave():
    with Training(2, 3, BYTEPS_SERVER_ENGINE_THREAD=2, BYTEPS_GRACE_PERIOD=3600) as job:
        first, second, third = job.begin([2, 1], train_tables).servers
        job.survive(first, first.popen.kill, RESTORED)
        job.survive(second, second.popen.kill, RESTORED)  # The third now has everything.
        for _ in range(3):  # The last one stands by for sums, and holds rows all the same.
            job.survive(None, lambda: job.servers.append(job.start("server")), RESTORED)
        fourth, fifth, _ = job.servers[3:]
        for leaving in (third, fourth):
            job.survive(leaving, leaving.popen.terminate, RESTORED)
        for server in (third, fourth, fifth):
            job.lost.append(server)
            server.popen.kill()
        job.wait_for_steps()
        assert_undisturbed(job.finish(), [2, 1])


def test_servers_are_frozen_and_cut_off(netlab):
    lab = netlab(6)
    with Training(2, 4, lab, BYTEPS_TIMEOUT=4) as job:
        frozen, unplugged, cut, _ = job.begin(1, train_tables).servers
        job.survive(frozen, lambda: frozen.popen.send_signal(signal.SIGSTOP), RESTORED)
        job.survive(unplugged, lambda: lab.unplug(3), RESTORED)
        job.survive(cut, lambda: lab.cut(1, 4), RESTORED)  # Only one rank cannot reach it.
        assert_undisturbed(job.finish(), [1, 1])


def train_a_wide_table(directory):
    table, ids = bps.Table("wide", 16384, "sum"), np.arange(2048)
    if bps.rank() == 0:
        table.assign(ids, np.ones((2048, 16384), np.float32))
    bps.barrier()
    while not faults.must_stop(directory):
        table.push(ids[:0], np.ones((0, 16384)))  # The full server would refuse any row.
        table.step()
    assert (table.pull(ids) == 1).all()


def test_a_new_server_without_room_leaves_its_shards_where_they_are():
    with Training(1, 1, BYTEPS_FORCE_DISTRIBUTED=1) as job:
        job.begin(1, train_a_wide_table)
        job.servers += [job.start("server", BYTEPS_TABLE_MEMORY_MB=mb) for mb in (40, 1000)]
        job.wait_until(lambda: job.count("has no room for a copy") and job.count(RESTORED))
        job.wait_for_steps()
        job.finish()


def test_the_job_stops_when_a_shard_has_lost_every_copy():
    with Training(2, 3) as job:
        first, second, third = job.begin(1, train_tables).servers
        for how in (signal.SIGSTOP, signal.SIGKILL):
            first.popen.send_signal(how)
            second.popen.send_signal(how)
        all_fail_with([*job.workers, third, job.scheduler], "has lost every copy of", "server ")


@pytest.mark.parametrize("servers", [0, 3])
def test_tables_go_back_with_an_elastic_job(servers):
    def change(role, fault, ranks):
        restored = job.count(RESTORED)
        job.survive(role, fault, f"The job goes on with {ranks} rank")
        job.wait_until(lambda: servers or job.count(RESTORED) > restored)
        job.wait_for_steps(7)  # The new copies count from a commit on.

    with Training(3, servers, BYTEPS_MIN_RANKS=1) as job:
        first, second, third = job.begin([1, 1, 1], count_elastically).workers
        change(second, second.ranks()[0].kill, 2)
        change(None, lambda: job.start("worker", job.program.command, BYTEPS_LOCAL_SIZE=2), 4)
        if servers:
            job.survive(job.servers[0], job.servers[0].popen.kill, RESTORED)
        change(first, first.ranks()[0].kill, 3)
        change(third, third.ranks()[0].kill, 2)
        assert len(set(job.finish())) == 1


def lose_a_rank_after_a_load(folder):
    table, seen, is_victim = bps.Table("t", 1, "sum"), [], bps.rank() == 0

    def add(value):
        table.push([1], [[value / bps.size()]])
        table.step()

    @bps.elastic.run
    def train(state):
        seen.append((table.steps, table.pull([1, 2]).ravel().tolist()))
        if bps.size() == 3:
            add(3)
            bps.save_tables(folder)
            add(30)
            state.commit()
            with pytest.raises(
                byteps_like.UsageError, match=r'Only elastic.run can take table "t"'
            ):
                state.restore()
            with pytest.raises(byteps_like.UsageError, match="save the state with commit"):
                state.save()
            table.assign([2], [[5]])
            bps.load_tables(folder)
            add(300)
            if is_victim:
                os._exit(1)
            bps.barrier()

    train(bps.elastic.ObjectState())
    return seen


def test_a_load_and_a_write_are_undone_with_the_steps(tmp_path):
    program = Program(lose_a_rank_after_a_load, tmp_path)
    with jobs.Process([jobs.BPS, "run", "-np", 3, "--min-np", 2, *program.command]) as launcher:
        launcher.succeed()
    assert program.results() == [[(0, [0, 0]), (2, [33, 0])]] * 2


def lose_a_rank_while_another_waits(rows, width, epochs):
    """Each epoch has the steps of rank 0 and of the others. Rank 2 dies before its last join."""
    table, ids, seen = bps.Table("t", width, "sum"), np.arange(rows), []

    @bps.elastic.run
    def train(state):
        seen.append((table.steps, np.unique(table.pull(ids)).tolist()))
        if bps.size() == 2:
            return
        for epoch, (of_rank_0, of_others) in enumerate(epochs, 1):
            for _ in range(of_rank_0 if bps.rank() == 0 else of_others):
                table.push(ids, np.ones((rows, width)))
                table.step()
                state.commit()
            if epoch == len(epochs) and bps.rank() == 2:
                os._exit(1)
            bps.join()

    train(bps.elastic.ObjectState())
    return seen


def seen_after_a_loss_in_join(rows, width, epochs, **variables):
    """Returns the table's steps and distinct values, as each survivor then finds them."""
    program = Program(lose_a_rank_while_another_waits, rows, width, epochs)
    with Job(3, 1, BYTEPS_MIN_RANKS=2, **variables) as job:
        job.start_all(program.command)
        for role in (*job.workers[:2], *job.servers):
            role.succeed()
    return [seen[-1] for seen in program.results()]


def test_commits_during_a_join_do_not_fill_the_servers():
    """All logs together would take 160 MB, and the job goes back to before all of them."""
    seen = seen_after_a_loss_in_join(2000, 256, [(1, 80)], BYTEPS_TABLE_MEMORY_MB=80)
    assert seen == [(1, [3])] * 2


def test_a_table_goes_back_to_a_commit_that_other_ranks_have_missed():
    """Rank 0 makes its last commit alone, and the others make theirs while it waits."""
    assert seen_after_a_loss_in_join(100, 1, [(2, 1), (0, 3)]) == [(2, [4])] * 2


def first_use_after(flag):
    print("Started.", flush=True)
    jobs.wait_until(flag.exists)
    bps.Table("t", 1, "sum").pull([1])


def test_a_table_names_the_server_that_was_lost_before_its_first_use(tmp_path):
    program = Program(first_use_after, tmp_path / "go")
    with Job(2, 1) as job:
        job.start_all(program.command).workers[0].wait_for_output("Started.")
        job.servers[0].popen.kill()
        job.workers[0].wait_for_output("take over the server's share")
        (tmp_path / "go").touch()
        all_fail_with(job.workers, "every server is lost: server 0")


def resume_with_more(is_new):
    table, ids = bps.Table("t", 1, "sum"), np.arange(1000)
    if not is_new:
        table.push(ids, np.ones((1000, 1)))
        table.step()
        bps.suspend()
        bps.resume(num_workers=3, num_servers=0)
        assert (table.pull(ids) == 2).all()
    while table.steps < 2 or len({one for held in processes_of(table) for one in held}) < 3:
        table.push(ids, np.ones((1000, 1)))
        table.step()
    assert (table.pull(ids) == 3 * table.steps - 1).all()


def test_tables_outlast_suspend_and_resume():
    old, new = Program(resume_with_more, False), Program(resume_with_more, True)
    with Job(2) as job:
        job.start_all(old.command).workers[0].wait_for_output("2 ranks on 2 hosts")
        job.start("worker", new.command, DMLC_NUM_WORKER=3, DMLC_WORKER_ID=2)
        job.succeed()


def add_asynchronously(directory):
    weights = {"w": np.zeros(300_000, np.float32), "n": np.zeros(3, np.int64)}
    shared, steps = bps.AsyncWeights(weights), 0
    while not (directory / "stop").exists():
        shared.add({name: np.ones_like(array) for name, array in weights.items()})
        steps += 1
        faults.log_step(directory)
    bps.finish_async()
    total = bps.allreduce(np.int64(steps), op=bps.Sum)
    assert all((array == total).all() for array in weights.values())


def test_asynchronous_training_outlives_a_server_and_counts_each_change_once():
    with Training(3, 3) as job:
        job.begin(1, add_asynchronously).lose(job.servers[1], signal.SIGKILL)
        job.finish()
