"""The collectives: eagerly, in a tf.function and in a v1 session."""

import functools
import os
import random
import time

import jobs
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.tensorflow as bps
from byteps_like.tensorflow import _speed

RANKS = 3


def eagerly(build):
    return tf.nest.map_structure(np.asarray, build())


def in_function(build):
    return tf.nest.map_structure(np.asarray, tf.function(build, autograph=False)())


def in_session(build):
    with tf.Graph().as_default():
        fetches = build()
        with tf.compat.v1.Session() as session:
            return session.run(fetches)


def own(rank, rows=4):
    return np.arange(rows * 2, dtype=np.float32).reshape(rows, 2) + 10 * rank


def values(run):
    rank, everybody = bps.rank(), [own(r) for r in range(RANKS)]
    total, pair = sum(everybody), bps.ProcessSet([0, 2])
    large = np.arange(300_000, dtype=np.float64)

    def rows():
        slices = tf.IndexedSlices(tf.constant(own(rank, rank)), tf.range(rank), tf.constant([9, 2]))
        mean = bps.push_pull(slices)
        return [mean.values, mean.indices, mean.dense_shape]

    cases = [
        (lambda: bps.push_pull(own(rank)), total / 3),
        (lambda: bps.push_pull(own(rank), "scope/", False), total),
        (lambda: bps.push_pull(large + rank, name="large"), large + 1),
        (lambda: bps.push_pull(tf.constant(-rank // 2), op=bps.Average), np.int32(-1)),
        (lambda: bps.push_pull(tf.zeros([0, 3])), np.zeros((0, 3), np.float32)),
        (lambda: tf.cast(bps.push_pull(tf.constant(rank, tf.bfloat16)), tf.int32), np.int32(1)),
        (
            lambda: bps.push_pull(1 / 3, compression=bps.Compression.fp16),
            np.float32(np.float16(1 / 3)),
        ),
        (lambda: bps.allreduce(own(rank), op=bps.Max), own(2)),
        (lambda: bps.allreduce(own(rank), op=bps.Sum, prescale_factor=2), total * 2),
        (lambda: bps.grouped_allreduce([own(rank), 2], name="g"), [total / 3, np.int32(2)]),
        (lambda: bps.allgather(own(rank, rank)), np.concatenate([own(1, 1), own(2, 2)])),
        (lambda: bps.grouped_allgather([rank == 1]), [np.array([False, True, False])]),
        (lambda: bps.broadcast(own(rank), 1), own(1)),
        (lambda: bps.reducescatter(own(rank), op=bps.Sum), np.array_split(total, 3)[rank]),
        (lambda: bps.grouped_reducescatter([own(rank)]), [np.array_split(total / 3, 3)[rank]]),
        (lambda: bps.alltoall(own(rank, 3)), np.stack([one[rank] for one in everybody])),
        (
            lambda: bps.alltoall(tf.fill([3], rank), tf.constant([0, 1, 2])),
            (np.repeat(np.arange(3, dtype=np.int32), rank), np.full(3, rank, np.int32)),
        ),
        (
            rows,
            [
                np.stack([own(1)[0] + own(2)[0], own(2)[1]]) / 3,
                np.int32([0, 1]),
                np.int32([9, 2]),
            ],
        ),
    ]
    if pair.included():
        cases.append((lambda: bps.allreduce(own(rank), process_set=pair), own(1)))
    results = run(lambda: [build() for build, _ in cases])
    for result, (_, wanted) in zip(results, cases, strict=True):
        for one, other in zip(tf.nest.flatten(result), tf.nest.flatten(wanted), strict=True):
            assert_array_equal(one, other, strict=True)


# Each collective, beside what it would be for rank r in one process with all ranks' tensors.
DIFFERENTIABLE = [
    (bps.push_pull, lambda xs, r: tf.add_n(xs) / 3),
    (lambda x: bps.allreduce(x, op=bps.Sum, postscale_factor=2), lambda xs, r: tf.add_n(xs) * 2),
    (lambda x: bps.allreduce(x, op=bps.Min, name="least"), lambda xs, r: tf.reduce_min(xs, 0)),
    (lambda x: bps.allreduce(x, op=bps.Product), lambda xs, r: xs[0] * xs[1] * xs[2]),
    (lambda x: bps.grouped_allreduce([x, x * x])[1], lambda xs, r: sum(x * x for x in xs) / 3),
    (
        lambda x: bps.allgather(x[: bps.rank()]),
        lambda xs, r: tf.concat([x[:i] for i, x in enumerate(xs)], 0),
    ),
    (lambda x: bps.allgather(x[1, 1]), lambda xs, r: tf.stack([x[1, 1] for x in xs])),
    (lambda x: bps.broadcast(x, 1), lambda xs, r: xs[1]),
    (bps.reducescatter, lambda xs, r: tf.split(tf.add_n(xs) / 3, [2, 1, 1])[r]),
    (
        lambda x: bps.alltoall(x, [0, 1, 3])[0],
        lambda xs, r: tf.concat([tf.split(x, [0, 1, 3])[r] for x in xs], 0),
    ),
]


def loss(result, rank):
    return tf.reduce_sum(tf.sin(result + rank))


def gradients(run):
    rank = bps.rank()
    inputs = [np.round(np.random.default_rng(r).normal(size=(4, 2))) for r in range(RANKS)]

    def distributed():
        found = []
        for collective, _ in DIFFERENTIABLE:
            x = tf.constant(inputs[rank])
            if run is in_session:
                found += tf.gradients(loss(collective(x), rank), x)
                continue
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = loss(collective(x), rank)
            found.append(tape.gradient(value, x))
        return found

    for result, (_, whole) in zip(run(distributed), DIFFERENTIABLE, strict=True):
        xs = [tf.constant(one) for one in inputs]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            value = sum(loss(whole(xs, r), r) for r in range(RANKS))
        wanted = tape.gradient(value, xs[rank], unconnected_gradients="zero")
        assert_allclose(result, wanted, 1e-12, 1e-12)


def any_order(run):
    """With one thread, a single op that blocked would be a deadlock."""
    order = list(range(300))
    if run is not eagerly:
        random.Random(bps.rank()).shuffle(order)

    def build():
        return {i: bps.push_pull(tf.fill([i * 50], i + bps.rank()), name=f"t{i}") for i in order}

    for i, result in run(build).items():
        assert result.tolist() == [i + 1] * (i * 50)


def mismatch(run):
    def build():
        results = [bps.push_pull(tf.ones([3])) for _ in range(20)]
        results.append(bps.push_pull(tf.ones([1 + bps.rank() // 2]), name="é %s"))
        return results + [bps.push_pull(tf.ones([3])) for _ in range(20)]

    kind = byteps_like.MismatchError if run is eagerly else tf.errors.InvalidArgumentError
    with pytest.raises(kind, match=r'"é %s".*\(1,\).*\(2,\)'):
        run(build)
    assert run(lambda: bps.push_pull(float(bps.rank()))) == 1


def refusals(run):
    rows = lambda: tf.IndexedSlices(tf.ones([1]), tf.constant([0]))  # noqa: E731
    for build, text in (
        (lambda: bps.push_pull(1.0, average=True, op=bps.Sum), "not both"),
        (lambda: bps.push_pull(1.0, op=bps.Adasum), "Adasum"),
        (lambda: bps.push_pull(1.0, enable_async=True), "BYTEPS_ENABLE_ASYNC"),
        (lambda: bps.push_pull("text"), "type string"),
        (lambda: bps.push_pull(None), "dense tensor"),
        (lambda: bps.push_pull(1.0, compression="fp16"), "compressor"),
        (lambda: bps.push_pull(1.0, name=""), "name"),
        (lambda: bps.allreduce(rows(), op=bps.Max), "IndexedSlices"),
        (lambda: bps.allreduce(1.0, process_set=[0]), "ProcessSet"),
        (lambda: bps.broadcast(1.0, "0"), "root_rank"),
        (lambda: bps.alltoall([1, 2, 3], tf.ones([3])), "whole numbers"),
        (lambda: bps.broadcast_variables([tf.ones(1)], 0), "must be variables"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            run(build)
    with pytest.raises((byteps_like.UsageError, tf.errors.InvalidArgumentError), match="rank 7"):
        run(lambda: bps.broadcast(1.0, 7))


def functions():
    rank = bps.rank()

    # A retrace on one rank, an eager call on another, and a result that only one rank uses.
    step = tf.function(lambda x: bps.push_pull(tf.reduce_sum(x), op=bps.Sum))
    for length, wanted in ((1, 3), (1 + rank, 6), (1, 3)):
        assert (step if rank else step.python_function)(tf.ones([length])) == wanted
    unused = tf.function(lambda: [bps.push_pull(2.0), None][min(rank, 1)])()
    assert unused == 2 if rank == 0 else unused is None

    @tf.function
    def control_flow(x):
        for _ in tf.range(5):
            x = bps.push_pull(x + rank, name="same") + bps.push_pull(0.0 * x, name="same")
        return bps.push_pull(x * 2) if x > rank * 4 else bps.push_pull(x * 0)

    assert_allclose(control_flow(tf.constant(0.0)), 20 / 3)

    # The backward function of a tf.function has no order of its own.
    inner = tf.function(lambda x: bps.push_pull(x * x) + bps.push_pull(x) * 100)

    def twice():
        x, y = tf.constant(1.0 + rank), tf.constant(5.0)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([x, y])
            value = inner(x) + 2 * inner(y)
        return tape.gradient(value, [x, y])

    for run in (eagerly, in_function):
        assert_allclose(run(twice), [102 + 2 * rank, 220], 1e-6)

    compiled = tf.function(lambda x: x * 3, jit_compile=True)
    assert tf.function(lambda: bps.push_pull(compiled(tf.constant(float(rank)))))() == 3
    in_xla = functools.partial(tf.function, jit_compile=True)
    assert_allclose(in_xla(control_flow.python_function)(tf.constant(0.0)), 20 / 3)

    @in_xla
    def independent_calls(x):
        """Nothing but their order pairs them, and the ranks compile different programs."""
        late = tf.reduce_sum(tf.sin(tf.fill([400, 400], tf.stop_gradient(x)))) * 0 if rank else 0.0
        with tf.GradientTape() as tape:
            tape.watch(x)
            square = bps.push_pull(x * x + late)
        others = bps.broadcast(tf.cast([rank], tf.bfloat16), 2), bps.push_pull(rank, op=bps.Sum)
        return square, tape.gradient(square, x), *others

    assert_allclose(
        [float(tf.squeeze(one)) for one in independent_calls(tf.constant(1.0))], [1, 2, 2, 3]
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="MismatchError"):
        in_xla(bps.push_pull)(tf.ones([1 + rank]))
    for unknown in (bps.allgather, lambda x: bps.push_pull(x[x > 0])):
        with pytest.raises(byteps_like.UsageError, match="XLA cannot know the shape"):
            in_xla(unknown)(tf.ones([1]))
    step(tf.ones([1]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs_jit_compile_False"):
        tf.function(lambda x: step(x), jit_compile=True)(tf.ones([1]))
    with pytest.raises(byteps_like.UsageError, match="dataset"):
        tf.data.Dataset.range(3).map(bps.push_pull)
    tf.compat.v1.disable_control_flow_v2()
    with pytest.raises(byteps_like.UsageError, match="parallel_iterations=1"):
        in_session(lambda: tf.map_fn(bps.push_pull, tf.range(9.0)))
    means = in_session(lambda: tf.map_fn(bps.push_pull, tf.range(9) + rank, parallel_iterations=1))
    assert means.tolist() == list(range(1, 10))
    tf.compat.v1.enable_control_flow_v2()
    with pytest.raises(byteps_like.UsageError, match="outside"):
        tf.function(lambda: bps.join())()
    with pytest.raises(byteps_like.UsageError, match="broadcast_variables"):
        bps.broadcast_global_variables(0)


def variables():
    rank = bps.rank()
    for run in (eagerly, in_function):
        some = [tf.Variable(own(rank)), tf.Variable(rank == 2), tf.keras.Variable(float(rank))]
        run(lambda: [bps.broadcast_variables(some, 2), 0][1])  # noqa: B023
        assert_array_equal(some[0], own(2))
        assert some[1].numpy() and some[2].numpy() == 2
    with pytest.raises(byteps_like.MismatchError, match="number of variables"):
        bps.broadcast_variables(some[: 1 + rank], 0)
    bps.suspend()
    bps.resume(int(os.environ.get("DMLC_NUM_WORKER", 1)), int(os.environ.get("DMLC_NUM_SERVER", 0)))
    some[2].assign(rank)
    bps.broadcast_variables(some[2:], 1, "scope")
    assert some[2].numpy() == bps.broadcast(rank, 1, "scope", "name", False) == 1


def speed():
    assert bps.get_pushpull_speed() == (0, -5.0)
    _speed.SAMPLE_SECONDS = 0.0
    bps.push_pull(tf.ones([250_000]))
    began = time.monotonic()
    bps.get_pushpull_speed()
    bps.push_pull(tf.ones([250_000]))
    time.sleep(0.2)
    bps.push_pull(1.0)
    elapsed = time.monotonic() - began
    bps.get_pushpull_speed()
    stamp, rate = bps.get_pushpull_speed()
    assert abs(stamp / 1000 - time.time()) < 60 and 1 / elapsed <= rate <= 5


def in_every_mode(threads):
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    speed()
    for run in (eagerly, in_function, in_session):
        for check in (values, gradients, any_order, mismatch, refusals):
            check(run)
    functions()
    variables()


@pytest.mark.parametrize(("threads", "ranks"), [(1, [2, 1]), (2, RANKS)], ids=str)
def test_collectives_and_their_gradients(threads, ranks):
    jobs.run(in_every_mode, threads, ranks=ranks)


def one_rank_leaves(dies):
    step = tf.function(lambda: bps.push_pull(tf.ones([100_000]), name="weights"))
    step()
    if bps.rank() == 1:
        if dies:
            time.sleep(1)
            os._exit(1)
        return
    with pytest.raises(tf.errors.UnknownError) as caught:
        step()
    print(caught.value.message, flush=True)


@pytest.mark.parametrize(
    ("dies", "text"),
    [(False, 'still needs it for "weights"'), (True, "worker rank 1")],
    ids=["finishes", "dies"],
)
def test_a_graph_hears_of_a_rank_that_is_gone(dies, text):
    with jobs.Job(2) as job:
        program = jobs.Program(one_rank_leaves, dies)
        job.start_all(program.command)
        jobs.all_fail_with(job.workers[:1], "PeerLostError: worker rank 1", text, seconds=120)
