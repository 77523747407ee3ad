"""Train a small network on scikit-learn's digits, on as many ranks as the job has.

    bps run -np 2 python example/keras/train_digits.py

KERAS_BACKEND may be tensorflow, torch or jax. The lines marked "byteps_like" are all that
differs from a script for one process.
"""

from __future__ import annotations

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits

import byteps_like.keras as bps

TEST_IMAGES = 297


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=30, help="for each rank")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--save", metavar="FILE", help="where rank 0 saves the model: *.keras")
    args = parser.parse_args()

    bps.init()  # byteps_like
    rank, size = bps.rank(), bps.size()
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = order[:TEST_IMAGES], order[TEST_IMAGES:]
    shard = train[rank::size][: len(train) // size]  # byteps_like: shards of equal length.

    keras.utils.set_random_seed(rank)
    hidden = [keras.layers.Dense(units, "tanh") for units in (256, 128)]
    model = keras.Sequential([keras.Input([64]), *hidden, keras.layers.Dense(10, "softmax")])
    optimizer = bps.DistributedOptimizer(keras.optimizers.SGD(args.lr, 0.9))  # byteps_like
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [
        bps.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),  # byteps_like
        bps.callbacks.MetricAverageCallback(),  # byteps_like
        bps.callbacks.LearningRateWarmupCallback(warmup_epochs=2),  # byteps_like
    ]
    verbose = 2 if rank == 0 else 0
    model.fit(images[shard] / 16, labels[shard], args.batch_size, args.epochs, verbose, callbacks)

    if rank == 0:
        if args.save:
            model.save(args.save)
        print(f"Test accuracy: {model.evaluate(images[test] / 16, labels[test], verbose=0)[1]:.1%}")


if __name__ == "__main__":
    main()
