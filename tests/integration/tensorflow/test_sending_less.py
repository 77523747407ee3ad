"""Merged rows, compressors and asynchronous steps: eagerly, in a function and in a session."""

import definitions
import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import byteps_like
import byteps_like.keras
import byteps_like.tensorflow as bps

PARAMS = {"compressor": "onebit", "scaling": True, "ef": "vanilla"}
LENGTH = 20_000
v1 = tf.compat.v1


def slope(rank, step):
    return np.random.default_rng([rank, step]).normal(size=LENGTH).astype(np.float32)


def compressed(wrap):
    """Two models share the compressor and their names, but not its state."""
    compression = bps.Compression.from_params(PARAMS)
    for _ in range(2):
        weight, wanted = tf.Variable(tf.zeros(LENGTH)), np.zeros(LENGTH, np.float32)
        schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
        optimizer = bps.DistributedOptimizer(
            keras.optimizers.SGD(schedule), compression=compression
        )
        step, defined = wrap(optimizer.apply), definitions.Job(PARAMS, 2)
        for number in range(3):
            step([tf.constant(slope(bps.rank(), number))], [weight])
            wanted -= 0.5**number * defined([slope(0, number), slope(1, number)], 0.5**number) / 2
        assert np.mean(np.isclose(weight, wanted, 1e-4, 1e-5)) > 0.999
    assert len(compression.state_dict()["tensors"]) == 2
    with pytest.raises(byteps_like.UsageError, match="needs name"):
        wrap(bps.push_pull)(tf.ones(3), compression=compression)
    assert wrap(bps.push_pull)(1 / 3, compression=bps.Compression.bf16) == 171 / 512


def scaled(wrap):
    """A scale that doubles again and again changes nothing."""

    def train(scaling):
        weight, compression = tf.Variable(tf.zeros(LENGTH)), bps.Compression.onebit(momentum=0.5)
        optimizer = scaling(
            bps.DistributedOptimizer(keras.optimizers.SGD(), compression=compression)
        )
        optimizer.build([weight])
        step = wrap(lambda own: optimizer.apply([optimizer.scale_loss(own)], [weight]))
        for number in range(5):
            step(tf.constant(slope(bps.rank(), number)))
        return weight

    doubling = train(lambda one: keras.optimizers.LossScaleOptimizer(one, 4.0, 1))
    assert_allclose(doubling, train(lambda one: one), 1e-6)


def retried():
    """Only rank 0 has a gradient for `rare`. Finding that out must not send `weight`'s twice."""
    weight, rare = tf.Variable(tf.zeros(LENGTH), name="weight"), tf.Variable(0.0, name="rare")
    compression, defined = bps.Compression.from_params(PARAMS), definitions.Job(PARAMS, 2)
    optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=compression)
    wanted = np.zeros(LENGTH, np.float32)
    for number in range(3):
        own = [tf.constant(slope(bps.rank(), number)), None if bps.rank() else tf.constant(2.0)]
        optimizer.apply(own, [weight, rare])
        wanted -= defined([slope(0, number), slope(1, number)], 1.0) / 2
    assert np.mean(np.isclose(weight, wanted, 1e-4, 1e-5)) > 0.999
    assert rare.numpy() == -3


def rows(wrap):
    def merged(ids):
        values = tf.constant([1.0, 2.0, 4.0])
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = bps.push_pull(tf.IndexedSlices(values, ids, tf.constant([8])), op=bps.Sum)
            loss = tf.reduce_sum(result.values * tf.cast(result.indices, tf.float32))
        return result.indices, result.values, tape.gradient(loss, values)

    ids, values, gradient = wrap(merged)(tf.constant([7, bps.rank(), 7]))
    assert (ids.numpy().tolist(), values.numpy().tolist()) == ([0, 1, 7], [2, 2, 10])
    assert gradient.numpy().tolist() == [14, 2 * bps.rank(), 14]
    with pytest.raises((byteps_like.UsageError, tf.errors.InvalidArgumentError), match="row id 8"):
        wrap(merged)(tf.constant([0, 1, 8]))

    # Merged, Keras's Adagrad steps as it does on the dense gradient.
    tables = [tf.Variable(tf.ones([3, 1])) for _ in range(2)]
    optimizer = bps.DistributedOptimizer(keras.optimizers.Adagrad(1.0), merge_rows=True)
    own = tf.IndexedSlices(tf.ones([2, 1]), tf.constant([bps.rank(), 1]), tf.constant([3, 1]))
    wrap(lambda: optimizer.apply([own], tables[:1]))()
    keras.optimizers.Adagrad(1.0).apply([tf.constant([[0.5], [1.5], [0]])], tables[1:])
    assert_allclose(*tables, 1e-6)


def synchronous():
    retried()
    for wrap in (lambda function: function, tf.function):
        compressed(wrap)
        scaled(wrap)
        rows(wrap)


def test_compressors_and_merged_rows():
    jobs.run(synchronous, ranks=[1, 1], servers=1)


def asynchronous():
    """Every step of every rank counts in full, however many each takes."""
    rank, steps, wanted = bps.rank(), 3 + 2 * bps.rank(), 1 - 3 - 5 * 2
    for options in ({"run_eagerly": True}, {}, {"jit_compile": True}):
        layer = keras.layers.Dense(1, kernel_initializer="ones", bias_initializer="ones")
        model = keras.Sequential([keras.Input([1]), layer])
        optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(1.0))
        model.compile(optimizer, lambda y, guess: y * guess, **options)
        model.fit(np.ones((steps, 1)), np.full((steps, 1), 1 + rank), 1, verbose=0)
        bps.finish_async()
        assert [weight.item() for weight in model.get_weights()] == [wanted] * 2
    for resources in (True, False):
        with tf.Graph().as_default():
            weight = v1.Variable(1.0, use_resource=resources)
            optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
            train = optimizer.minimize(weight * (1.0 + rank))
            with v1.train.MonitoredTrainingSession() as session:
                for _ in range(steps):
                    session.run(train)
                bps.finish_async(session)
                assert session.run(weight) == wanted
    with pytest.raises(byteps_like.UsageError, match="BYTEPS_ENABLE_ASYNC"):
        bps.DistributedGradientTape(tf.GradientTape())
    table = byteps_like.keras.layers.Embedding(None, 1, name="items")
    model = keras.Sequential([keras.Input((), dtype="int64"), table])
    model.compile(bps.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    with pytest.raises(byteps_like.UsageError, match=r'table "items" .* BYTEPS_ENABLE_ASYNC'):
        model.train_on_batch(np.array([1]), np.ones((1, 1)))


def test_asynchronous_steps():
    jobs.run(asynchronous, BYTEPS_ENABLE_ASYNC=1, BYTEPS_ASYNC_STALENESS=1)
