"""Each contestant on PyTorch, behind one interface for the tasks of rank_torch.py."""

import torch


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
        """Sums in the order and with the priorities of a backward pass."""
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
    """Measures the computing alone, with no exchange. All ranks get the same batch."""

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
        self.views = work.get("views", True)
        torch.distributed.init_process_group(self.backend)
        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.barrier = torch.distributed.barrier

    def sum(self, tensors):
        """With the hook "bf16", it does to a sum of float32 what that hook does to a bucket."""
        narrows = self.hook == "bf16" and tensors[0].dtype == torch.float32
        started = []
        for tensor in tensors:
            sent = tensor.bfloat16() if narrows else tensor
            started.append((tensor, sent, torch.distributed.all_reduce(sent, async_op=True)))
        for tensor, sent, work in started:
            work.wait()
            if narrows:
                tensor.copy_(sent)

    def wrap(self, model, optimizer):
        wrapped = torch.nn.parallel.DistributedDataParallel(
            model,
            init_sync=False,  # All ranks start from the same weights, which `steps` checks.
            bucket_cap_mb=self.bucket_mb,
            gradient_as_bucket_view=self.views,
        )
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        if self.hook == "fp16":
            wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif self.hook == "bf16":
            # DDP takes a hook of this name only with NCCL, though Gloo sums bfloat16 too.
            wrapped.register_comm_hook(
                None, lambda group, bucket: default_hooks.bf16_compress_hook(group, bucket)
            )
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
        if name == "reducescatter" and self.pieces > 1:  # Half the bytes of Gloo's own way.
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


LIBRARIES = {
    "ours": Ours,
    "crossing": Crossing,
    "unwrapped": Unwrapped,
    "backend": Backend,
    "gloo": Gloo,
    "horovod": Horovod,
}
