"""One rank of a comparison, for every contestant on PyTorch: rank.py LIBRARY WORK_FILE.

The checks are the same code for all. It also runs under Horovod's Python 3.9.
"""

import time

import torch
from rounds import measure, timed


class Ours:
    def __init__(self, work):
        import byteps_like.torch as bps

        bps.init()
        self.bps, self.rank, self.size = bps, bps.rank(), bps.size()
        self.nothing, self.params = torch.zeros(0), work.get("compression")
        self.gathers = work.get("gathers")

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
        Compression = self.bps.Compression
        compression = Compression.from_params(self.params) if self.params else Compression.none
        return model, self.bps.DistributedOptimizer(
            optimizer, model.named_parameters(), compression
        )

    def sparse_sum(self, tensor):
        if not self.gathers:
            return self.bps.sparse_allreduce_async(tensor, op=self.bps.Sum)()
        own = tensor.coalesce()
        ids, values = self.bps.grouped_allgather([own.indices()[0], own.values()])
        return torch.sparse_coo_tensor(ids[None], values, own.shape).coalesce()

    def collective(self, name, tensor, _output):
        if name == "broadcast":
            return self.bps.broadcast_(tensor, 0)
        options = {"op": self.bps.Sum} if name == "reducescatter" else {}
        return getattr(self.bps, name)(tensor, **options)


class Crossing(Ours):
    def wrap(self, model, optimizer):
        return model, self.bps.CrossBarrier(model, optimizer)


class Unwrapped(Ours):
    """For the time that the computing takes by itself. All ranks get the same batch."""

    shares_batches = True

    def wrap(self, model, optimizer):
        return model, optimizer


class Peer:
    """A peer gets a list of tensors already fused into one, and pays nothing for that."""

    def __init__(self, work):
        self.pieces = work.get("pieces", 1)

    def split(self, flat, lengths):
        return flat.chunk(self.pieces)


class Gloo(Peer):
    backend = "gloo"

    def __init__(self, work):
        super().__init__(work)
        self.bucket_mb, self.hook = work.get("bucket_mb", 25), work.get("hook")
        torch.distributed.init_process_group(self.backend)
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.barrier = torch.distributed.barrier

    def sum(self, tensors):
        for work in [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    def wrap(self, model, optimizer):
        wrapped = torch.nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=self.bucket_mb, gradient_as_bucket_view=True
        )
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        if self.hook == "fp16":
            wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif self.hook == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
            wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return wrapped, optimizer

    def sparse_sum(self, tensor):
        torch.distributed.all_reduce(tensor)
        return tensor

    def collective(self, name, tensor, output):
        dist = torch.distributed
        if name == "broadcast":
            for work in [
                dist.broadcast(part, 0, async_op=True) for part in tensor.chunk(self.pieces)
            ]:
                work.wait()
            return tensor
        if name == "reducescatter" and self.pieces > 1:  # Half the bytes of its own.
            received = torch.empty_like(tensor)
            dist.all_to_all_single(received, tensor)
            return torch.sum(received.view(self.size, -1), 0, out=output)
        if name == "allgather" and self.pieces > 1:  # Straight to each rank, rather than in a ring.
            dist.all_to_all_single(output, tensor.repeat(self.size))
            return output
        calls = {"allgather": dist.all_gather_single, "reducescatter": dist.reduce_scatter_single}
        calls.get(name, dist.all_to_all_single)(output, tensor)
        return output


class Backend(Gloo):
    backend = "byteps"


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


def sums(library, lengths, rounds):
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


def blocks(library, case, rounds):
    """So many floats, in blocks of that length, of which each rank has set its own share."""
    length, block, share = case
    count = length // block

    def chosen(rank):
        return torch.rand(count, generator=torch.Generator().manual_seed(rank)) < share

    flat, holders = torch.zeros(length), sum(chosen(rank).float() for rank in range(library.size))
    table, tensors = flat[: count * block].view(count, block), library.split(flat, [length])
    for _ in range(rounds):
        table.copy_(chosen(library.rank)[:, None])
        yield timed(library, lambda: library.sum(tensors))
        assert torch.equal(table, holders[:, None].expand_as(table)), "wrong sum"


def zipf_rows(rank, count, table_rows):
    """Distinct ones. The chance of the r-th most common row goes as 1 / r."""
    chances = 1 / torch.arange(1.0, table_rows + 1)
    return torch.multinomial(chances, count, generator=torch.Generator().manual_seed(rank))


def rows(library, case, rounds):
    count, width, table_rows = case
    ids, results = [zipf_rows(rank, count, table_rows) for rank in range(library.size)], []
    wanted, holders = torch.cat(ids).unique(return_counts=True)
    for _ in range(rounds):
        own = torch.sparse_coo_tensor(
            ids[library.rank][None], torch.ones(count, width), (table_rows, width)
        )
        yield timed(library, lambda own=own: results.append(library.sparse_sum(own)))
        total = results.pop().coalesce()
        assert (
            torch.equal(total.indices()[0], wanted) and (total.values() == holders[:, None]).all()
        )


def collectives(library, case, rounds):
    """The larger of the input and the output has that many floats."""
    name, length = case
    rank, size, part = library.rank, library.size, length // library.size
    ranks = torch.arange(float(size))
    wanted = {
        "allgather": ranks.repeat_interleave(part),
        "alltoall": ranks.repeat_interleave(part),
        "broadcast": torch.zeros(length),
        "reducescatter": ranks.sum().repeat(part),
    }[name]
    tensor, results = torch.empty(part if name == "allgather" else length), []
    output = torch.empty_like(wanted)
    for number in range(rounds):
        tensor.fill_(rank + number)
        yield timed(library, lambda: results.append(library.collective(name, tensor, output)))
        added = number * (size if name == "reducescatter" else 1)
        assert torch.equal(results.pop(), wanted + added), f"wrong {name}"


def _pause(seconds):
    """A forward hook that leaves the cores alone for as long as an accelerator would work."""

    def hook(_layer, _inputs, output):
        time.sleep(seconds / 3)
        output.register_hook(lambda _: time.sleep(seconds * 2 / 3))

    return hook


def _mlp(widths, batch, pauses=0):
    layers = [torch.nn.Linear(widths[i], widths[i + 1]) for i in range(len(widths) - 1)]
    for layer in layers if pauses else ():
        layer.register_forward_hook(_pause(pauses / len(layers)))
    model = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        lambda: torch.randn(batch, widths[0]),
        lambda model, inputs: model(inputs).square().mean(),
    )


def _transformer(layers, tokens):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers))
    return (
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
        lambda: torch.randint(model.config.vocab_size, (1, tokens)),
        lambda model, words: model(words, labels=words).loss,
    )


def steps(library, case, rounds):
    """With "in_a_row", a round is that many steps, and its time is that of one."""
    in_a_row = case.pop("in_a_row", 1)
    torch.manual_seed(0)
    plain, optimizer, make_batch, loss = (_mlp if "widths" in case else _transformer)(**case)
    model, optimizer = library.wrap(plain, optimizer)
    torch.manual_seed(1 + library.rank * (not hasattr(library, "shares_batches")))
    batch = make_batch()

    def train():
        for _ in range(in_a_row):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        optimizer.state_dict()  # Waits for updates that are still to come.

    for _ in range(rounds):
        yield [seconds / in_a_row for seconds in timed(library, train)]
    own = torch.stack([parameter.detach().double().norm() for parameter in plain.parameters()])
    everybody = own.clone()
    library.sum([everybody])
    assert torch.allclose(everybody, own * library.size, 1e-12, 0), "the ranks' weights differ"


if __name__ == "__main__":
    torch.set_num_threads(1)
    libraries = {"ours": Ours, "crossing": Crossing, "unwrapped": Unwrapped, "backend": Backend}
    libraries.update({"gloo": Gloo, "horovod": Horovod, "openmpi": OpenMpi})
    measure(libraries, {task.__name__: task for task in (sums, blocks, rows, collectives, steps)})
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
