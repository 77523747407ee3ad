"""A rank that trains embeddings: with our tables, under DDP on Gloo, or with TorchRec on Gloo."""

import itertools
import os
import sys

import numpy as np
import torch
from models import zipf_rows
from timing import measure, timed
from torch import nn

STEPS = 5  # An iteration times so many steps together, each with a batch of its own.
RATE = 0.01
# The numbers of ids of Criteo's 26 features, as in its data for Kaggle, but a million at most.
CRITEO = [1460, 583, 10**6, 10**6, 305, 24, 12517, 633, 3, 93145, 5683, 10**6, 3194, 27, 14992]
CRITEO += [10**6, 10, 5652, 2173, 4, 10**6, 18, 15, 286181, 105, 142572]


class Ours:
    def __init__(self, work):
        import byteps_like.torch as bps
        from byteps_like._tables.registry import drain

        bps.init()
        self.bps, self.rank, self.size, self.barrier = bps, bps.rank(), bps.size(), bps.barrier
        self.drain = drain  # The time of the last step includes the way of its rows to all copies.

    def embedding(self, rows, width):
        return self.bps.Embedding(rows, width, init=0)

    def bags(self, sizes, width):
        return Bags(
            [self.bps.EmbeddingBag(n, width, mode="sum", init=("normal", 0, 0.1)) for n in sizes]
        )

    def wrap(self, model):
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        return model, self.bps.DistributedOptimizer(optimizer, model.named_parameters())


class Gloo:
    """`nn.Embedding(sparse=True)` under DDP. Bags are TorchRec's, sharded as `work` says."""

    def __init__(self, work):
        torch.distributed.init_process_group("gloo")
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.barrier, self.work = torch.distributed.barrier, work

    def drain(self):
        pass

    def embedding(self, rows, width):
        return nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False, sparse=True)

    def bags(self, sizes, width):
        sys.path.append(os.environ["TORCHREC"])
        return TorchRecBags(sizes, width)

    def wrap(self, model):
        if "sharding" not in self.work:
            model = nn.parallel.DistributedDataParallel(model, init_sync=False)
            return model, torch.optim.SGD(model.parameters(), RATE)
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.model_parallel import DistributedModelParallel
        from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
        from torchrec.distributed.planner.types import ParameterConstraints

        # With "mixed", every rank has the tables that are smaller than a batch.
        most_copied = 2048 if self.work["sharding"] == "mixed" else 0
        kinds = {
            one.name: "data_parallel" if one.num_embeddings < most_copied else "table_wise"
            for one in model.bags.collection.embedding_bag_configs()
        }
        constraints = {name: ParameterConstraints([kind]) for name, kind in kinds.items()}
        planner = EmbeddingShardingPlanner(
            Topology(self.size, "cpu", local_world_size=1),
            constraints=None if self.work["sharding"] == "planned" else constraints,
        )
        sharders = [EmbeddingBagCollectionSharder(fused_params={"learning_rate": RATE})]
        plan = planner.collective_plan(model, sharders, torch.distributed.group.WORLD)
        model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=plan, sharders=sharders
        )
        dense = [one for one in model.parameters() if type(one) is nn.Parameter]
        return model, torch.optim.SGD(dense, RATE)


class Bags(nn.ModuleList):
    def forward(self, ids):
        return torch.stack([bag(some[:, None]) for bag, some in zip(self, ids, strict=True)], 1)


class TorchRecBags(nn.Module):
    def __init__(self, sizes, width):
        import torchrec

        super().__init__()
        self.keys, self.jagged = [f"f{i}" for i in range(len(sizes))], torchrec.KeyedJaggedTensor
        tables = [
            torchrec.EmbeddingBagConfig(n, width, name=key, feature_names=[key])
            for key, n in zip(self.keys, sizes, strict=True)
        ]
        self.collection = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))

    def forward(self, ids):
        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        pooled = self.collection(self.jagged(self.keys, ids.flatten(), lengths=lengths))
        return pooled.values().view(ids.shape[1], len(self.keys), -1)


class Dlrm(nn.Module):
    """Naumov et al. (2019), with their layers for Criteo's data."""

    def __init__(self, bags, width):
        super().__init__()
        torch.manual_seed(0)
        self.bags, self.pairs = bags, torch.triu_indices(len(CRITEO) + 1, len(CRITEO) + 1, 1)
        self.bottom = self.layers(13, 512, 256, width)
        self.top = self.layers(width + self.pairs.shape[1], 512, 256, 1)[:-1]

    @staticmethod
    def layers(*widths):
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*(one for pair in pairs for one in (nn.Linear(*pair), nn.ReLU())))

    def forward(self, numbers, ids):
        dense = self.bottom(numbers)
        features = torch.cat([dense[:, None], self.bags(ids)], 1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def timed_steps(library, optimizer, losses):
    def run():
        for loss in losses:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        library.drain()

    return [seconds / STEPS for seconds in timed(library, run)]


def embedding(library, case, iterations):
    """A case is a batch's number of distinct rows, their width, and the table's rows."""
    count, width, table_rows = case
    layer = library.embedding(table_rows, width)
    model, optimizer = library.wrap(layer)
    batches = [zipf_rows(STEPS * library.rank + step, count, table_rows) for step in range(STEPS)]
    losses = [lambda ids=ids: (model(ids) - 1).square().sum() / 2 for ids in batches]
    for done in range(1, iterations + 1):
        yield timed_steps(library, optimizer, losses)
        with torch.no_grad():  # Every batch has the row 0.
            wanted = 1 - (1 - RATE) ** (STEPS * done)
            assert torch.allclose(layer(torch.tensor(0)), torch.tensor(wanted), atol=1e-5)


def dlrm(library, case, iterations):
    """A case is a rank's batch size, and the width of the rows. The ids follow Zipf's law."""
    batch, width = case
    model, optimizer = library.wrap(Dlrm(library.bags(CRITEO, width), width))
    random, seen = np.random.default_rng(library.rank), []

    def loss_of(numbers, ids):
        clicks = (ids[0] % 2).float()
        seen.append(nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), clicks))
        return seen[-1]

    def some_ids(size):
        shares = np.cumsum(1 / np.arange(1, size + 1))
        return np.searchsorted(shares, random.random(batch) * shares[-1])

    batches = [
        (torch.rand(batch, 13), torch.tensor(np.array([some_ids(size) for size in CRITEO])))
        for _ in range(STEPS)
    ]
    for _ in range(iterations):
        yield timed_steps(library, optimizer, [lambda one=one: loss_of(*one) for one in batches])
    assert seen[-STEPS] < seen[0], "the loss has not fallen"


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure({"ours": Ours, "gloo": Gloo}, {"embedding": embedding, "dlrm": dlrm})
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # Gloo's threads sometimes abort the process while Python shuts down.
