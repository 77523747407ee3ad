"""TensorFlow 2.15 has Keras 2, and hands a kernel its callback in another way than 2.22."""

from jobs import BPS, Process
from needs import mxnet_python

SCRIPT = """
import numpy as np, tensorflow as tf, byteps_like.keras as bps
assert tf.__version__.startswith("2.15")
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
"""


def test_fit_gives_the_weights_of_one_process():
    with Process([BPS, "run", "-np", 2, mxnet_python(), "-c", SCRIPT]) as job:
        job.succeed()
