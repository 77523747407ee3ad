"""fit() on shards against plain Keras on the whole batches; the callbacks; saved models."""

import functools
import gc
import sys

import job_cases
import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.keras as bps
import byteps_like.tensorflow.keras as same
from byteps_like.keras import callbacks

RANKS, BATCH, STEPS = 2, 8, 4
K, L = keras.optimizers, keras.layers


def data(distributed):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(STEPS * BATCH, 4)), random.normal(size=(STEPS * BATCH, 1))
    shard = slice(bps.rank(), None, RANKS) if distributed else slice(None)
    batch = BATCH // RANKS if distributed else BATCH
    return {"x": x[shard], "y": y[shard], "batch_size": batch, "shuffle": False, "verbose": 0}


def dense(units, distributed, **options):
    """Only rank 0 starts from the weights of the plain model."""
    seed = units + 100 * bps.rank() * distributed
    return L.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed), **options)


def mlp(distributed, middle=(), has_input=True):
    first = dense(5, distributed, activation="tanh", kernel_regularizer="l2")
    last = dense(1, distributed, kernel_constraint=keras.constraints.MaxNorm(1))
    return keras.Sequential([*[keras.Input([4])] * has_input, first, *middle, last])


def fit(model, optimizer, distributed, more=(), wrapping=None, epochs=2, **compiling):
    if distributed:
        optimizer = bps.DistributedOptimizer(optimizer, **wrapping or {})
    model.compile(optimizer, "mse", **compiling)
    ours = [callbacks.BroadcastGlobalVariablesCallback(0, ""), callbacks.MetricAverageCallback("")]
    history = model.fit(**data(distributed), epochs=epochs, callbacks=ours * distributed + [*more])
    return [*model.get_weights(), np.array(history.history["loss"])]


def basic(distributed, **compiling):
    if bps.rank() == 1:
        mlp(False)  # Shifts the numbers in this rank's names.
    return fit(mlp(distributed), K.AdamW(0.05, 0.1, global_clipnorm=0.5), distributed, **compiling)


def by_name(distributed):
    return fit(mlp(distributed), "adam", distributed)


def unbuilt(distributed, **compiling):
    return fit(mlp(distributed, has_input=False), K.Adam(0.05), distributed, **compiling)


class Subclassed(keras.Model):
    def __init__(self, distributed):
        super().__init__()
        self.inner = mlp(distributed, has_input=False)

    def call(self, x, training):
        return self.inner(x)


def subclassed(distributed):
    model = Subclassed(distributed)
    model.built = True  # As after a build() that reaches none of its layers.
    return fit(model, K.Adam(0.05), distributed)


def cloned_and_wrapped_late(distributed):
    norm = (bps.SyncBatchNormalization if distributed else L.BatchNormalization)()
    model = keras.models.clone_model(mlp(distributed, [norm]))
    model.compile(K.SGD(0.1), "mse")
    model.fit(**data(False))
    ours = []
    if distributed:
        bps.DistributedOptimizer(model.optimizer)
        ours = [callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(**data(distributed), callbacks=ours)
    return model.get_weights()


def batch_norm(distributed):
    norm = (bps.SyncBatchNormalization if distributed else L.BatchNormalization)(momentum=0.5)
    return fit(mlp(distributed, [norm]), K.SGD(0.1), distributed)


def masked_batch_norm(distributed):
    layer = (bps.SyncBatchNormalization if distributed else L.BatchNormalization)(momentum=0.5)
    x = np.random.default_rng(0).normal(1000, 1, (4, 3, 2)).astype(np.float32)
    mask = np.array([[1, 1, 1], [0, 0, 0], [1, 0, 1], [0, 1, 0]], bool)
    shard = slice(bps.rank(), None, RANKS) if distributed else slice(None)
    layer(x[shard], training=True, mask=tf.constant(mask[shard]))
    return layer.get_weights()


def passes(distributed):
    """Two batches of a rank make a step, as in Keras's own accumulation."""
    wrapping = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    optimizer = K.SGD(0.1, 0.9, gradient_accumulation_steps=None if distributed else 2)
    return fit(mlp(distributed), optimizer, distributed, wrapping=wrapping)


def mixed_precision():
    """compile() puts a LossScaleOptimizer around ours. One sample of rank 1 overflows."""
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp(True)
    model.compile(bps.DistributedOptimizer(K.SGD(0.01)), "mse")
    keras.config.set_dtype_policy("float32")
    model.optimizer.initial_scale, batches = 16.0, data(True)
    batches["y"][5] *= 1e9 if bps.rank() == 1 else 1
    model.fit(**batches, callbacks=[callbacks.BroadcastGlobalVariablesCallback(0)])
    assert model.optimizer.iterations.numpy() == STEPS - 1
    assert model.optimizer.dynamic_scale.numpy() == 8
    for first, second in zip(*bps.allgather_object(model.get_weights()), strict=True):
        assert np.isfinite(first).all() and (first == second).all()


class Own(K.SGD):
    pass


def resumed(distributed, directory, suffix):
    """Only rank 0 reads the checkpoint, or all do."""
    file = directory / f"{bps.rank()}-{distributed}.{suffix}"
    if suffix == "weights.h5":
        model = mlp(distributed)
        fit(model, K.Adam(0.05), distributed)
        model.save_weights(file)
        model, optimizer = mlp(distributed), K.Adam(0.05)
        if bps.rank() == 0 or not distributed:
            model.compile(optimizer, "mse")
            optimizer.build(model.trainable_variables)
            model.load_weights(file)
        return fit(model, optimizer, distributed)
    norm = (bps.SyncBatchNormalization if distributed else L.BatchNormalization)()
    model = mlp(distributed, [norm])
    fit(model, Own(0.1, 0.9), distributed)
    model.save(file)
    if distributed:
        bps.load_model(file, None, {"Own": Own}, bps.Compression.fp16)
        model = bps.load_model(file, custom_optimizers=[Own])
    else:
        model = keras.models.load_model(file, {"Own": Own})
    assert type(model.optimizer) is Own
    model.fit(**data(distributed))
    return model.get_weights()


def corrected_momentum(distributed):
    """The correction makes Keras's SGD into the one that keeps the rate out of its momentum."""
    model, rates = mlp(distributed), [0.1 * 0.5**epoch for epoch in range(3)]
    if distributed:
        schedule = callbacks.LearningRateScheduleCallback(lambda epoch: 0.5**epoch)
        return fit(model, K.SGD(0.1, 0.9), True, [schedule], epochs=3)[:-1]
    whole, variables = data(False), model.trainable_variables
    velocities = [0] * len(variables)
    for rate in rates:
        for x, y in zip(np.split(whole["x"], STEPS), np.split(whole["y"], STEPS), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y)) + sum(model.losses)
            for i, gradient in enumerate(tape.gradient(loss, variables)):
                velocities[i] = 0.9 * velocities[i] + gradient
                variables[i].assign_sub(rate * velocities[i])
                variables[i].assign((variables[i].constraint or tf.identity)(variables[i]))
    return model.get_weights()


def learning_rates():
    seen, ends = [], []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(
            float(model.optimizer.learning_rate.numpy())
        )
    )
    schedule = [
        callbacks.LearningRateWarmupCallback(2, verbose=1),
        callbacks.LearningRateScheduleCallback(0.1, start_epoch=3, end_epoch=4),
        callbacks.LearningRateScheduleCallback(lambda e: 1 / e, 4, staircase=False, initial_lr=1),
    ]
    model = mlp(True)
    fit(model, K.SGD(0.2), True, [*schedule, watch], epochs=5)
    warming = [0.2 * (1 + (step + 1) / STEPS * (RANKS - 1) / 2) / RANKS for step in range(8)]
    falling = [1 / (4 + step / STEPS) for step in range(STEPS)]
    assert_allclose(seen, [*warming, *[0.2] * STEPS, *[0.02] * STEPS, *falling], 1e-6)
    assert_allclose(model.history.history["lr"], seen[STEPS - 1 :: STEPS])

    warm_up = callbacks.LearningRateWarmupCallback(1)
    fit(other := mlp(True), K.SGD(0.5), True, [warm_up], steps_per_execution=STEPS)
    assert other.optimizer.learning_rate.numpy() == 0.5

    endless = tf.data.Dataset.from_tensors((np.ones((1, 4)), np.ones((1, 1)))).filter(
        lambda *_: True
    )
    with pytest.raises(byteps_like.UsageError, match="steps_per_epoch"):
        model.fit(endless, callbacks=schedule[:1], verbose=0)
    for corrects in (True, False):
        warm_up = callbacks.LearningRateWarmupCallback(1, corrects, 2 * STEPS)
        halve = callbacks.LearningRateScheduleCallback(0.5, 1, 2, False, corrects, STEPS, 0.1)
        seen.clear()
        ends.append(fit(model := mlp(True), K.SGD(0.2, 0.9), True, [warm_up, halve, watch])[0])
        assert_allclose(seen[1:3] + seen[-1:], [0.125, 0.1375, 0.05], 1e-6)
    assert not np.allclose(*ends)
    with pytest.raises(byteps_like.UsageError, match="schedule of its own"):
        fit(mlp(True), K.SGD(K.schedules.CosineDecay(0.1, 9)), True, schedule[:1])
    with pytest.raises(byteps_like.UsageError, match="multiplier"):
        callbacks.LearningRateScheduleCallback("half")


def interface():
    rank = bps.rank()
    assert same.DistributedOptimizer is bps.DistributedOptimizer
    assert same.callbacks.MetricAverageCallback is callbacks.MetricAverageCallback
    assert bps.push_pull(float(rank)) == 0.5 and bps.push_pull(rank, "n", False) == 1
    assert bps.broadcast(rank, 1) == 1 and bps.allreduce(rank, op=bps.Max) == 1
    assert bps.allgather([rank]).numpy().tolist() == [0, 1]
    assert bps.reducescatter([2.0, 4.0 * rank]).numpy().tolist() == [2]

    logs = {"loss": rank, "classes": np.array([rank, 2]), "note": "text"}
    logs |= {"val_loss": tf.constant(3.0)} if rank == 0 else {}
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs.pop("classes").tolist() == [0.5, 2]
    assert logs == {"loss": 0.5, "note": "text", "val_loss": 3}

    model = mlp(True, [L.Dropout(0.5, seed=rank)])
    fit(model, K.SGD(), True, epochs=1)
    masks = bps.allgather_object(model.layers[1](np.ones(100), training=True).numpy())
    assert (masks[0] != masks[1]).any()

    weight, third = keras.Variable(0.0), tf.constant(1 / 3)
    wrapped = bps.DistributedOptimizer(K.SGD(1.0), "name", "", "", bps.Compression.fp16, True)
    wrapped.apply_gradients([(third, weight)])
    with tf.GradientTape() as tape:
        loss = weight * third
    tape = byteps_like.tensorflow.DistributedGradientTape(tape, "", "", bps.Compression.fp16)
    assert -weight.numpy() == tape.gradient(loss, weight.value) == np.float32(np.float16(1 / 3))

    with pytest.raises(byteps_like.UsageError, match="broadcast_variables"):
        bps.broadcast_global_variables(0)
    with pytest.raises(byteps_like.MismatchError, match="number of variables"):
        fit(mlp(True, [L.Dense(5)] * rank), K.SGD(), True)


P = functools.partial
CASES = {
    "graph": basic,
    "eager": P(basic, run_eagerly=True),
    "several-steps-at-once": P(basic, steps_per_execution=3),
    "by-name": by_name,
    "unbuilt": unbuilt,
    "unbuilt-several-steps": P(unbuilt, steps_per_execution=2),
    "subclassed": subclassed,
    "cloned-and-wrapped-late": cloned_and_wrapped_late,
    "batch-norm": batch_norm,
    "masked-batch-norm": masked_batch_norm,
    "passes": passes,
    "corrected-momentum": corrected_momentum,
}
FORMATS = ("keras", "weights.h5")
CHECKS = {check.__name__: check for check in (mixed_precision, learning_rates, interface)}


def run_check(check):
    check()
    # A refused fit() leaves an iterator, which TensorFlow may take as long to free as it lived.
    gc.collect()
    assert not any(tf.data.Iterator in type(one).__mro__ for one in gc.get_objects())


def save_for_plain_keras(directory):
    for suffix in ("keras", "h5"):
        model = mlp(True, [bps.SyncBatchNormalization()])
        fit(model, K.LossScaleOptimizer(K.Adam()), True, wrapping={"backward_passes_per_step": 2})
        model.save(directory / f"for-plain-keras-{bps.rank()}.{suffix}")


def distributed_and_plain(case):
    return case(True), case(False) if bps.rank() == 0 else None


def all_cases(run, directory):
    cases = CASES | {suffix: P(resumed, directory=directory, suffix=suffix) for suffix in FORMATS}
    run(
        {name: P(run_check, check) for name, check in CHECKS.items()}
        | {name: P(distributed_and_plain, case) for name, case in cases.items()}
        | {"saved": P(save_for_plain_keras, directory)}
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


pytestmark = pytest.mark.timeout(job_cases.TIMEOUT)


@pytest.fixture(scope="module")
def results(request, directory):
    return job_cases.Results(request, all_cases, directory, ranks=RANKS)


@pytest.mark.parametrize("case", CHECKS)
def test_a_check_passes_on_every_rank(results, case):
    assert results[case] == [None] * RANKS


@pytest.mark.parametrize("case", [*CASES, *FORMATS])
def test_ranks_end_with_the_weights_and_losses_of_one_process(results, case):
    (first, plain), (second, _) = results[case]
    for one, other, wanted in zip(first, second, plain, strict=True):
        assert_array_equal(one, other)
        assert np.isfinite(wanted).all()
        assert_allclose(one, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("case", ["saved"])
def test_a_saved_model_opens_without_this_package(results, directory, case):
    assert results[case] == [None] * RANKS
    script = f"""
import sys, warnings
sys.modules["byteps_like"] = None
import keras, numpy as np
warnings.filterwarnings("error", "Skipping variable")
model = keras.models.load_model({str(directory / "for-plain-keras-0.keras")!r})
assert type(model.optimizer.inner_optimizer) is keras.optimizers.Adam
model.fit(np.ones((2, 4)), np.zeros((2, 1)), verbose=0)
print("steps", model.optimizer.iterations.numpy())
keras.models.load_model({str(directory / "for-plain-keras-0.h5")!r}, {{"mse": "mse"}}, False)
"""
    with jobs.Process([sys.executable, "-c", script]) as process:
        assert f"steps {STEPS + 1}" in process.succeed()
