"""Compressors, a saved Keras model and a TensorFlow checkpoint. See samples.py."""

import keras
import numpy as np
import samples
import tensorflow as tf

import byteps_like.keras as bps
import byteps_like.tensorflow as bps_tf


def start(compression, weights):
    variables = [keras.Variable(weight, name=f"w{i}") for i, weight in enumerate(weights)]
    optimizer = bps_tf.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=compression)

    def take_step(step):
        optimizer.learning_rate = samples.rate(step)
        gradients = map(tf.constant, samples.gradients(step))
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return [variable.numpy() for variable in variables]

    return take_step


def new_model():
    layers = [keras.layers.Dense(2, use_bias=False), bps.SyncBatchNormalization()]
    model = keras.Sequential([keras.Input((3,)), *layers])
    optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.9))
    model.compile(optimizer, "mse", jit_compile=False, run_eagerly=True)
    optimizer.build(model.trainable_variables)
    return model


def train(model, steps):
    inputs = np.concatenate([samples.gradients(step)[0][:12] for step in steps]).reshape(-1, 3) / 50
    callbacks = [bps.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(inputs, inputs[:, :2], batch_size=4, shuffle=False, verbose=0, callbacks=callbacks)
    return model.get_weights()


def checkpoint_of(model):
    return tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer)


def write(folder):
    samples.write_compressors(folder / "tensorflow-compressors.pickle", bps_tf.Compression, start)
    train(model := new_model(), samples.FIRST_STEPS)
    if bps.rank() == 0:
        model.save(folder / "model.keras")
        checkpoint_of(model).write(str(folder / "tensorflow-checkpoint"))
    samples.store(folder / "keras-later.pickle", train(model, samples.LATER_STEPS))


def resume(folder):
    samples.resume_compressors(folder / "tensorflow-compressors.pickle", bps_tf.Compression, start)
    expected = samples.load(folder / "keras-later.pickle")
    model = bps.load_model(folder / "model.keras")
    samples.check(train(model, samples.LATER_STEPS), expected, "the saved model")
    model = new_model()
    if bps.rank() == 0:
        checkpoint_of(model).read(str(folder / "tensorflow-checkpoint")).assert_consumed()
    samples.check(train(model, samples.LATER_STEPS), expected, "the checkpoint")


if __name__ == "__main__":
    samples.main(write, resume)
