"""Samples of real gradients, from backward passes of two pretrained models.

Each rank's gradient comes from a batch of its own. A sample holds blocks from all over the model,
which are the same ones on every rank. It is made once, and kept as a file of raw values.
"""

import os
from pathlib import Path

SAMPLE_BYTES = 16 << 20
MODELS = {"distilgpt2": {"tokens": 128}, "resnet50": {"batch": 4}}
_BLOCK = 32_768  # Elements
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "byteps_like/gradients-1")


def _write_samples(name, precision, files):
    """`files` maps each rank to the file for its sample."""
    import torch
    from ranks import models

    model, optimizer, loss = models.MODELS[name](precision, **MODELS[name])
    _CACHE.mkdir(parents=True, exist_ok=True)
    for rank, file in files.items():
        torch.manual_seed(1 + rank)
        optimizer.zero_grad()
        loss(model).backward()
        flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        assert flat.isfinite().all()
        blocks = flat.unfold(0, _BLOCK, _BLOCK)
        count = SAMPLE_BYTES // blocks[0].nbytes
        sample = blocks[torch.arange(count) * len(blocks) // count]
        unfinished = file.with_suffix(f".{os.getpid()}")
        sample.view(torch.uint8).numpy().tofile(unfinished)
        unfinished.replace(file)


def sample(name, precision, ranks):
    """Returns a case for the ranks' task `gradients`: the type of the values, and each rank's file.

    `precision` is "float32", "bfloat16" or "autocast". The first call downloads the model.
    """
    files = [_CACHE / f"{name}-{precision}-{rank}.bin" for rank in range(ranks)]
    if missing := {rank: file for rank, file in enumerate(files) if not file.exists()}:
        _write_samples(name, precision, missing)
    return "bfloat16" if precision == "bfloat16" else "float32", [str(file) for file in files]
