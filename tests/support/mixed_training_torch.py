"""The model of `mixed_training` in PyTorch, whose plain weight passes the local stage."""

import mixed_training
import torch
from mixed_training import SIGNS, WIDTH
from strict_nccl import plug_in_nccl

import byteps_like.torch as bps
from byteps_like._job.state import job


class TorchModel:
    """As `NumpyModel`, with a wrapped optimizer for each weight. The first also has the table."""

    def __init__(self, mix):
        self._weights = torch.nn.ParameterList(torch.zeros(len(SIGNS)) for _ in range(2))
        model, self.table = torch.nn.ModuleList([self._weights]), None
        if mix.has_table:
            self._rows = bps.Embedding(None, WIDTH, init=0, name="counts", staleness=mix.staleness)
            self.table = model.append(self._rows)[-1].table
        plain, compressed, *placeholders = model.parameters()
        compression = mixed_training.compressor_of(mix, bps.Compression)
        self._optimizers = [
            bps.DistributedOptimizer(torch.optim.SGD([plain, *placeholders], 1)),
            bps.DistributedOptimizer(torch.optim.SGD([compressed], 1), compression=compression),
        ]
        first, second = self._optimizers
        self.state = bps.elastic.TorchState(model, first, other=second, **mixed_training.progress())

    def weights(self):
        return [weight.detach().numpy() for weight in self._weights]

    def step(self, gradient, ids):
        gain = sum(weight @ torch.from_numpy(gradient) for weight in self._weights)
        if self.table is not None:
            gain = gain + self._rows(torch.from_numpy(ids)).sum() * bps.size()
        (-gain).backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train(directory, mix):
    if mix.local_stage == "nccl":
        plug_in_nccl()
    steps = mixed_training.run(TorchModel(mix), directory, mix)
    has_stage = any(len(host) > 1 for host in job.node.ranks_by_host)
    assert bps.local_stage() == (mix.local_stage if has_stage else "off")
    return steps
