"""One rank that trains an MLP with Keras's fit(), on the back end that KERAS_BACKEND names."""

import time

import keras
import numpy as np
from timing import measure

import byteps_like.keras as bps


class Library:
    def __init__(self, work, wraps):
        bps.init()
        self.rank, self.wraps, self.jit_compile = bps.rank(), wraps, work["jit_compile"]


class Stopwatch(keras.callbacks.Callback):
    """Times each step as `timing.timed` does. Keras reads the loss before the step's end."""

    def __init__(self):
        super().__init__()
        self.times = []

    def on_train_batch_begin(self, batch, logs=None):
        bps.barrier()
        self.began, self.cpu = time.perf_counter(), time.process_time()

    def on_train_batch_end(self, batch, logs=None):
        elapsed = time.perf_counter() - self.began
        bps.barrier()
        self.times.append((elapsed, time.process_time() - self.cpu))


def steps(library, case, iterations):
    """A wrapped optimizer also checks that the ranks end with the same weights."""
    keras.utils.set_random_seed(0)
    widths, batch = case["widths"], case["batch"]
    layers = [keras.layers.Dense(width, "tanh") for width in widths[1:]]
    model, optimizer = (
        keras.Sequential([keras.Input(widths[:1]), *layers]),
        keras.optimizers.SGD(0.1),
    )
    optimizer = bps.DistributedOptimizer(optimizer) if library.wraps else optimizer
    model.compile(optimizer, "mse", jit_compile=library.jit_compile)
    inputs = np.random.default_rng(library.rank).normal(size=(batch * iterations, widths[0]))
    stopwatch = Stopwatch()
    model.fit(inputs, np.zeros((len(inputs), widths[-1])), batch, verbose=0, callbacks=[stopwatch])
    return stopwatch.times


if __name__ == "__main__":
    libraries = {"ours": lambda w: Library(w, True), "unwrapped": lambda w: Library(w, False)}
    measure(libraries, {"steps": steps})
