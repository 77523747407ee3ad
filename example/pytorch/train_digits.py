"""Train a small network on scikit-learn's digits, on as many ranks as the job has.

    bps run -np 2 python example/pytorch/train_digits.py

The lines marked "byteps_like" are all that differs from a script for one process.
"""

from __future__ import annotations

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import byteps_like.torch as bps

TEST_IMAGES = 297


def load_data() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=60, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--save", metavar="FILE", help="where each rank saves; may contain {rank}")
    args = parser.parse_args()

    bps.init()  # byteps_like
    rank, size = bps.rank(), bps.size()
    images, labels = load_data()
    torch.manual_seed(rank)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    optimizer = bps.DistributedOptimizer(optimizer, model.named_parameters())  # byteps_like
    bps.broadcast_parameters(model.state_dict(), root_rank=0)  # byteps_like
    bps.broadcast_optimizer_state(optimizer, root_rank=0)  # byteps_like

    shuffle = torch.Generator().manual_seed(0)  # The same batches on every rank.
    progress = tqdm(range(args.epochs), desc=f"{size} ranks", unit="epoch", disable=rank != 0)
    for _ in progress:
        order = TEST_IMAGES + torch.randperm(len(labels) - TEST_IMAGES, generator=shuffle)
        for batch in order.split(args.batch_size):
            shard = batch[rank::size]  # byteps_like
            optimizer.zero_grad()
            total = nn.functional.cross_entropy(
                model(images[shard]), labels[shard], reduction="sum"
            )
            # The average of the ranks' losses is the batch's mean, even with unequal shards.
            loss = total * size / len(batch)
            loss.backward()
            optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)

    if args.save and (rank == 0 or "{rank}" in args.save):
        torch.save(model.state_dict(), args.save.replace("{rank}", str(rank)))
    if rank == 0:
        with torch.no_grad():
            right = model(images[:TEST_IMAGES]).argmax(1) == labels[:TEST_IMAGES]
        print(f"Test accuracy: {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
