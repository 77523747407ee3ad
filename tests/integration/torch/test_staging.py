"""Tensors that reach the core in pieces: from a device that is only slow, and from a GPU."""

import os
import threading
import time

import jobs
import pytest
import torch
import torch.distributed as dist
import van_checks
from devices import needs_gpu
from slow_device import PIECE, SlowDevice, plug_in

import byteps_like
import byteps_like.torch as bps


def through_a_slow_device():
    rank = bps.rank()
    device = plug_in() if rank != 2 else SlowDevice()  # Ranks need not have the same devices.
    length = 30 * PIECE + 3
    values = torch.arange(length, dtype=torch.int32) % 1000

    tensor, computed = torch.zeros_like(values), threading.Event()
    if rank != 2:
        device.computing.submit(lambda: computed.wait(60) and tensor.copy_(values))
    else:
        tensor.copy_(values)
    handle = bps.allreduce_async_(tensor, op=bps.Sum)
    assert not bps.poll(handle), "the call has waited for the device"
    bps.barrier()
    computed.set()
    assert bps.synchronize(handle).equal(3 * values)

    # The second half does not leave the device until some of the result is back on it.
    first_upload, pieces = device.uploads, iter(range(10**6))

    def hold_back():
        if next(pieces) == values.nbytes // PIECE // 2:
            jobs.wait_until(lambda: device.uploads > first_upload, 60)

    device.before_download = hold_back
    assert bps.allreduce(values, op=bps.Sum).equal(3 * values)

    device.before_download = lambda: time.sleep(0.001)
    for own in (values + rank, values[:3] + rank):
        base = own - rank
        assert bps.broadcast_(own.clone(), 1).equal(base + 1)
        assert bps.allgather(own).equal(torch.cat([base, base + 1, base + 2]))
        assert bps.reducescatter(own, op=bps.Max).equal(base.chunk(3)[rank] + 2)
        assert bps.alltoall(own).equal(torch.cat([base.chunk(3)[rank] + r for r in range(3)]))
        assert bps.allreduce(own, process_set=bps.ProcessSet([rank])).equal(own)
    tensor = values[rank:].clone()
    with pytest.raises(byteps_like.MismatchError, match="shape"):
        bps.allreduce_(tensor)
    assert tensor.equal(values[rank:])
    with pytest.raises(byteps_like.UsageError, match="shares memory"):
        bps.grouped_allreduce_([tensor, tensor[5:]])

    handle = bps.allreduce_async(values, op=bps.Sum)
    bps.join()
    assert bps.synchronize(handle).equal(3 * values)


def test_copies_overlap_the_network_and_the_caller_never_waits():
    jobs.run(through_a_slow_device, ranks=[2, 1], BYTEPS_IO_THREADS=2)


def more_than_the_pool_holds():
    device, rank = plug_in(), bps.rank()
    for step in range(3):
        tensors = [torch.full([100_000 + i], float(step + i + rank)) for i in range(8)]
        order = range(8) if rank else reversed(range(8))
        handles = {i: bps.allreduce_async(tensors[i], name=f"{i}", op=bps.Sum) for i in order}
        for i, handle in handles.items():
            assert (bps.synchronize(handle) == 2 * (step + i) + 1).all()
    assert device.pinned_bytes == 2 << 20

    assert bps.allreduce(torch.ones(1, 5)[:, 0]).equal(bps.allreduce(torch.ones(()).expand(1)))


def test_pinned_memory_has_a_bound_and_no_tensor_waits_for_it():
    jobs.run(more_than_the_pool_holds, BYTEPS_PINNED_MEMORY_MB=3)


def an_urgent_tensor():
    device, is_submitted = plug_in(), threading.Event()
    large, urgent = torch.ones(100 * PIECE // 4), torch.ones(PIECE // 4)
    device.before_download = lambda: is_submitted.wait(60) and time.sleep(0.01)
    first = bps.push_pull_async(large, name="large")
    second = bps.push_pull_async(urgent, name="urgent", priority=1)
    is_submitted.set()
    bps.synchronize(second)
    before_the_rest = device.downloaded_bytes < large.nbytes
    bps.synchronize(first)
    return before_the_rest


def test_an_urgent_tensor_passes_a_large_one_on_its_way_to_the_host():
    assert all(jobs.run(an_urgent_tensor))


def a_slow_upload():
    device, tensor = plug_in(), torch.ones(PIECE)
    device.upload_seconds = 0.2
    dist.init_process_group("byteps")
    work, seen = dist.all_reduce(tensor, async_op=True), []
    device.order_after = lambda event, _used: seen.append(event.done())
    jobs.wait_until(work.is_completed)
    assert (tensor == 2).all() and all(seen)


def test_a_work_is_complete_only_once_its_result_is_on_the_device():
    jobs.run(a_slow_upload)


def a_device_that_fails():
    if bps.rank() == 1:
        plug_in().before_download = lambda: 1 / 0
    bps.allreduce(torch.ones(10))


def test_a_failed_copy_ends_the_job():
    program = jobs.Program(a_device_that_fails)
    with jobs.Job(2) as job:
        jobs.all_fail_with(job.start_all(program.command).workers, "rank 1", "ZeroDivisionError")


def a_peer_that_fails_halfway():
    device, tensor = plug_in(), torch.ones(40 * PIECE // 4)
    pieces = iter(range(10**6))
    if bps.rank() == 1:
        device.before_download = lambda: next(pieces) == 20 and (time.sleep(0.5), os._exit(1))
    else:
        device.upload_seconds = 0.1
    with pytest.raises(byteps_like.PeerLostError):
        bps.allreduce_(tensor, op=bps.Sum)
    tensor.zero_()
    device.drain()
    print("uploads:", device.uploads > 0, "written since:", tensor.any().item(), flush=True)


def test_a_tensor_is_left_alone_once_its_operation_has_raised():
    program = jobs.Program(a_peer_that_fails_halfway)
    with jobs.Job(2) as job:
        survivor, _ = job.start_all(program.command).workers
        survivor.wait_for_output("uploads: True written since: False")


def on_busy_streams():
    rank, side = bps.rank(), torch.cuda.Stream()
    for step in range(6):
        with torch.cuda.stream(side if step % 2 else torch.cuda.default_stream()):
            tensor = torch.zeros(20_000_001, device="cuda")
            torch.cuda._sleep(1_000_000_000)
            tensor += rank + step
            handle = bps.allreduce_async_(tensor, op=bps.Sum)
            if step > 1:  # Allocating pinned memory may wait for the GPU.
                assert not torch.cuda.current_stream().query(), "the call has waited for the GPU"
            assert (bps.synchronize(handle) == 2 * step + 1).all()
        del handle
        if step == 2:
            allocations = torch.cuda.host_memory_stats()["num_host_alloc"]
    assert torch.cuda.host_memory_stats()["num_host_alloc"] == allocations
    with pytest.raises(byteps_like.UsageError, match="CUDA graph"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            bps.allreduce_(tensor)
    mixed = torch.full((5_000_000,), rank + 1.0, device=("cuda", "cpu")[rank])
    assert (bps.allreduce(mixed, op=bps.Product) == 2).all()


@needs_gpu
def test_gpu_copies_follow_the_callers_stream_and_reuse_pinned_memory():
    jobs.run(on_busy_streams)


def sum_from_the_device():
    plug_in()
    tensor = torch.ones(1 << 20, dtype=torch.float64)
    for _ in range(3):
        bps.allreduce_(tensor, op=bps.Sum)
    assert tensor.eq(8).all()


def test_an_rdma_van_sends_straight_from_the_pinned_memory(native):
    """As on EFA, only the results are copied, which are half of the chunks that arrive."""
    program = jobs.Program(sum_from_the_device)
    van = {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "tcp", "BYTEPS_LOG_LEVEL": "info"}
    with jobs.Job(2, LD_PRELOAD=native("strict_fabric.so"), **van) as job:
        job.start_all(program.command).succeed()
        counts = van_checks.statistics(job.workers[0].output)
    assert counts["received"] > 30
    assert counts["copies"] <= counts["received"] / 2 + 1
