"""fit() gives one model and one process's metrics, whatever the callbacks' order, or an error."""

import functools
import gc
import shutil

import job_cases
import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import byteps_like
import byteps_like.keras as bps
from byteps_like.keras import callbacks

K, L, Lambda = keras.optimizers, keras.layers, keras.callbacks.LambdaCallback
X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
Y = (X[:, :1] + np.random.default_rng(1).normal(size=(16, 1)) > 0).astype(np.float32)


def net(distributed, seed=0, optimizer=None, first=(), **compiling):
    """Only rank 0 starts from the weights of the plain model."""
    keras.utils.set_random_seed(seed + bps.rank() * distributed)
    model = keras.Sequential([keras.Input([3]), *first, L.Dense(1, "sigmoid")])
    optimizer = optimizer or K.SGD(0.5, 0.9)
    model.compile(wrapped(optimizer, distributed), "mse", **compiling)
    return model


def wrapped(optimizer, distributed):
    return bps.DistributedOptimizer(optimizer) if distributed else optimizer


def broadcast(distributed):
    return [callbacks.BroadcastGlobalVariablesCallback(0)] * distributed


def on_root(distributed, *more):
    return list(more) if bps.rank() == 0 or not distributed else []


def fit(model, distributed, listed, epochs=1, **options):
    rows, batch = (slice(bps.rank(), None, 2), 4) if distributed else (slice(None), 8)
    return model.fit(X[rows], Y[rows], batch, epochs, 0, listed, shuffle=False, **options).history


def restored_late(distributed, directory):
    """The same callbacks serve two models, and two fits of each."""

    def restore(*_):
        model.set_weights([weight + 1 for weight in model.get_weights()])

    listed = broadcast(distributed) + on_root(distributed, Lambda(on_epoch_begin=restore))
    for seed in (0, 10):
        model = net(distributed, seed)
        for _ in range(2):
            fit(model, distributed, listed)
    return model.get_weights()


def backed_up_on_the_root(distributed, directory):
    """The others learn the epoch from it, and the schedule goes on from the first rate."""
    folder = directory / f"backup-{bps.rank()}-{distributed}"
    for epochs in (2, 4, 4) if distributed else (4,):  # The last has no step left to take.
        model = net(distributed)
        backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
        halving = callbacks.LearningRateScheduleCallback(lambda epoch: 0.5**epoch)
        fit(
            model,
            distributed,
            [*broadcast(distributed), *on_root(distributed, backup), halving],
            epochs,
        )
    shutil.rmtree(folder, ignore_errors=True)
    return model.get_weights()


class Hidden(keras.Model):
    """Keras lists neither its scale nor the state of its optimizers."""

    def __init__(self, distributed):
        super().__init__()
        own = bps.rank() * distributed
        self.scale = tf.Variable(1.0 + own, trainable=False)
        self.dense = L.Dense(1, kernel_initializer=keras.initializers.Constant(own))
        self.by_weight = {name: wrapped(K.SGD(0.1 + own, 0.9), distributed) for name in "kb"}
        self.dense.build([None, 3])
        if not own:
            self.by_weight["b"].build([self.dense.bias])
            self.by_weight["b"].momentums[0].assign([0.5])
        self.compile()

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.scale * self.dense(batch[0]) - batch[1]))
        for name, weight, gradient in zip(
            "kb", self.weights, tape.gradient(loss, self.weights), strict=True
        ):
            self.by_weight[name].apply([gradient], [weight])
        return {"last": loss}


def unlisted_state(distributed, directory):
    model = Hidden(distributed)
    log = fit(
        model,
        distributed,
        broadcast(distributed) + [callbacks.MetricAverageCallback()] * distributed,
    )
    return [*model.get_weights(), log["last"]]


def adapted_on_each_shard(distributed, directory):
    norm = L.Normalization()
    norm.adapt(X[bps.rank() * distributed :: 2])
    model = net(distributed, first=[norm])
    fit(model, distributed, broadcast(distributed))
    return model.get_weights()


class OnlyEager(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = L.Dense(1)

    def build(self, shape):
        pass

    def call(self, x):
        return self.dense(x.numpy())


def eager_and_unbuilt(distributed, directory):
    keras.utils.set_random_seed(bps.rank() * distributed)
    model = OnlyEager()
    model.compile(wrapped(K.SGD(0.1), distributed), "mse", run_eagerly=True)
    fit(model, distributed, broadcast(distributed))
    return model.get_weights()


def metrics(distributed, directory):
    """Validation shards of 13 and 3. A callback before ours reads the logs, and adds to them."""
    kinds = keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(name="hits"), "r2_score"
    model, seen = net(distributed, metrics=list(kinds)), []

    def watch(epoch, logs):
        seen.append([logs[name] for name in sorted(logs)])
        logs["own"] = float(bps.rank()) if distributed else 0.5

    held = (slice(13), slice(13, None))[bps.rank()] if distributed else slice(None)
    listed = [Lambda(on_epoch_end=watch), *broadcast(distributed)]
    listed += [callbacks.MetricAverageCallback()] * distributed
    log = fit(model, distributed, listed, 2, validation_data=(X[held], Y[held]))
    assert len(log) == 9
    return [seen, *(log[name] for name in sorted(log))]


class Largest(keras.metrics.Metric):
    def __init__(self, name="largest", **options):
        super().__init__(name=name, **options)
        self.value = self.add_variable((), "zeros")

    def update_state(self, labels, predictions, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(predictions)))

    def result(self):
        return self.value + 0


class MergedLargest(Largest):
    def merge_state(self, metrics):
        self.value.assign(max(one.value.numpy() for one in [self, *metrics]))


class Count(Largest):
    def update_state(self, labels, predictions, sample_weight=None):
        self.value.assign(self.value + tf.reduce_sum(labels * predictions))


class LiveCount(Count):
    def result(self):
        return self.value  # Keras logs the variable, which validation then overwrites.


class Ratio(keras.metrics.Metric):
    """Keras does not list its variable."""

    def __init__(self):
        super().__init__(name="ratio")
        self.sums = tf.Variable([0.0, 0.0], trainable=False)

    def update_state(self, labels, predictions, sample_weight=None):
        self.sums.assign_add([tf.reduce_sum(labels), tf.reduce_sum(predictions)])

    def result(self):
        return {"quotient": self.sums[0] / self.sums[1]}

    def reset_state(self):
        self.sums.assign([0.0, 0.0])


class InPython(keras.metrics.Metric):
    def update_state(self, labels, predictions, sample_weight=None):
        self.seen += float(tf.reduce_sum(labels))

    def result(self):
        return self.seen

    def reset_state(self):
        self.seen = 0.0


def metric_without_variables():
    """It is averaged, before any callback sees it, and validation does not replace it."""
    metric, seen = InPython(name="own"), {}
    metric.reset_state()
    listed = [Lambda(on_epoch_end=lambda _, logs: seen.update(logs)), *broadcast(True)]
    listed += [callbacks.MetricAverageCallback()]
    fit(net(True, metrics=[metric], run_eagerly=True), True, listed, validation_data=(X, Y))
    assert (seen["own"], seen["val_own"]) == (Y.sum() / 2, Y.sum())


def own_metrics(distributed, directory):
    kinds = [
        MergedLargest(),
        Count("count"),
        (LiveCount if distributed else Count)("live"),
        Ratio(),
    ]
    model = net(distributed, metrics=kinds, run_eagerly=True)
    held = (slice(13), slice(13, None))[bps.rank()] if distributed else slice(None)
    listed = broadcast(distributed) + [callbacks.MetricAverageCallback()] * distributed
    log = fit(model, distributed, listed, 2, validation_data=(X[held], Y[held]))
    assert len(log) == 10
    return [log[name] for name in sorted(log)]


def validated_on_the_root(distributed, directory):
    listed = broadcast(distributed) + [callbacks.MetricAverageCallback()] * distributed
    held = (X, Y) if on_root(distributed, True) else None
    log = fit(net(distributed, run_eagerly=True), distributed, listed, validation_data=held)
    return [log["loss"], log["val_loss"]]


def local_layer():
    """Its size differs, so neither it nor its momentum could be broadcast."""
    own = L.Dense(2 + bps.rank(), use_bias=False)
    top = keras.Sequential([L.Lambda(lambda x: x[:, :2]), L.Dense(1)])
    model = keras.Sequential([own, top])
    model.compile(bps.PartialDistributedOptimizer(K.SGD(0.1, 0.9), local_layers=[own]), "mse")
    for _ in range(2):
        fit(model, True, broadcast(True))
    first, second = bps.allgather_object(model.get_weights())
    assert (first[0][:, :2] != second[0][:, :2]).all() and (first[1] == second[1]).all()


def errors(directory):
    def nudge(*_):
        model.set_weights([weight + bps.rank() for weight in model.get_weights()])

    model = net(True, run_eagerly=True)
    with pytest.raises(byteps_like.MismatchError, match="BroadcastGlobalVariablesCallback"):
        fit(model, True, [])
    with pytest.raises(byteps_like.MismatchError, match="different epochs, from 0 to 1"):
        fit(model, True, broadcast(True), 2, initial_epoch=bps.rank())
    fit(model, True, broadcast(True))
    with pytest.raises(byteps_like.MismatchError, match="differ in the values"):
        fit(model, True, [Lambda(on_epoch_end=nudge)])  # After the last step.

    unlike = net(True, metrics=["mae"] * bps.rank(), run_eagerly=True)
    with pytest.raises(byteps_like.MismatchError, match="same metrics"):
        fit(unlike, True, [*broadcast(True), callbacks.MetricAverageCallback()])

    unmerged = net(True, metrics=[Largest()], run_eagerly=True)
    with pytest.raises(byteps_like.UsageError, match="Give Largest a method merge_state"):
        fit(unmerged, True, [*broadcast(True), callbacks.MetricAverageCallback()])

    model.save(file := directory / f"{bps.rank()}.keras")
    model = keras.models.load_model(file)
    with pytest.raises(byteps_like.MismatchError, match="Nothing averages"):
        fit(model, True, broadcast(True))
    fit(model, True, [callbacks.BroadcastGlobalVariablesCallback(0, ranks_may_differ=True)])

    model = bps.load_model(file)
    halving = callbacks.LearningRateScheduleCallback(0.5)
    with pytest.raises(byteps_like.UsageError, match="needs initial_lr"):
        fit(model, True, [*broadcast(True), halving], 2, initial_epoch=1)

    model = net(True, first=[L.Discretization([0.0, 1.0 + bps.rank()], output_mode="multi_hot")])
    with pytest.raises(byteps_like.MismatchError, match="bin boundaries"):
        fit(model, True, broadcast(True))


def uneven_steps():
    """The comparison at the end of fit() does not keep rank 0 from its join()."""
    model = net(True, run_eagerly=True)
    fit(model, True, broadcast(True), 1 + bps.rank())
    assert bps.join() == 1
    assert model.optimizer.iterations.numpy() == 2 + 2 * bps.rank()


CASES = [
    restored_late,
    backed_up_on_the_root,
    unlisted_state,
    adapted_on_each_shard,
    eager_and_unbuilt,
    metrics,
    own_metrics,
    validated_on_the_root,
]


CHECKS = [errors, local_layer, uneven_steps, metric_without_variables]


def all_cases(run, directory):
    def errors_and_cleanup():
        errors(directory)
        gc.collect()  # A refused fit() leaves an iterator, which is slow to free once it is old.

    def distributed_and_plain(case):
        return case(True, directory), case(False, directory)

    checks = {check.__name__: check for check in CHECKS} | {"errors": errors_and_cleanup}
    run(checks | {case.__name__: functools.partial(distributed_and_plain, case) for case in CASES})


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    return job_cases.Results(request, all_cases, tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("case", [check.__name__ for check in CHECKS])
def test_a_check_passes_on_every_rank(results, case):
    assert results[case] == [None, None]


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_every_rank_has_the_result_of_one_process(results, case):
    for of_rank in results[case]:
        for ours, plain in zip(*of_rank, strict=True):
            assert np.isfinite(plain).all()
            assert_allclose(ours, plain, 1e-4, 1e-5)
