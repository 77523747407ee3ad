"""Measure images per second on synthetic data, with the flags and output of BytePS's benchmark.

bps run -np 2 python example/pytorch/benchmark_byteps.py --model resnet50 --batch-size 8
"""

from __future__ import annotations

import argparse
import statistics
import time
from contextlib import nullcontext

import torch
from models import MODELS

import byteps_like.torch as bps


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Images each second on synthetic data.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", choices=sorted(MODELS), default="resnet50", help="the network")
    add("--batch-size", type=int, default=32, help="for each rank")
    add("--num-warmup-batches", type=int, default=10, help="untimed")
    add("--num-batches-per-iter", type=int, default=10, help="timed together")
    add("--num-iters", type=int, default=10, help="how many timings")
    add("--num-classes", type=int, default=1000, help="the model's outputs")
    add("--fp16-pushpull", action="store_true", help="send gradients as float16")
    add("--no-cuda", action="store_true", help="use CPUs even if there are GPUs")
    add("--profiler", action="store_true", help="write pytorch-trace-RANK.json")
    add("--partition", type=int, help="has no effect: chunks size themselves")
    args = parser.parse_args()
    if min(args.batch_size, args.num_batches_per_iter, args.num_iters, args.num_classes) < 1:
        parser.error("sizes and counts must be at least 1")
    return args


def log(line: str) -> None:
    if bps.local_rank() == 0:
        print(line, flush=True)


def main() -> None:
    args = parse_arguments()
    bps.init()
    cuda = torch.cuda.is_available() and not args.no_cuda
    device = torch.device("cuda", bps.local_rank()) if cuda else torch.device("cpu")
    unit = "GPU" if cuda else "CPU"
    torch.backends.cudnn.benchmark = True

    model = MODELS[args.model](args.num_classes).to(device)
    optimizer = bps.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01),
        model.named_parameters(),
        bps.Compression.fp16 if args.fp16_pushpull else bps.Compression.none,
    )
    bps.broadcast_parameters(model.state_dict(), root_rank=0)
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    images = torch.randn(args.batch_size, 3, 224, 224, device=device)
    labels = torch.randint(args.num_classes, (args.batch_size,), device=device)

    def train(batches: int) -> float:
        began = time.perf_counter()
        for _ in range(batches):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if cuda:
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    log(f"Model: {args.model}")
    log(f"Batch size: {args.batch_size}")
    log(f"Number of {unit}s: {bps.size()}")
    log("Running warmup...")
    train(args.num_warmup_batches)
    log("Running benchmark...")
    rates = []
    with torch.profiler.profile() if args.profiler else nullcontext() as profile:
        for iteration in range(args.num_iters):
            batches = args.num_batches_per_iter
            rates.append(args.batch_size * batches / train(batches))
            log(f"Iter #{iteration}: {rates[-1]:.1f} img/sec per {unit}")
    if profile is not None:
        profile.export_chrome_trace(f"pytorch-trace-{bps.rank()}.json")

    mean, error, size = statistics.mean(rates), 1.96 * statistics.pstdev(rates), bps.size()
    log(f"Img/sec per {unit}: {mean:.1f} +-{error:.1f}")
    log(f"Total img/sec on {size} {unit}(s): {size * mean:.1f} +-{size * error:.1f}")


if __name__ == "__main__":
    main()
