"""Train a small network on scikit-learn's digits, on as many ranks as the job has.

    bps run -np 2 python example/mxnet/train_digits.py

The lines marked "byteps_like" are all that differs from a script for one process.
"""

from __future__ import annotations

import argparse

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from sklearn.datasets import load_digits

import byteps_like.mxnet as bps

TEST_IMAGES = 297


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=60, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.1)
    args = parser.parse_args()

    bps.init()  # byteps_like
    rank, size = bps.rank(), bps.size()
    images, labels = load_digits(return_X_y=True)
    shuffle = np.random.default_rng(0)  # The same batches on every rank.
    test, train = np.split(shuffle.permutation(len(labels)), [TEST_IMAGES])

    mx.random.seed(rank)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(256, "tanh"), gluon.nn.Dense(128, "tanh"), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    options = {"learning_rate": args.lr, "momentum": 0.9}
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", options)  # byteps_like
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()

    for epoch in range(args.epochs):
        for batch in np.array_split(shuffle.permutation(train), len(train) // args.batch_size):
            shard = batch[rank::size]  # byteps_like
            with autograd.record():
                loss = cross_entropy(net(nd.array(images[shard] / 16)), nd.array(labels[shard]))
            loss.backward()
            trainer.step(len(shard))
        if rank == 0:
            print(f"Epoch {epoch + 1}: loss {loss.mean().asscalar():.4f}")

    if rank == 0:
        guesses = net(nd.array(images[test] / 16)).argmax(1).asnumpy()
        print(f"Test accuracy: {np.mean(guesses == labels[test]):.1%}")


if __name__ == "__main__":
    main()
