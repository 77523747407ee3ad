"""An unchanged script for Ray Train: ray_train_driver.py PLACEMENT NAME=VALUE...

The variables go to the workers. Each writes its backend and its result to a file in HOME.
"""

import os
import sys

import ray
import ray.train.torch
from ray.train import RunConfig, ScalingConfig


def train():
    import torch

    torch.manual_seed(0)
    inputs = torch.randn(2, 4, 8, 300)[ray.train.get_context().get_world_rank()]
    model = ray.train.torch.prepare_model(torch.nn.Linear(300, 300))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in inputs:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    result = torch.distributed.get_backend(), model.module.weight.double().sum().item()
    with open(
        os.path.join(os.environ["HOME"], f"result.{torch.distributed.get_rank()}"), "w"
    ) as file:
        print(*result, file=file)


ray.init(runtime_env={"env_vars": dict(pair.split("=") for pair in sys.argv[2:])})
scaling = ScalingConfig(num_workers=2, placement_strategy=sys.argv[1])
config = RunConfig(storage_path=os.path.join(os.environ["HOME"], "runs"))
ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=config).fit()
