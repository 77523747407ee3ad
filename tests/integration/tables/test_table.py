"""`bps.Table`: the ten rules, against a model in plain NumPy."""

import signal
import time

import jobs
import numpy as np
import pytest
from jobs import Job, Program, all_fail_with
from table_jobs import bits_of, contents, ids_of, take_step, train_tables

import byteps_like
import byteps_like.numpy as bps
from byteps_like._tables.holders import holders
from byteps_like._tables.registry import registry

OPTIONS = {
    "sum": {},
    "sgd": {"lr": 0.3},
    "adagrad": {"lr": 0.3, "lr_decay": 0.1, "initial_accumulator_value": 0.2, "eps": 0.01},
    "rowwise_adagrad": {"lr": 0.3, "eps": 0.01},
    "adam": {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01},
    "ftrl": {"lr": 0.3, "l1": 0.2, "l2": 0.1, "l2_shrinkage": 0.05, "beta": 0.5},
}


def by_definition(optimizer, step, w, m, v, g):
    """Returns a row and its state after a step, as the papers define the rule with OPTIONS."""
    if optimizer in ("sum", "sgd"):
        return (w + g * bps.size() if optimizer == "sum" else w - 0.3 * g), m, v
    if optimizer == "adagrad":
        v = v + g * g
        return w - 0.3 / (1 + (step - 1) * 0.1) * g / (np.sqrt(v + 0.2) + 0.01), m, v
    if optimizer == "rowwise_adagrad":
        v = v + np.mean(g * g)
        return w - 0.3 * g / (np.sqrt(v) + 0.01), m, v
    if optimizer == "adam":
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        return w - 0.1 * np.sqrt(1 - 0.9**step) / (1 - 0.8**step) * m / (np.sqrt(v) + 0.01), m, v
    before, after = np.sqrt(v + 0.1), np.sqrt(v + g * g + 0.1)
    m = m + g + 0.1 * w - (after - before) / 0.3 * w
    return (np.clip(m, -0.2, 0.2) - m) / ((after + 0.5) / 0.3 + 0.2), m, v + g * g


def pushes_of(rank, step, width):
    """A rank's pushes in a step. Rank 1 sometimes has none, and rank 0 has several."""
    random = np.random.default_rng([rank, step])
    count = 0 if rank == 1 and step % 2 else (3, 1, 2)[step % 3] if rank == 0 else 1
    return [
        (ids_of(rank, step + 100 * n, 40, 60), random.normal(size=(40, width)))
        for n in range(count)
    ]


def follow_the_definitions():
    for optimizer, width in zip(OPTIONS, (1, 3, 8, 19, 33, 5), strict=True):
        table = bps.Table(optimizer, width, optimizer, init=("normal", 0, 1), **OPTIONS[optimizer])
        every = np.arange(-30, 30) * 0x1234567_89ABCDEF
        rows = dict(zip(every.tolist(), table.pull(every).astype(float), strict=True))
        model = {one: (row, 0, 0) for one, row in rows.items()}
        assert len(table) == 0
        for step in range(1, 7):
            for ids, gradients in pushes_of(bps.rank(), step, width):
                table.push(ids, gradients)
            np.testing.assert_allclose(
                table.pull(every), [w for w, _, _ in model.values()], atol=2e-5
            )
            table.step()
            sums = {}
            for rank in range(bps.size()):
                for ids, gradients in pushes_of(rank, step, width):
                    for one, gradient in zip(ids.tolist(), gradients, strict=True):
                        sums[one] = sums.get(one, 0) + gradient / bps.size()
            model |= {
                one: by_definition(optimizer, step, *model[one], g) for one, g in sums.items()
            }
        np.testing.assert_allclose(table.pull(every), [w for w, _, _ in model.values()], atol=2e-5)
        assert table.steps == 6


@pytest.mark.parametrize(("ranks", "servers"), [(1, 0), (3, 0), ([2, 1], 2)])
def test_each_rule_follows_its_definition(ranks, servers):
    jobs.run(follow_the_definitions, ranks=ranks, servers=servers)


def test_the_bits_depend_on_no_server_and_no_thread():
    results = [
        jobs.run(train_tables, None, 12, ranks=[1, 1, 1], servers=servers, **threads)
        for servers, threads in [
            (0, {"BYTEPS_IO_THREADS": 2}),
            (1, {}),
            (3, {"BYTEPS_SERVER_ENGINE_THREAD": 3}),
        ]
    ]
    assert len({result for of_job in results for result in of_job}) == 1


def draw_first_values():
    ids = np.arange(20_000)
    normal = bps.Table("normal", 50, init=("normal", 1, 2), seed=3).pull(ids)
    assert abs(normal.mean() - 1) < 0.01
    assert abs(normal.std() - 2) < 0.01
    for bound, share in ((1, 0.6827), (2, 0.9545), (3, 0.9973)):
        assert np.mean(abs(normal - 1) < 2 * bound) == pytest.approx(share, abs=0.002)
    for some in (normal.T, normal[:2000].reshape(50, -1)):  # Columns, and runs of rows.
        assert abs(np.corrcoef(some) - np.eye(50)).max() < 0.1
    uniform = bps.Table("uniform", 50, init=("uniform", -1, 3)).pull(ids)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [-1, 0, 3], atol=0.01)
    assert (bps.Table("constant", 2, init=7).pull(ids) == 7).all()
    values = []
    for name, seed in (("a", 0), ("a", 0), ("a", 1), ("b", 0)):
        table = bps.Table(name, 2, seed=seed, init=("normal", 0, 1))
        values.append(tuple(table.pull([-(2**63), 2**63 - 1]).ravel().tolist()))
        table.close()
    assert values[0] == values[1]
    assert len(set(values)) == 3
    return values[0]


def test_first_values_are_a_pure_function_with_the_right_distribution():
    # Checkpoints leave out the rows that were never stored, so these must never change.
    values = -0.7559030055999756, 0.5378943681716919, -2.063856840133667, -0.8166649341583252
    assert jobs.run(draw_first_values, ranks=2) == [values] * 2


def admit_and_expire():
    table = bps.Table("t", 1, "sum", init=0.5, admit_after=2, expire_after=3)
    # In each step: the ids with a gradient, and then what is stored.
    for ids, stored in [
        ([1, 1, 2], {}),
        ([1, 3], {1: 2.5}),
        ([], {1: 2.5}),
        ([3], {1: 2.5, 3: 2.5}),
        ([2], {3: 2.5}),  # Row 1 has expired, and so has the count of id 2.
        ([1, 2, 3], {2: 2.5, 3: 4.5}),
    ]:
        table.push(ids, np.ones((len(ids), 1)))
        table.step()
        assert table.pull([1, 2, 3]).ravel().tolist() == [stored.get(n, 0.5) for n in (1, 2, 3)]
        assert {one: row.item() for one, row in contents(table).items()} == stored
        assert len(table) == len(stored)


def test_admission_and_expiry_count_steps():
    jobs.run(admit_and_expire, ranks=[1, 1], servers=2)


def write_and_export():
    table = bps.Table("t", 2, "adagrad", lr=1, init=9)
    many = np.arange(100_000)
    table.prefetch([1, 2, 3])
    bps.barrier()
    if bps.rank() == 1:
        table.assign(many, np.stack([many, -many], 1))
        table.assign([[2, 2]], [[[0, 0], [5, 5]]])
        table.remove([3, 3, -1])
    bps.barrier()
    assert table.pull([1, 2, 3]).tolist() == [[1, -1], [5, 5], [9, 9]]
    assert len(table) == len(contents(table)) == 99_999
    table.push([7], [[0, 0]])  # A gradient of zeros touches a row too.
    table.step()
    since = table.steps
    assert contents(table, since=since) == {}
    table.push([1], [[4, -4]])
    table.step()
    table.assign([8], [[0, 0]])
    changed = {one: row.tolist() for one, row in contents(table, since=since).items()}
    assert changed == {1: [0, 0], 8: [0, 0]}
    assert table.pull(np.zeros((0, 3), int)).shape == (0, 3, 2)
    assert table.pull(np.uint64(2**64 - 1)).tolist() == [9, 9]


def test_one_rank_can_assign_remove_and_export():
    jobs.run(write_and_export, ranks=[1, 1], servers=3)


def train_with_and_without_prefetching():
    results = []
    for prefetches in (True, False):
        table = bps.Table("t", 4, "adam", lr=0.1, expire_after=3)
        if not prefetches:
            table.prefetch = lambda ids: None
        for step in range(12):
            take_step(table, step)
        results.append(bits_of(table))
        table.close()
    assert results[0] == results[1]


def test_prefetching_changes_no_bit():
    jobs.run(train_with_and_without_prefetching, ranks=[1, 2], servers=2)


def run_ahead(directory):
    table, lags = bps.Table("t", 1, "sum", staleness=3), []
    for step in range(30):
        if bps.rank() == 1 and step == 5:  # Rank 0 can take its steps 6 to 8 meanwhile.
            jobs.wait_until((directory / "8").exists)
            time.sleep(0.2)
            assert not (directory / "9").exists()
        lags.append(step - table.pull([0]).item() / 2)
        table.push([0], [[1]])
        table.step()
        (directory / str(table.steps)).touch()
    assert contents(table)[0] == 60
    return min(lags), max(lags)


def test_staleness_bounds_the_lag_and_loses_no_push(tmp_path):
    first, second = jobs.run(run_ahead, tmp_path, ranks=[1, 1], servers=2)
    assert first == (0, 3)
    assert 0 <= second[0] <= second[1] <= 3


def disagree_ahead():
    table = bps.Table("t", 1, init=0, staleness=1)
    table.push([1], [[1]])
    table.step()
    table.push([2], [[1]])
    table.step(lr=1 + bps.rank())
    with pytest.raises(byteps_like.MismatchError):
        table.step()
    assert len(table) == 1


def test_a_step_on_which_stale_ranks_disagree_changes_no_row():
    jobs.run(disagree_ahead, ranks=[1, 1], servers=2)


def keep_small_updates():
    table, ids = bps.Table("t", 64, "sum", init=1, dtype="bfloat16"), np.arange(100)
    for _ in range(200):
        table.push(ids, np.full((100, 64), 0.0005))  # Far below half of the last bit.
        table.step()
    assert table.pull(ids).mean() == pytest.approx(1.1, abs=0.003)


def test_bfloat16_rows_keep_small_updates_on_average():
    jobs.run(keep_small_updates, ranks=1)


def train_unevenly():
    table = bps.Table("t", 1, "sgd", lr=3, init=0)
    for _ in range(2):
        for _ in range(1 + 2 * bps.rank()):
            table.push([5], [[-1]])
            table.step()
        bps.join()
    return table.steps, table.pull([5]).item()


def test_a_rank_in_join_counts_as_zero():
    assert jobs.run(train_unevenly, ranks=[2, 1], servers=2) == [(10, 18)] * 3


def make_mistakes():
    table = bps.Table("items", 2, "adagrad", size=10, init=1)
    for mistake, text in [
        (lambda: table.pull([1.5]), 'table "items" must be integers'),
        (lambda: table.pull([True]), "must be integers"),
        (lambda: table.pull([2**70]), "must be integers of up to 64 bits"),
        (lambda: table.pull([3, 10]), "has the ids 0 to 9, but got 10"),
        (lambda: table.remove([-1]), "but got -1"),
        (lambda: table.push([1], [[1, 2, 3]]), r"must have the shape \(1, 2\), not \(1, 3\)"),
        (lambda: table.assign([1, 2], [[1, 2]]), r"must have the shape \(2, 2\)"),
        (lambda: table.assign([1], [["a", "b"]]), "cannot be of type"),
        (lambda: table.step(lr=-1), "cannot have lr=-1"),
        (lambda: table.step(lr=float("nan")), "cannot have lr=nan"),
        (lambda: table.step(momentum=0.9), "has no option momentum"),
        (lambda: next(table.export(since=1)), "since cannot be 1"),
        (lambda: bps.Table("items", 2), 'There is a table "items" already'),
        (lambda: bps.Table("x", 0), 'The width of table "x"'),
        (lambda: bps.Table("x", 2**20), "from 1 to 32768"),
        (lambda: bps.Table("x", 2, "rmsprop"), "has no optimizer 'rmsprop'"),
        (lambda: bps.Table("x", 2, init="glorot"), 'The init of table "x"'),
        (lambda: bps.Table("x", 2, dtype=np.float64), "but not float64"),
        (lambda: bps.Table("x", 2, admit_after=0), "The admit_after"),
        (lambda: bps.Table("x" * 300, 2), "may have 256 bytes"),
    ]:
        with pytest.raises(byteps_like.UsageError, match=text):
            mistake()
    table.push([1], [[1, 1]])
    with pytest.raises(byteps_like.MismatchError, match=r'table "items".*lr=0.5.*Rank 1.*lr=1.5'):
        table.step(lr=0.5 + bps.rank())
    assert (table.steps, len(table)) == (0, 0)

    other = bps.Table("other", 2 + bps.rank())
    with pytest.raises(byteps_like.MismatchError, match=r'table "other".*width=2.*width=3'):
        table.step()
    if bps.rank() == 0:
        other.pull(np.arange(100))
    bps.barrier()
    if bps.rank() == 1:
        with pytest.raises(byteps_like.MismatchError, match='given table "other" another width'):
            other.pull(np.arange(100))
    other.close()
    with pytest.raises(byteps_like.UsageError, match='Table "other" is closed'):
        other.pull([1])
    table.push([1], [[1, 1]])
    table.step()
    assert len(table) == 1

    too_many = bps.Table("copied", 1, copies=3)
    with pytest.raises(byteps_like.UsageError, match="3 copies, but the job has only 2 places"):
        too_many.pull([1])
    too_many.close()
    bps.shutdown()
    with pytest.raises(byteps_like.UsageError, match="has ended with its job"):
        table.pull([1])


def test_bad_input_names_the_table_and_changes_nothing():
    jobs.run(make_mistakes, ranks=2)


def grow_until_refused(folder):
    table = bps.Table("large", 256, "adagrad")
    with pytest.raises(byteps_like.Error, match='Table "large" has no room for the rows'):
        table.assign(np.arange(20_000), np.zeros((20_000, 256)))
    with pytest.raises(byteps_like.Error) as refusal:
        for step in range(1000):
            ids = np.arange(100) + 100 * step if bps.rank() == 1 else np.arange(0)
            table.push(ids, np.ones((len(ids), 256)))
            table.step()
    assert len(table) == 100 * step == 100 * table.steps
    bps.save_tables(folder)
    return step, str(refusal.value)


def test_a_full_server_refuses_the_step_on_every_rank(tmp_path):
    first, second = jobs.run(
        grow_until_refused, tmp_path, ranks=[1, 1], servers=2, BYTEPS_TABLE_MEMORY_MB=8
    )
    assert first == second
    steps, message = first
    assert 0.8 * (8 << 20) < steps * 100 * 2048 < 8 << 20
    assert (
        f'Table "large" has no room for this step, and is unchanged. It has {steps}00 rows'
        in message
    )
    assert (tmp_path / "tables.json").exists()


def stop_before_voting():
    table = bps.Table("t", 1, "sum")
    table.push([1], [[1]])
    if bps.rank() == 1:
        registry.tables["t"].start_on_all = lambda *_, **__: (holders().client.wait_idle(),) * 2
    table.step()
    if bps.rank() == 1:
        signal.pause()
    table.pull([1])


def test_the_wait_for_a_step_that_never_comes_is_bounded():
    program = Program(stop_before_voting)
    with Job(2, 1, BYTEPS_STALL_TIMEOUT=2) as job:
        job.start_all(program.command)
        all_fail_with([job.workers[0], job.scheduler], "has waited for a table's rows for 2 s")
