"""An elastic fit(), under Horovod's names, ends with the weights of one that met no fault."""

import changes
import keras
import numpy as np
import tensorflow as tf

import byteps_like.compat._horovod_keras as hvd
from byteps_like.compat._horovod_tensorflow import size_op

EPOCHS, BATCHES = 2, changes.STEPS // 2


def build(seed, wrap=lambda optimizer: optimizer):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Embedding(50, 8), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile(
        wrap(keras.optimizers.SGD(0.1, 0.9, global_clipnorm=100)), "mse", jit_compile=False
    )
    return model


def batches(first, last, shard=slice(None)):
    ids = np.random.default_rng(0).integers(50, size=(changes.STEPS, 8, 3), dtype=np.int32)
    ids = ids[first:last, shard]
    return tf.data.Dataset.from_tensor_slices((ids, np.float32(ids.sum(-1, keepdims=True) % 2)))


def fit_elastically():
    model = build(hvd.rank(), hvd.DistributedOptimizer)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0, sizes="")
    size_in_a_graph = tf.function(size_op)

    def begin_step(batch, logs):
        changes.change_membership(state.epoch * BATCHES + state.batch)
        state.sizes += str(int(size_in_a_graph()))

    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        keras.callbacks.LambdaCallback(on_train_batch_begin=begin_step),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=3),  # It finds its own place.
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]

    @hvd.elastic.run
    def fit(state):
        while state.epoch < EPOCHS:
            first, shard = state.epoch * BATCHES, slice(hvd.rank(), None, hvd.size())
            data = batches(first + state.batch, first + BATCHES, shard)
            model.fit(data, callbacks=callbacks, verbose=0, shuffle=False)

    fit(state)
    assert (type(state.epoch), type(state.sizes)) == (int, str)
    return state.sizes, model.get_weights()


def fit_plainly():
    model = build(0)
    model.fit(batches(0, changes.STEPS), verbose=0, shuffle=False)
    return model.get_weights()


def test_a_death_and_a_newcomer_change_nothing():
    survivor, newcomer = changes.run(fit_elastically)
    assert survivor[0] == newcomer[0] == "222111111222"
    for wanted, first, second in zip(fit_plainly(), survivor[1], newcomer[1], strict=True):
        np.testing.assert_allclose(first, wanted, atol=1e-5)
        np.testing.assert_array_equal(first, second)
