"""Train on scikit-learn's digits with PyTorch's own DistributedDataParallel.

    bps run --ddp -np 2 python example/pytorch/ddp_digits.py

Nothing here knows of byteps_like. Without --ddp, or under torchrun, it runs on Gloo or NCCL.
"""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

TEST_IMAGES = 297


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=30, help="for each rank")
    args = parser.parse_args()

    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    dist.init_process_group("nccl" if gpus else "gloo")

    pixels, digits = load_digits(return_X_y=True)
    torch.manual_seed(0)
    order = torch.randperm(len(digits))
    images = torch.tensor(pixels / 16, dtype=torch.float32)[order].to(device)
    labels = torch.tensor(digits)[order].to(device)
    data = TensorDataset(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    sampler: DistributedSampler[object] = DistributedSampler(data)

    plain = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(plain)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch, wanted in DataLoader(data, args.batch_size, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), wanted).backward()
            optimizer.step()

    if dist.get_rank() == 0:
        right = plain(images[:TEST_IMAGES]).argmax(1) == labels[:TEST_IMAGES]
        print(f"Test accuracy: {right.float().mean():.1%}, on the backend {dist.get_backend()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
