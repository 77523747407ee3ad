"""The TensorFlow and Keras examples run as their documentation says, and learn."""

import re
import sys

import numpy as np
import pytest
from jobs import BPS, ROOT, Process

EXAMPLES = ROOT / "example/tensorflow"

# The examples' models in one process, on the whole batches, with nothing wrapped.
PLAIN = """
import sys, clicks, keras, numpy, tensorflow as tf, wide_and_deep, wide_and_deep_v1
keras.utils.set_random_seed(0)
model = wide_and_deep.WideAndDeep(lambda plain: plain)
model.fit(clicks.read("clicks.csv", 256, 0, 1), epochs=2, verbose=0)
numpy.savez("plain-wide_and_deep", *model.get_weights())
with tf.Graph().as_default():
    tf.compat.v1.set_random_seed(0)
    batches = clicks.read("clicks.csv", 256, 0, 1).repeat(2)
    numpy.savez("plain-wide_and_deep_v1", *wide_and_deep_v1.train(batches, lambda one: one, [])[1])
"""


def on_two_ranks(script, *arguments):
    with Process([BPS, "run", "-np", 2, sys.executable, script, *arguments]) as launcher:
        return launcher.succeed()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    with Process([sys.executable, EXAMPLES / "clicks.py", folder / "clicks.csv"]) as process:
        process.succeed()
    command = ["env", "-C", folder, sys.executable, "-c", PLAIN]
    with Process(command, {"PYTHONPATH": EXAMPLES}) as process:
        process.succeed()
    return folder


@pytest.mark.parametrize("name", ["wide_and_deep", "wide_and_deep_v1"])
def test_wide_and_deep_ends_with_the_weights_of_one_process(folder, name):
    options = ["--epochs", 2, "--save", folder / name]
    output = on_two_ranks(EXAMPLES / f"{name}.py", folder / "clicks.csv", *options)
    assert float(re.findall(r"AUC (\S+)", output)[-1]) > 0.8
    ours, plain = (np.load(folder / f"{kind}{name}.npz") for kind in ("", "plain-"))
    assert len(ours) == len(plain) == 7
    for key in plain:
        np.testing.assert_allclose(ours[key], plain[key], 1e-3, 1e-4)


def test_the_keras_example_learns_the_digits():
    output = on_two_ranks(ROOT / "example/keras/train_digits.py", "--save", "digits.keras")
    assert float(re.search(r"Test accuracy: (\S+)%", output)[1]) > 95


def test_the_benchmark_prints_what_byteps_prints():
    options = ["--batch-size", 2, "--image-size", 32, "--num-warmup-batches", 1, "--num-iters", 2]
    options += ["--num-batches-per-iter", 1, "--fp16-pushpull"]
    output = on_two_ranks(EXAMPLES / "synthetic_benchmark.py", *options)
    assert output.count("Model: ResNet50\nBatch size: 2\n") == 1
    assert re.search(r"^Total img/sec on 2 [CG]PU\(s\): \d+\.\d \+-\d+\.\d$", output, re.M)
