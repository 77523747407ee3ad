"""TensorFlow 2.15 has Keras 2, and its kernels block a thread while they wait for other ranks."""

import pytest
from jobs import BPS, Process, all_fail_with
from needs import mxnet_python

SCRIPT = """
import numpy as np, tensorflow as tf, byteps_like.keras as bps
assert tf.__version__.startswith("2.15")
tf.config.threading.set_inter_op_parallelism_threads(1)
bps.init()
x = np.arange(32.0).reshape(16, 2) / 32

def train(optimizer, rows, batch):
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(optimizer, "mse")
    model.fit(rows, rows[:, :1] ** 2, batch, epochs=3, shuffle=False, verbose=0)
    return model.get_weights()[0]

for make in (tf.keras.optimizers.Adam, tf.keras.optimizers.legacy.SGD):
    ours = train(bps.DistributedOptimizer(make(0.1)), x[bps.rank() :: 2], 2)
    np.testing.assert_allclose(ours, train(make(0.1), x, 4), 1e-4)

C, L, RANK = bps.callbacks, tf.keras.layers, bps.rank()

def with_callbacks(is_sharded, make):
    # The weights come with the first batch, and only the root has the right rate.
    tf.keras.utils.set_random_seed(RANK * is_sharded)
    norm = bps.SyncBatchNormalization() if is_sharded else L.BatchNormalization()
    model = tf.keras.Sequential([L.Dense(3, "tanh"), norm, L.Dense(1, "sigmoid")])
    optimizer, rows, held, ours = make(0.1 + RANK * is_sharded), x, x, []
    if is_sharded:
        optimizer = bps.DistributedOptimizer(optimizer)
        rows, held = x[RANK::2], np.split(x, [13])[RANK]
        ours = [C.BroadcastGlobalVariablesCallback(0), C.MetricAverageCallback()]
    model.compile(optimizer, "mse", tf.keras.metrics.AUC(name="auc"))
    labels = lambda some: 1.0 * (some[:, :1] * 32 % 6 == 0)
    options = {"validation_data": (held, labels(held)), "shuffle": False}
    log = model.fit(rows, labels(rows), len(rows) // 2, 2, 0, ours, **options)
    assert model.layers[1].get_config().get("synchronized", False) == is_sharded
    return [*model.get_weights(), *(log.history[name] for name in ("auc", "val_loss", "val_auc"))]

for make in (tf.keras.optimizers.SGD, tf.keras.optimizers.legacy.SGD):
    for ours, plain in zip(with_callbacks(True, make), with_callbacks(False, make), strict=True):
        np.testing.assert_allclose(ours, plain, 1e-4, 1e-5)

class Tracking(tf.keras.Model):
    # The first validation puts a metric before its own, and its weights include a vocabulary.
    def __init__(self):
        super().__init__()
        self.lookup, self.tracker = L.IntegerLookup(), tf.keras.metrics.Mean("tracked")
        self.lookup.adapt([1, 2])

    def call(self, x):
        return x

    def train_step(self, batch):
        return {"tracked": self.tracker(batch[0])}

model, own = Tracking(), np.full((1 + 2 * RANK, 1), 4.0 * RANK)
model.compile(loss="mse")
ours = [C.BroadcastGlobalVariablesCallback(0), C.MetricAverageCallback()]
assert model.fit(own, own, 3, 1, 0, ours, validation_data=(own, own)).history["tracked"] == [3]

try:
    train(bps.DistributedOptimizer(tf.keras.optimizers.SGD(0.1 + RANK)), x, 4)
except tf.errors.InvalidArgumentError as error:
    assert "The ranks differ in the learning rate" in str(error)
else:
    raise AssertionError("different rates went unnoticed")
"""


ORDERS = """
import sys, numpy as np, tensorflow as tf, byteps_like.tensorflow as bps
threads = int(sys.argv[1])
tf.config.threading.set_inter_op_parallelism_threads(threads)
bps.init()
RANK, v1 = bps.rank(), tf.compat.v1

def staggered(count):
    # Each depends on the one before, in opposite orders on the two ranks.
    values, last = {}, []
    for i in range(count)[:: 1 - 2 * RANK]:
        with tf.control_dependencies(last):
            values[i] = tf.numpy_function(lambda i=i: np.float32(i + RANK), [], tf.float32)
        values[i].set_shape([])
        last = [values[i]]
    return [values[i] for i in range(count)]

def in_session(build):
    with tf.Graph().as_default(), v1.Session(
        config=v1.ConfigProto(inter_op_parallelism_threads=threads)
    ) as session:
        fetches = build(session)
        return session.run(fetches)

# One call, whose tensors become ready in opposite orders.
wanted = np.arange(40) + 0.5
group = lambda *_: bps.grouped_allreduce(staggered(40))
np.testing.assert_array_equal(in_session(group), wanted)
np.testing.assert_array_equal(tf.function(group, autograph=False)(), wanted)

def train(session):
    weights = [tf.Variable(0.0, name=f"w{i}") for i in range(40)]
    optimizer = bps.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
    session.run(v1.global_variables_initializer())
    session.run(optimizer.apply_gradients(zip(staggered(40), weights)))
    return weights

np.testing.assert_array_equal(in_session(train), -wanted)

# Independent calls, in a tf.function and in its backward function.
calls = lambda: [bps.allreduce(value) for value in staggered(40)]
np.testing.assert_array_equal(tf.function(calls, autograph=False)(), wanted)

@tf.function(autograph=False)
def branches(inputs):
    def branch(i, x):
        def slowly(gradient):  # The ranks' gradients are ready in opposite orders.
            for _ in range([i, 7 - i][RANK] * 3):
                gradient = tf.math.log(tf.exp(gradient))
            return gradient
        return tf.custom_gradient(lambda y: (y, slowly))(bps.allreduce(x)) * (1.0 + i)
    return tf.add_n([branch(i, x) for i, x in enumerate(inputs)])

inputs = [tf.Variable(1.0) for _ in range(8)]
with tf.GradientTape() as tape:
    total = branches(inputs)
np.testing.assert_allclose(tape.gradient(total, inputs), 1 + np.arange(8), 1e-4)

# A v1 graph has no order, so each independent call needs a thread.
independent = lambda _: [bps.allreduce(value) for value in staggered(threads)]
np.testing.assert_array_equal(in_session(independent), wanted[:threads])

# A function is built once, but each of its calls is paired with the same call of the other rank.
shared = tf.function(bps.allreduce, autograph=False)
np.testing.assert_array_equal(
    in_session(lambda _: [shared(value) for value in staggered(threads)]), wanted[:threads]
)

for call, text in (
    (lambda: tf.data.Dataset.range(3).map(bps.push_pull), "dataset's functions"),
    (lambda: tf.function(bps.push_pull, jit_compile=True)(1.0), "with TensorFlow 2.15"),
):
    try:
        call()
    except ValueError as error:
        assert text in str(error), error
    else:
        raise AssertionError(text)
"""

DEADLOCK = """
import tensorflow as tf, byteps_like.tensorflow as bps
tf.config.threading.set_inter_op_parallelism_threads(1)
bps.init()

@tf.function(autograph=False)
def step():
    first, second = "ab"[:: 1 - 2 * bps.rank()]
    return bps.allreduce(bps.allreduce(1.0, name=first), name=second)

step()
"""


def test_fit_gives_the_weights_of_one_process():
    with Process([BPS, "run", "-np", 2, mxnet_python(), "-c", SCRIPT]) as job:
        job.succeed()


@pytest.mark.parametrize("threads", [1, 2])
def test_ranks_may_reach_their_collectives_in_different_orders(threads):
    with Process([BPS, "run", "-np", 2, mxnet_python(), "-c", ORDERS, threads]) as job:
        job.succeed()


def test_a_deadlock_ends_and_says_what_to_do():
    command = [BPS, "run", "-np", 2, mxnet_python(), "-c", DEADLOCK]
    with Process(command, {"BYTEPS_STALL_TIMEOUT": 3}) as job:
        all_fail_with([job], "StallError", "set inter_op_parallelism_threads", seconds=400)
