"""`bps.layers.Embedding` trains as Keras's own layer does in one process."""

import changes
import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import byteps_like
import byteps_like.keras as bps
import byteps_like.tensorflow

IDS, WIDTH, BATCH, STEPS = 12, 4, 6, 4


def model_with(first, second):
    ids = keras.Input((2,), dtype="int64")
    both = first(ids) * second(ids[:, ::-1]) + first(ids[:, :1])
    head = keras.layers.Dense(1, kernel_initializer="ones")
    return keras.Model(ids, head(keras.layers.Flatten()(both)))


def batches(ranks, steps=STEPS):
    """Rank 0 has every id in every batch, so the lazy rules are the dense ones."""
    for step in range(steps):
        randoms = [np.random.default_rng([rank, step]) for rank in ranks]
        ids = [
            random.integers(IDS, size=(BATCH, 2))
            if rank
            else random.permutation(IDS).reshape(-1, 2)
            for rank, random in zip(ranks, randoms, strict=True)
        ]
        yield np.concatenate(ids), np.concatenate([random.random((BATCH, 1)) for random in randoms])


def train_plainly(model, optimizer, passes=1, data=None):
    """One process, with dense gradients, so that the rows of a repeated id are added first."""
    totals = [0] * len(model.weights)
    for step, (ids, wanted) in enumerate(data or batches(range(bps.size())), 1):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids) - wanted) ** 2)
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.weights))
        totals = [total + one / passes for total, one in zip(totals, gradients, strict=True)]
        if step % passes == 0:
            optimizer.apply(totals, model.weights)
            totals = [0] * len(totals)


def decaying():
    return optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)


# The optimizer, and whether a LossScaleOptimizer goes around it, whether fit() runs eagerly, and
# the passes of a step.
CASES = [
    (lambda: optimizers.Adagrad(decaying(), epsilon=0.01, global_clipnorm=0.1), False, False, 1),
    (lambda: optimizers.Ftrl(0.3, -0.5, 0.2, 0.01, 0.02, 0.03, 0.4), False, True, 1),
    (lambda: optimizers.AdamW(0.05, 0.1, epsilon=0.01), True, False, 1),
    (lambda: optimizers.SGD(decaying(), 0.8, True, clipnorm=0.2), False, False, 2),
]


def fit_as_one_process():
    for make, scales, is_eager, passes in CASES:
        tables = [
            bps.layers.Embedding(size, WIDTH, "random_normal", lazy=True) for size in (IDS, None)
        ]
        plain = [
            keras.layers.Embedding(IDS, WIDTH, weights=one.table.pull(np.arange(IDS)))
            for one in tables
        ]
        model, optimizer = model_with(*tables), make()
        optimizer = bps.DistributedOptimizer(
            optimizer, backward_passes_per_step=passes, average_aggregated_gradients=True
        )
        optimizer = optimizers.LossScaleOptimizer(optimizer) if scales else optimizer
        model.compile(
            optimizer, "mse", run_eagerly=is_eager, steps_per_execution=1 if is_eager else 4
        )
        own = [np.concatenate(part) for part in zip(*batches([bps.rank()]), strict=True)]
        model.fit(*own, BATCH, shuffle=False, verbose=0)
        if scales:  # One rank's overflow must reach no row.
            model.train_on_batch(own[0], own[1] + 1e36 * bps.rank())
        train_plainly(model_with(*plain), make(), passes)
        for ours, theirs in zip(tables, plain, strict=True):
            assert ours.table.steps == STEPS // passes
            np.testing.assert_allclose(
                ours.table.pull(np.arange(IDS)), theirs.embeddings, atol=1e-5
            )


def fit_with_a_compressor_in_half_precision():
    """The compressor keeps every value. compile() adds the LossScaleOptimizer."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    table = bps.layers.Embedding(None, WIDTH, "random_normal")
    model = model_with(table, table)
    keras.mixed_precision.set_global_policy("float32")
    first = table.table.pull(np.arange(IDS))
    optimizer = bps.DistributedOptimizer(
        optimizers.SGD(0.5),
        compression=bps.Compression.topk(2 * WIDTH, ef=True),
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    model.compile(optimizer, "mse")
    assert isinstance(model.optimizer, optimizers.LossScaleOptimizer)
    own = [np.concatenate(part) for part in zip(*batches([bps.rank()]), strict=True)]
    model.fit(*own, BATCH, shuffle=False, verbose=0)
    plain = keras.layers.Embedding(IDS, WIDTH, weights=first)
    train_plainly(model_with(plain, plain), optimizers.SGD(0.5), passes=2)
    assert np.abs(plain.embeddings - first).max() > 0.05
    np.testing.assert_allclose(table.table.pull(np.arange(IDS)), plain.embeddings, atol=2e-3)


def refuse_what_cannot_work():
    ids, layer = np.array([1]), bps.layers.Embedding(None, 1, name="items")
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])

    def train(optimizer):
        model.compile(optimizer, "mse")
        model.train_on_batch(ids, np.ones((1, 1)))

    alone = bps.ProcessSet([bps.rank()])
    for mistake, text in [
        (lambda: train(bps.DistributedOptimizer("sgd", process_set=alone)), "a process set"),
        (lambda: train(bps.PartialDistributedOptimizer("sgd", local_layers=layer)), "a local"),
        (lambda: bps.DistributedOptimizer("sgd").register_local_var(*layer.weights), "a local"),
        (lambda: tf.function(model, jit_compile=True)(ids), "XLA cannot compile a lookup"),
    ]:
        with pytest.raises(byteps_like.UsageError, match=text) as caught:
            mistake()
        assert '"items"' in str(caught.value)
    assert layer.table.steps == 0


def with_other_features():
    fit_as_one_process()
    fit_with_a_compressor_in_half_precision()
    refuse_what_cannot_work()


def test_fit_trains_as_one_process_does_or_is_refused():
    kernel_bytes = 4 * 2 * WIDTH
    jobs.run(with_other_features, ranks=[1, 1], servers=2, BYTEPS_MIN_COMPRESS_BYTES=kernel_bytes)


def fit_elastically():
    """A step has two passes. Any number of ranks share the same batches out."""
    table = bps.layers.Embedding(None, WIDTH, "random_normal", name="items")
    model = model_with(table, table)
    optimizer = bps.DistributedOptimizer(
        optimizers.Adagrad(0.1), backward_passes_per_step=2, average_aggregated_gradients=True
    )
    model.compile(optimizer, "mse")
    state = bps.elastic.KerasState(model, step=0, first=None)
    data = list(batches([0], changes.STEPS))

    @bps.elastic.run
    def train(state):
        if state.first is None:
            state.first = table.table.pull(np.arange(IDS))
        while state.step < changes.STEPS:
            changes.change_membership(state.step)
            model.train_on_batch(*(one[bps.rank() :: bps.size()] for one in data[state.step]))
            state.step += 1
            if state.step in (2, 10):  # So the job goes back on a step, and on half of another.
                state.commit()
        weights = model.get_weights()
        with pytest.raises(byteps_like.UsageError, match=r"Only elastic\.run can take table"):
            state.restore()
        assert all(map(np.array_equal, weights, model.get_weights()))

    train(state)
    plain = keras.layers.Embedding(IDS, WIDTH, weights=state.first)
    train_plainly(model_with(plain, plain), optimizers.Adagrad(0.1), 2, data)
    np.testing.assert_allclose(table.table.pull(np.arange(IDS)), plain.embeddings, atol=1e-5)
    return table.table.steps


def test_a_death_and_a_newcomer_change_no_row():
    assert changes.run(fit_elastically) == [changes.STEPS // 2] * 2


def save_load_and_make_mistakes(folder):
    ids, wanted = np.array([[0, -(2**62)]]), np.ones((1, 2, 2))
    layer = bps.layers.Embedding(None, 2, "ones", mask_zero=True, name="items")
    model = keras.Sequential([keras.Input((2,), dtype="int64"), layer])
    model.compile(bps.DistributedOptimizer(optimizers.SGD(1.0)), "mae")
    model.train_on_batch(ids, 2 * wanted)
    trained = model.predict_on_batch(ids)
    assert trained.tolist() == [[[1, 1], [1.5, 1.5]]]  # The mask leaves the id 0 out of the loss.
    model.save(folder / "model.keras")
    bps.save_tables(folder)
    layer.table.close()
    model = bps.load_model(folder / "model.keras")
    with pytest.raises(byteps_like.UsageError, match="Call load_tables"):
        model(ids)
    bps.load_tables(folder)
    np.testing.assert_array_equal(model(ids), trained)

    def train(optimizer):
        model.compile(optimizer, "mse")
        model.train_on_batch(ids, wanted)

    def use_a_distributed_tape():
        with tf.GradientTape() as tape:
            rows = model(ids)
        byteps_like.tensorflow.DistributedGradientTape(tape).gradient(rows, model.weights)

    for mistake, text in [
        (lambda: train("sgd"), '"items" must go from a plain tf.GradientTape to a Distributed'),
        (use_a_distributed_tape, "must go from a plain tf.GradientTape"),
        (lambda: train(bps.DistributedOptimizer("adam")), "by Adam, which would move every row"),
        (lambda: train(bps.DistributedOptimizer("rmsprop")), "cannot be trained by RMSprop"),
        (lambda: train(bps.DistributedOptimizer(optimizers.SGD(clipvalue=1))), "with clipvalue"),
        (lambda: model.layers[0](np.ones(2)), 'Give its Input dtype="int64"'),
        (lambda: bps.layers.Embedding(4, 2, "glorot_uniform"), "cannot start from GlorotUniform"),
    ]:
        with pytest.raises(byteps_like.UsageError, match=text):
            mistake()
    np.testing.assert_array_equal(model(ids), trained)

    train(bps.DistributedOptimizer("sgd"))
    best, trained = model.get_weights(), model(ids)
    bps.save_tables(folder)
    model.train_on_batch(ids, wanted)
    model.set_weights(best)
    with pytest.raises(byteps_like.UsageError, match=r"after 2 steps, .* has taken 3"):
        model(ids)
    bps.load_tables(folder)
    np.testing.assert_array_equal(model(ids), trained)


def test_a_saved_model_needs_its_tables_and_mistakes_are_named(tmp_path):
    jobs.run(save_load_and_make_mistakes, tmp_path, ranks=1)
