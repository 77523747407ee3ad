"""Whole models that `torch.save` has pickled, with this package's objects inside."""

import io
import pickletools
import zipfile

import jobs
import torch
from torch import nn

import byteps_like.torch as bps

# Commit 441bd66 has written this file from `build()`, after one backward pass of each model.
OLD_FILE = jobs.DATA / "torch-models-1.pt"


def build():
    def model():
        torch.manual_seed(0)
        own_set = bps.SyncBatchNorm(2, process_set=bps.ProcessSet([0]))
        return nn.Sequential(nn.Linear(2, 2), bps.SyncBatchNorm(2), own_set)

    kinds = bps.Compression
    models = [
        bps.parallel.DistributedDataParallel(model(), compression=compression)
        for compression in (kinds.none, kinds.fp16, kinds.topk(0.5))
    ]
    models.append(model())
    return models, bps.CrossBarrier(models[-1], torch.optim.SGD(models[-1].parameters(), 0.1))


def gradients_of(models):
    for model in models:
        model.zero_grad()
        model(torch.tensor([[1.0, 2], [4, 3], [0, 7]]))[0].sum().backward()
    return [[parameter.grad.tolist() for parameter in model.parameters()] for model in models]


def our_modules_in(file):
    archive = zipfile.ZipFile(file)
    (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
    words = (str(argument) for _, argument, _ in pickletools.genops(archive.read(name)))
    return {word.split()[0] for word in words if word.startswith("byteps_like")}


def save_and_load():
    models, _optimizer = build()
    expected = gradients_of(models)
    torch.save(models, new_file := io.BytesIO())
    new_file.seek(0)
    for file in (OLD_FILE, new_file):
        loaded = torch.load(file, weights_only=False)
        assert loaded[-1][1].process_set is bps.global_process_set
        assert loaded[-1][2].process_set.ranks == [0]
        torch.testing.assert_close(gradients_of(loaded), expected)
    return our_modules_in(new_file)


def test_old_and_new_files_load_and_new_ones_name_only_public_modules():
    assert "byteps_like._process_sets" in our_modules_in(OLD_FILE)
    (named,) = jobs.run(save_and_load, ranks=1, BYTEPS_MIN_COMPRESS_BYTES=0)
    public = {"byteps_like.numpy", "byteps_like.torch", "byteps_like.torch.parallel"}
    assert named == public
