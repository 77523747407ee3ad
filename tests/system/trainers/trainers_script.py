"""Trains with each trainer as its own manual says: trainers_script.py FOLDER TRAINER...

It names neither byteps_like nor its backend. Each rank saves its results into FOLDER. Importing
the trainers takes longer than training, so they take turns in one process, each with a new group.
"""

import gc
import os
import sys
from pathlib import Path

gc.disable()  # It would take a third of the imports' time.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

FOLDER = Path(sys.argv[1])
INPUTS = torch.randn(24, 8, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 1))


def own_batches():
    return DataLoader(DATA, 4, sampler=range(dist.get_rank(), len(DATA), dist.get_world_size()))


def trainer():
    """bf16, accumulation, clipping, an evaluation of 7 samples, and a run that resumes."""
    import transformers

    words = torch.randint(50, (23, 6), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row, "labels": row} for row in words]

    def build(name):
        transformers.set_seed(0)
        config = transformers.GPT2Config(
            vocab_size=50, n_positions=6, n_embd=16, n_layer=1, n_head=2
        )
        arguments = transformers.TrainingArguments(
            FOLDER / name,
            use_cpu=True,  # Without a GPU, bf16 needs it.
            bf16=True,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0.1,
            learning_rate=0.01,
            max_steps=4,
            save_steps=2,
            disable_tqdm=True,
        )
        return transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            arguments,
            train_dataset=samples[:16],
            eval_dataset=samples[16:],
            compute_metrics=lambda seen: {"samples": len(seen.label_ids)},
        )

    whole = build("whole")
    whole.train()
    metrics = whole.evaluate()
    assert metrics["eval_samples"] == 7
    resumed = build("resumed")
    resumed.train(str(FOLDER / "whole/checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    return [*whole.model.parameters(), metrics["eval_loss"]]


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=2), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(DATA, 3))
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    gathered = accelerator.gather_for_metrics(model(x).detach())
    accelerator.state._reset_state(True)
    return [*model.parameters(), gathered]


def lightning():
    """`prepare_data` makes Lightning open a side group on Gloo."""
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp()

        def prepare_data(self):
            pass

        def training_step(self, batch):
            loss = (self.model(batch[0]) - batch[1]).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    L.seed_everything(0)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    fitter = L.Trainer(
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=2,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
    )
    fitter.fit(module := Module(), DataLoader(DATA, 4))
    return [*module.parameters(), fitter.callback_metrics["loss"]]


def fsdp2():
    """A checkpoint is saved in the background through a side group, and loaded into a new model."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def build():
        model = mlp()
        for module in (model[0], model[2], model):
            fully_shard(module)
        return model, torch.optim.Adam(model.parameters(), 0.01)

    def train(model, optimizer):
        for x, y in own_batches():
            (model(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [parameter.full_tensor() for parameter in model.parameters()]

    def state_of(*both):
        return dict(zip(("model", "optimizer"), get_state_dict(*both), strict=True))

    dist.init_process_group("gloo")
    side, first, second = dist.new_group(backend="gloo"), build(), build()
    assert dist.get_backend(side) == "gloo"
    train(*first)
    saving = dcp.async_save(state_of(*first), checkpoint_id=FOLDER / "dcp", process_group=side)
    wanted = train(*first)
    saving.result()
    dcp.load(state := state_of(*second), checkpoint_id=FOLDER / "dcp")
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(train(*second), wanted)
    return wanted


def deepspeed():
    import deepspeed

    # This is only for inference, and takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    results = []
    for stage in (1, 2, 3):
        model = mlp()
        zero = {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for x, y in own_batches():
            engine.backward((engine(x) - y).square().mean())
            engine.step()
        results.append(engine(INPUTS).detach())
    return results


if __name__ == "__main__":
    for number, name in enumerate(sys.argv[2:]):
        results = [torch.as_tensor(value).detach() for value in globals()[name]()]
        rank, size, backend = dist.get_rank(), dist.get_world_size(), dist.get_backend()
        torch.save((backend, size, results), FOLDER / f"{name}.{rank}.pt")
        dist.barrier()
        dist.destroy_process_group()
        # Lightning deletes the first variable. The old store may keep its port for a while.
        os.environ.update(WORLD_SIZE=str(size), MASTER_PORT=str(20_000 + number))
