"""Custom loops: ranks that part get an error, local variables may, and no gradient counts twice."""

import functools

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import byteps_like
import byteps_like.tensorflow as bps
from byteps_like._ops import operations

v1, SGD = tf.compat.v1, keras.optimizers.SGD
MISMATCH = (byteps_like.MismatchError, tf.errors.InvalidArgumentError)


def eagerly(function):
    return function


def step_of(wrap, variables, optimizer, distribute=lambda tape: tape, edit=lambda one: one):
    """Each gradient is 1 on rank 0, and 2 on rank 1."""

    def step():
        with tf.GradientTape() as tape:
            loss = tf.add_n([tf.reduce_sum(one) for one in variables]) * (1.0 + bps.rank())
        gradients = distribute(tape).gradient(loss, variables)
        optimizer.apply_gradients(zip(map(edit, gradients), variables, strict=True))

    return wrap(step)


def no_broadcast(wrap):
    def weights():
        return [tf.Variable(tf.ones(3), name="same"), tf.Variable(1.0 + bps.rank(), name="other")]

    for optimizer, tape in (
        (bps.DistributedOptimizer(SGD()), eagerly),
        (bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1)), eagerly),
        (SGD(), bps.DistributedGradientTape),
    ):
        with pytest.raises(MISMATCH, match=r'values of "other".* broadcast_variables'):
            step_of(wrap, weights(), optimizer, tape)()
    for optimizer, tape in (
        (bps.DistributedOptimizer(SGD(1.0), ranks_may_differ=True), eagerly),
        (SGD(1.0), functools.partial(bps.DistributedGradientTape, ranks_may_differ=True)),
    ):
        step_of(wrap, variables := weights(), optimizer, tape)()
        assert variables[1].numpy() == bps.rank() - 0.5


def later_change(wrap):
    """One rank's rate changes, or every other element of a weight that is only sampled."""
    optimizer = bps.DistributedOptimizer(SGD(0.1))
    step = step_of(wrap, [tf.Variable(0.0)], optimizer)
    for _ in range(3):
        step()
    optimizer.learning_rate = 0.1 + bps.rank()
    step()
    with pytest.raises(MISMATCH, match=r"learning rate, from 0\.1 to 1\.1"):
        step()

    weight = tf.Variable(tf.zeros(5000), name="large")
    step = step_of(wrap, [weight], bps.DistributedOptimizer(SGD(0.0)))
    for _ in range(65):
        step()
    weight[4999].assign(bps.rank())
    taken = []
    with pytest.raises(MISMATCH, match='values of "large"'):
        for _ in range(300):
            taken.append(step())
    assert 65 + len(taken) == 256  # The comparison before step 128 looks at the even elements.


def moving_statistics(wrap):
    """A script that lists all variables gets None for those that each rank keeps by itself."""
    variables = [tf.Variable(0.0), tf.Variable(float(bps.rank()), trainable=False)]
    tape = bps.DistributedGradientTape
    step_of(wrap, variables, bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1)), tape)()
    assert [one.numpy() for one in variables] == [-1.5, bps.rank()]


def table(wrap):
    """A table is sampled by its rows."""

    def train(difference):
        rows = tf.Variable(tf.ones([3000, 3]), name="table")
        rows[2999, 1].assign(1.0 + difference)
        optimizer = bps.DistributedOptimizer(SGD(0.1))
        own = tf.IndexedSlices(tf.ones([1, 3]), tf.constant([bps.rank()]), tf.constant([3000, 3]))
        step = wrap(lambda: optimizer.apply([own], [rows]))
        for _ in range(3):
            step()

    train(0)
    with pytest.raises(MISMATCH, match='values of "table"'):
        train(bps.rank())


def local_variables(wrap):
    rank = bps.rank()
    for scales in (True, False):
        wanted = [-1.5, rank - (1 + rank) / (2 if scales else 1)]
        for optimizer in (SGD(1.0), v1.train.GradientDescentOptimizer(1.0)):
            shared, own = tf.Variable(0.0), tf.Variable(tf.fill([1 + rank], float(rank)))
            bps.DistributedOptimizer(optimizer, scale_local_gradients=scales)
            optimizer.register_local_var(own)
            step_of(wrap, [shared, own], optimizer)()
            assert [shared.numpy(), own.numpy()[0]] == wanted
    if wrap is tf.function:
        with pytest.raises(byteps_like.UsageError, match="before the first step"):
            optimizer.register_local_var(shared)

    layer = keras.layers.Embedding(2, 1, keras.initializers.Constant(rank))
    shared, optimizer = tf.Variable(0.0), SGD(1.0)
    layer.build()

    def step():
        with tf.GradientTape() as tape:
            loss = (shared + layer(tf.constant([0]))) * (1.0 + rank)
        tape = bps.PartialDistributedGradientTape(tape, local_layers=layer)
        optimizer.apply(tape.gradient(loss, [shared, *layer.weights]), [shared, *layer.weights])

    wrap(step)()
    assert shared.numpy() == -1.5
    assert layer.get_weights()[0].ravel().tolist() == [rank - (1 + rank) / 2, rank]


def tape_and_optimizer(wrap):
    def train(edit=eagerly, op=bps.Average, wraps_optimizer=True):
        """The weight, and the exchanges of a step that compares nothing."""
        weight, optimizer = tf.Variable(0.0), SGD(1.0)
        optimizer = bps.DistributedOptimizer(optimizer, op=op) if wraps_optimizer else optimizer
        tape = functools.partial(bps.DistributedGradientTape, op=op)
        step = step_of(wrap, [weight], optimizer, tape, edit)
        for _ in range(4):
            before = operations.started()
            step()
        return weight.numpy() / 4, operations.started() - before

    assert train() == train(wraps_optimizer=False) == (-1.5, 2)  # One is the agreement.
    assert train(op=bps.Sum) == (-3, 2)
    assert train(lambda one: tf.minimum(one, 1.25) + bps.rank())[0] == -1.75
    with pytest.raises(byteps_like.UsageError, match="Wrap only the tape, or only the optimizer"):
        train(lambda one: tf.minimum(one, 1.25), bps.Sum)


def one_replica(wrap):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with strategy.scope():
        weight, optimizer = tf.Variable(0.0), bps.DistributedOptimizer(SGD(1.0))
    wrap(lambda: strategy.run(step_of(eagerly, [weight], optimizer)))()
    assert weight.numpy() == -1.5


def after_join(wrap):
    """Rank 1 takes more steps, and the ranks still compare at the same ones afterwards."""
    weight = tf.Variable(0.0)
    step = step_of(wrap, [weight], bps.DistributedOptimizer(SGD(1.0)))
    for _ in range(1 + 2 * bps.rank()):
        step()
    bps.join()
    bps.broadcast_variables([weight], 1)
    for _ in range(5):
        step()
    assert weight.numpy() == -1.5 - 2 - 5 * 1.5


def session():
    def run(hooks, rate=1.0):
        with tf.Graph().as_default():
            weight = v1.Variable(float(bps.rank()), name="weight")
            first, keys = np.int64(100 - 100 * bps.rank()), ["variables", "global_step"]
            count = v1.Variable(first, False, collections=keys)
            optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(rate))
            train = optimizer.minimize(weight * (1.0 + bps.rank()), count)
            last = v1.train.FinalOpsHook([weight, count])
            stop = v1.train.StopAtStepHook(num_steps=3)  # It reads the global step at the start.
            with v1.train.MonitoredTrainingSession(hooks=[stop, *hooks, last]) as running:
                while not running.should_stop():
                    running.run(train)
            assert "queue_runners" not in v1.train.export_meta_graph().collection_def
            return last.final_ops_values

    assert_allclose(run([bps.BroadcastGlobalVariablesHook(0)]), [-4.5, 103])
    with pytest.raises(tf.errors.InvalidArgumentError, match='values of "weight"'):
        run([])
    with pytest.raises(tf.errors.InvalidArgumentError, match="learning rate"):
        run([bps.BroadcastGlobalVariablesHook(0)], 1.0 + bps.rank())


def function_names():
    def Dataset_step(value):
        return bps.push_pull(value)

    assert tf.function(Dataset_step)(float(bps.rank())) == 0.5


def all_cases():
    tf.config.threading.set_inter_op_parallelism_threads(1 + bps.rank())
    for wrap in (eagerly, tf.function):
        no_broadcast(wrap)
        later_change(wrap)
        moving_statistics(wrap)
        table(wrap)
        local_variables(wrap)
        tape_and_optimizer(wrap)
        one_replica(wrap)
        after_join(wrap)
    session()
    function_names()


def test_ranks_train_one_model_or_all_get_an_error():
    jobs.run(all_cases)


def grow():
    """The first rank traces its step alone, and keeps it."""
    shared, own = tf.Variable(0.0, name="shared"), tf.Variable(0.0, name="own")
    optimizer = bps.DistributedOptimizer(SGD(1.0))
    optimizer.register_local_var(own)
    step = step_of(tf.function, [shared, own], optimizer)
    if bps.size() == 1:
        step()
        bps.suspend()
        print("suspended", flush=True)
        bps.resume(2, 0, 0)
    bps.broadcast_variables([shared], 0)
    for _ in range(4):
        step()
    return float(shared), float(own)


def test_a_graph_from_a_job_of_one_rank_exchanges_once_the_job_has_grown():
    program = jobs.Program(grow)
    with jobs.Job(1, BYTEPS_FORCE_DISTRIBUTED=1) as job:
        job.start_all(program.command).workers[0].wait_for_output("suspended")
        job.start("worker", program.command, DMLC_WORKER_ID=1, DMLC_NUM_WORKER=2)
        job.succeed()
    assert program.results() == [(-1 - 4 * 1.5, -1 - 4 * 0.5), (-1 - 4 * 1.5, -4)]
