"""The examples with tables learn as one process does, and resume on another number of servers."""

import json
import re
import runpy
import sys

import jobs
import numpy as np
import pytest
import safetensors.numpy

RECOMMENDER = jobs.ROOT / "example/pytorch/train_recommender.py"
WIDE_AND_DEEP = jobs.ROOT / "example/keras/wide_and_deep.py"
WEEKS, EPOCHS, BATCH_SIZE = 4, 2, 6144


def train(script, servers, epochs, *options):
    """Runs an example on two ranks, and returns rank 0's output."""
    command = [sys.executable, script, "--weeks", WEEKS, "--batch-size", BATCH_SIZE]
    with jobs.Job(2, servers) as job:
        job.start_all([*command, "--epochs", epochs, *options]).succeed()
        return job.workers[0].output


def saved_rows(folder):
    """Returns the ids, rows and optimizer state of each saved table, in the order of the ids."""
    arrays = {}
    for index, name in enumerate(json.loads((folder / "tables.json").read_text())["tables"]):
        files = [safetensors.numpy.load_file(file) for file in folder.glob(f"*/{index}-*")]
        whole = {key: np.concatenate([file[key] for file in files]) for key in files[0]}
        arrays[name] = {key: array[whole["ids"].argsort()] for key, array in whole.items()}
    return arrays


def train_with_and_without_a_break(script, folder):
    """Checks that both runs end with the same bits, and returns their outputs."""
    whole = train(script, 0, EPOCHS, "--save", folder / "whole")
    train(script, 1, 1, "--save", folder / "half")
    resumed = train(script, 2, EPOCHS, "--resume", folder / "half", "--save", folder / "resumed")
    np.testing.assert_equal(saved_rows(folder / "resumed"), saved_rows(folder / "whole"))
    return whole, resumed


def test_the_recommender_learns_as_one_process_and_resumes(tmp_path):
    outputs = train_with_and_without_a_break(RECOMMENDER, tmp_path)
    first, last = map(int, re.search(r"from step (\d+) to (\d+)", outputs[1]).groups())
    assert last == EPOCHS * first > 0
    whole, resumed = (re.findall(r"Precision@10 .*: (\S+)%", output) for output in outputs)
    assert resumed == whole
    best_sellers, with_tables, in_one_process = map(float, whole)
    assert with_tables > best_sellers + 1
    assert with_tables == pytest.approx(in_one_process, abs=0.05)


def plain_wide_and_deep():
    """Returns the AUC of the example's model with Keras's own layer, trained on whole batches."""
    import keras
    import tensorflow as tf

    import byteps_like.keras as bps

    example = runpy.run_path(str(WIDE_AND_DEEP))
    purchases, test = example["load_data"](WEEKS)
    seen = [example["examples"](purchases, epoch)[0] for epoch in range(EPOCHS)]
    seen.append(example["examples"](test, 0)[0])

    class Plain(keras.layers.Layer):
        def __init__(self, *arguments, name):
            super().__init__()
            feature = name.partition("_")[2]
            self.vocabulary = np.unique(np.concatenate([features[feature] for features in seen]))
            first = bps.layers.Embedding(*arguments, name=name).table.pull(self.vocabulary)
            # A random initializer would draw a seed, and so change the dense layers' first values.
            self.rows = keras.layers.Embedding(*first.shape, "zeros", weights=first)

        def call(self, ids):
            # Keras's Adagrad would square a repeated id's gradients before it adds them.
            distinct, positions = tf.unique(ids)
            rows = self.rows(tf.searchsorted(self.vocabulary, distinct))
            return tf.gather(rows, positions)

    model = example["make_model"](Plain)
    model.compile(example["make_optimizer"](), "binary_crossentropy")
    example["fit"](model, purchases, EPOCHS, BATCH_SIZE, rank=0, size=1)
    return example["auc"](model, test)


def test_wide_and_deep_learns_as_one_process_and_resumes(tmp_path):
    outputs = train_with_and_without_a_break(WIDE_AND_DEEP, tmp_path)
    assert re.findall(r"Epoch (\d)", outputs[1]) == ["2"]
    whole, resumed = (float(re.search(r"Test AUC: (\S+),", output)[1]) for output in outputs)
    (plain,) = jobs.run(plain_wide_and_deep, ranks=1)
    assert resumed == whole > 0.59
    assert whole == pytest.approx(plain, abs=2e-4)
