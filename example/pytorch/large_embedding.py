"""Train an embedding of a million rows on made-up ratings, most of which fall on a few rows.

    bps run -np 2 python example/pytorch/large_embedding.py

With sparse=True, only the rows that a batch has used are sent. They are merged on the way, and the
gradient that comes back is sparse, so SparseAdam updates only those rows. Every rank holds the
whole embedding. train_recommender.py shows one that the servers hold.
"""

from __future__ import annotations

import argparse

import numpy as np
import torch

import byteps_like.torch as bps


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a large embedding with sparse gradients.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=4096, help="for each rank")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    bps.init()
    torch.manual_seed(0)  # The same weights on every rank, so they need no broadcast.
    ratings = torch.randn(args.rows)
    table, head = (
        torch.nn.Embedding(args.rows, args.width, sparse=True),
        torch.nn.Linear(args.width, 1),
    )
    torch.nn.init.normal_(table.weight, std=0.01)
    optimizers = [
        bps.DistributedOptimizer(torch.optim.SparseAdam(table.parameters(), 0.02)),
        bps.DistributedOptimizer(torch.optim.Adam(head.parameters(), 0.01)),
    ]

    random = np.random.default_rng(bps.rank())
    for step in range(args.steps):
        items = torch.from_numpy(random.zipf(1.2, args.batch_size) % args.rows)
        loss = torch.nn.functional.mse_loss(head(table(items)).squeeze(1), ratings[items])
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        if bps.rank() == 0 and (step == 0 or step % 50 == 49) and table.weight.grad is not None:
            touched = len(table.weight.grad.coalesce().values())
            print(f"Step {step + 1}: loss {loss.item():.3f} with {touched} of {args.rows} rows")


if __name__ == "__main__":
    main()
