"""One rank of a comparison on TensorFlow. All contestants run the same custom loop.

It also runs under Horovod's Python 3.9 and TensorFlow 2.15.
"""

from contextlib import nullcontext

import numpy as np
import tensorflow as tf
from timing import measure, timed


class Ours:
    scope = nullcontext

    def __init__(self, work):
        import byteps_like.tensorflow as bps

        bps.init()
        self.bps, self.rank, self.size, self.barrier = bps, bps.rank(), bps.size(), bps.barrier

    def wrap(self, optimizer):
        return self.bps.DistributedOptimizer(optimizer)

    def tape(self, tape):
        return tape

    def function(self, step):
        return tf.function(step)

    def gather(self, tensor):
        return self.bps.allgather(tensor[None])


class Unwrapped(Ours):
    """Measures the computing alone, with no exchange. All ranks get the same batch."""

    shares_batches = True

    def wrap(self, optimizer):
        return optimizer


class Horovod(Unwrapped):
    shares_batches = False

    def __init__(self, work):
        import horovod.tensorflow as hvd

        hvd.init()
        self.bps, self.rank, self.size = hvd, hvd.rank(), hvd.size()

    def barrier(self):
        self.bps.allreduce(tf.zeros(1))

    def tape(self, tape):
        return self.bps.DistributedGradientTape(tape)


class Strategy(Unwrapped):
    shares_batches = False

    def __init__(self, work):
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=work["pack"])
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        self.rank, self.scope = self.strategy.cluster_resolver.task_id, self.strategy.scope

    def barrier(self):
        self.gather(tf.zeros(1)).numpy()

    def function(self, step):
        return tf.function(lambda: self.strategy.run(step))

    def gather(self, tensor):
        return self.strategy.gather(self.strategy.run(lambda: tensor[None]), 0)


def _trainer(library, widths, batch, wrapped=True):
    tf.keras.utils.set_random_seed(0)
    with library.scope():
        layers = [tf.keras.layers.Dense(width, "tanh") for width in widths[1:]]
        model = tf.keras.Sequential([tf.keras.Input(widths[:1]), *layers])
        optimizer = tf.keras.optimizers.SGD(0.1)
        optimizer = library.wrap(optimizer) if wrapped else optimizer
        optimizer.build(model.trainable_variables)
    seed = library.rank * (not getattr(library, "shares_batches", False))
    inputs = tf.random.stateless_normal([batch, widths[0]], [seed, 0])
    variables = model.trainable_variables

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs)))
        gradients = library.tape(tape).gradient(loss, variables)
        optimizer.apply_gradients([(one, variables[i]) for i, one in enumerate(gradients)])

    return model, library.function(step)


def steps(library, case, iterations):
    model, step = _trainer(library, **case)
    for _ in range(iterations):
        yield timed(library, step)
    norms = library.gather(tf.constant([np.linalg.norm(one) for one in model.get_weights()]))
    assert np.allclose(norms, norms[0], 1e-6, 0), "the ranks' weights differ"


def overhead(library, case, iterations):
    """A wrapped step's time as a multiple of a plain one's, taken in turn.

    Each is made and run once before the other and once after it, so that order favours neither.
    """
    four = [_trainer(library, **case, wrapped=each)[1] for each in (False, True, True, False)]
    for _ in range(iterations):
        first, *wrapped, last = (timed(library, step)[0] for step in four)
        yield sum(wrapped) / (first + last), 0


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)
    libraries = {"ours": Ours, "unwrapped": Unwrapped, "horovod": Horovod, "strategy": Strategy}
    measure(libraries, {"steps": steps, "overhead": overhead})
