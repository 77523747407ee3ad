"""One rank of a comparison, for every contestant: rank.py LIBRARY WORK_FILE.

The timing and the checks are the same code for all. It also runs under Horovod's Python 3.9.
"""

import json
import sys
import time
from pathlib import Path

import torch


class Ours:
    def __init__(self, work):
        import byteps_like.torch as bps

        bps.init()
        self.bps, self.rank, self.size = bps, bps.rank(), bps.size()
        self.nothing = torch.zeros(0)

    def barrier(self):
        self.bps.push_pull(self.nothing, name="barrier")

    def split(self, flat, lengths):
        return flat.split(lengths)

    def sum(self, tensors):
        """In the order and with the priorities of a backward pass."""
        handles = [
            self.bps.byteps_push_pull(tensors[i], False, f"tensor{i}", priority=-i)
            for i in reversed(range(len(tensors)))
        ]
        for handle in handles:
            self.bps.synchronize(handle)

    def wrap(self, model, optimizer):
        return model, self.bps.DistributedOptimizer(optimizer, model.named_parameters())


class Peer:
    """A peer gets a list of tensors already fused into one, and pays nothing for that."""

    def __init__(self, work):
        self.pieces = work.get("pieces", 1)

    def split(self, flat, lengths):
        return flat.chunk(self.pieces)


class Gloo(Peer):
    def __init__(self, work):
        super().__init__(work)
        self.bucket_mb = work.get("bucket_mb", 25)
        torch.distributed.init_process_group("gloo")
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.barrier = torch.distributed.barrier

    def sum(self, tensors):
        for work in [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    def wrap(self, model, optimizer):
        wrapped = torch.nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=self.bucket_mb, gradient_as_bucket_view=True
        )
        return wrapped, optimizer


class Horovod(Peer):
    def __init__(self, work):
        import horovod.torch as hvd

        super().__init__(work)
        hvd.init()
        self.hvd, self.rank, self.size, self.barrier = hvd, hvd.rank(), hvd.size(), hvd.barrier

    def sum(self, tensors):
        hvd = self.hvd
        handles = [hvd.allreduce_async_(t, name=str(i), op=hvd.Sum) for i, t in enumerate(tensors)]
        for handle in handles:
            hvd.synchronize(handle)


class OpenMpi(Peer):
    def __init__(self, work):
        from mpi4py import MPI

        super().__init__(work)
        assert "Open MPI" in MPI.Get_library_version()
        self.in_place, self.world = MPI.IN_PLACE, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.world.rank, self.world.size, self.world.Barrier

    def sum(self, tensors):
        for tensor in tensors:
            self.world.Allreduce(self.in_place, tensor.numpy())


def timed(library, action):
    """Wall and CPU seconds. The second barrier keeps the checks off the cores meanwhile."""
    library.barrier()
    cpu, began = time.process_time(), time.perf_counter()
    action()
    elapsed = time.perf_counter() - began
    library.barrier()
    return elapsed, time.process_time() - cpu


def time_sums(library, lengths, rounds):
    """The values are small whole numbers, so the sum is exact in any order."""
    total, size = sum(lengths), library.size
    pattern = torch.arange(251.0).repeat(min(total, 1 << 20) // 251 + 1)
    flat = torch.empty(total)
    tensors = library.split(flat, lengths)
    for number in range(rounds):
        for block in flat.split(len(pattern)):
            torch.add(pattern[: len(block)], library.rank + number % 7, out=block)
        yield timed(library, lambda: library.sum(tensors))
        expected = pattern * size + (size * (size - 1) // 2 + size * (number % 7))
        for block in flat.split(len(pattern)):
            assert torch.equal(block, expected[: len(block)]), "wrong sum"


def time_steps(library, widths, rounds):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(widths[i], widths[i + 1]) for i in range(len(widths) - 1)]
    plain = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))
    model, optimizer = library.wrap(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    torch.manual_seed(1 + library.rank)
    batch = torch.randn(8, widths[0])

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    for _ in range(rounds):
        yield timed(library, step)
    own = torch.stack([parameter.detach().double().norm() for parameter in plain.parameters()])
    everybody = own.clone()
    library.sum([everybody])
    assert torch.allclose(everybody, own * library.size, 1e-12, 0), "the ranks' weights differ"


def main(name, work, directory):
    torch.set_num_threads(1)
    library = {"ours": Ours, "gloo": Gloo, "horovod": Horovod, "openmpi": OpenMpi}[name](work)
    measure = time_steps if work["training"] else time_sums
    results = [list(measure(library, case, rounds)) for case, rounds in work["cases"]]
    Path(directory, f"{library.rank}.json").write_text(json.dumps(results))
    if name == "gloo":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[2]).parent)
