"""One rank of a comparison of Transformers' Trainer. The script is the same on every backend."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # No route leads out of the lab.

import models
import torch
import torch.distributed as dist
import transformers


class Stopwatch(transformers.TrainerCallback):
    """Times each step as `timing.timed` does."""

    def __init__(self):
        self.times = []

    def on_step_begin(self, *_, **__):
        dist.barrier()
        self.began, self.cpu = time.perf_counter(), time.process_time()

    def on_step_end(self, *_, **__):
        elapsed = time.perf_counter() - self.began
        dist.barrier()
        self.times.append((elapsed, time.process_time() - self.cpu))


def main(file):
    torch.set_num_threads(1)
    work = json.loads(file.read_text())
    ((tokens, steps),) = work["cases"]
    model, _, _ = models.distilgpt2("autocast", tokens)
    samples = [{"input_ids": words, "labels": words} for words in models.passages(tokens)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            bf16=True,
            per_device_train_batch_size=1,
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            ddp_bucket_cap_mb=work.get("bucket_mb"),
        )
        stopwatch = Stopwatch()
        transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[stopwatch]).train()
    norms = [None] * dist.get_world_size()
    dist.all_gather_object(norms, [one.detach().double().norm() for one in model.parameters()])
    assert all(own == norms[0] for own in norms), "the ranks' weights differ"
    assert (dist.get_backend() == "byteps") == (sys.argv[1] == "ours")
    file.with_name(f"{dist.get_rank()}.json").write_text(json.dumps([stopwatch.times]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[2]))
    if sys.argv[1] == "gloo":  # Its threads sometimes abort the process while Python shuts down.
        os._exit(0)
