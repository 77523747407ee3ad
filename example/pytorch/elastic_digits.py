"""Train on the digits in a job that goes on when a rank dies, or when a new worker joins.

    bps run -np 3 --min-np 2 python example/pytorch/elastic_digits.py --kill-at-epoch 5

The lines marked "elastic" are what this adds to train_digits.py.
"""

from __future__ import annotations

import argparse
import os
import signal
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from train_digits import TEST_IMAGES, load_data, make_model

import byteps_like.torch as bps


@bps.elastic.run  # elastic: whenever the ranks change, this function is called again.
def train(state: Any, loader: DataLoader[Any], args: argparse.Namespace) -> None:
    while state.sampler.epoch < args.epochs:
        for number, (images, labels) in enumerate(loader):
            if args.is_victim and state.sampler.epoch == args.kill_at_epoch and number == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            state.optimizer.zero_grad()
            nn.functional.cross_entropy(state.model(images), labels).backward()
            state.optimizer.step()
            state.sampler.record_batch(number, args.batch_size)  # elastic
            if (number + 1) % args.batches_per_commit == 0:
                state.commit()  # elastic
        state.sampler.set_epoch(state.sampler.epoch + 1)  # elastic
        state.commit()  # elastic
        if bps.rank() == 0:
            print(f"Epoch {state.sampler.epoch} ended on {bps.size()} ranks.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on handwritten digits in an elastic job.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=20, help="on each rank")
    parser.add_argument("--batches-per-commit", type=int, default=5)
    parser.add_argument("--kill-at-epoch", type=int, help="kill rank 0 once, in this epoch")
    args = parser.parse_args()

    bps.init()
    args.is_victim = bps.rank() == 0
    images, labels = load_data()
    dataset = TensorDataset(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())
    sampler = bps.elastic.ElasticSampler(dataset)  # elastic
    state = bps.elastic.TorchState(model, optimizer, sampler=sampler)  # elastic
    train(state, DataLoader(dataset, args.batch_size, sampler=sampler), args)

    if bps.rank() == 0:
        with torch.no_grad():
            right = model(images[:TEST_IMAGES]).argmax(1) == labels[:TEST_IMAGES]
        print(f"Test accuracy: {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
