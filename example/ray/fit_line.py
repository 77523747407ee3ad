"""Fit a linear model on the ranks of a Ray cluster, each with its own part of the data.

ray start --head
python example/ray/fit_line.py --workers 2
"""

from __future__ import annotations

import argparse

import numpy as np
import ray

import byteps_like.numpy as bps
from byteps_like.ray import RayExecutor


def fit(steps: int) -> list[float]:
    bps.init()
    inputs = np.random.default_rng(bps.rank()).normal(size=(256, 3))
    targets = inputs @ [1.0, -2.0, 3.0]
    weights = np.zeros(3)
    for _ in range(steps):
        gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
        weights -= 0.5 * bps.push_pull(gradient, name="gradient")
    return [round(float(weight), 3) for weight in weights]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a linear model in a Ray cluster.")
    parser.add_argument("--workers", type=int, default=2, help="how many ranks")
    parser.add_argument("--servers", type=int, default=0, help="each needs a node without ranks")
    args = parser.parse_args()

    ray.init(address="auto")
    with RayExecutor(args.workers, num_servers=args.servers) as executor:
        for rank, weights in enumerate(executor.run(fit, args=[50])):
            print(f"rank {rank}: {weights}")


if __name__ == "__main__":
    main()
