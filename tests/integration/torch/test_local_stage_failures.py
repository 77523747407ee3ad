"""A rank is lost in each phase of the local stage, and a kernel never ends."""

import ctypes
import gc
import os
import signal
import time

import jobs
import psutil
import pytest
import torch
from slow_device import plug_in
from strict_nccl import StrictNccl, plug_in_nccl

import byteps_like
import byteps_like.torch as bps
from byteps_like._ops.operations import Call, Kind
from byteps_like.torch._local_stage import call, groups, opening, routing, turns

LENGTH = 100_003
PHASES = {
    "the opening": (opening, "_has_right_results"),
    "the ticket": (call.StagedCall, "_send_ticket"),
    "the turn": (turns.Turns, "request"),
    "the scatter": (groups.GlooGroup, "reduce_scatter"),
    "the shard": (None, "before_download"),
    "the gather": (groups.GlooGroup, "all_gather"),
}


def add_up(name):
    tensor = torch.full([LENGTH], 1.0 + bps.rank())
    routing.start_in_place(Call(Kind.ALLREDUCE), name, tensor).wait()
    assert (tensor == sum(range(1, 1 + bps.size()))).all()


def die_in(phase, device, how=signal.SIGKILL):
    owner, name = PHASES[phase]
    setattr(owner or device, name, lambda *_: os.kill(os.getpid(), how))


def lose_a_rank(phase, victim, how):
    device = plug_in()
    if phase != "the opening":
        add_up("first")
    if bps.rank() == victim:
        die_in(phase, device, how)
    with pytest.raises(byteps_like.PeerLostError, match=f"rank {victim}"):
        add_up("second")
        add_up("third")  # The other host may have all that it needs for the second.
    print("has raised", flush=True)


@pytest.mark.parametrize(
    ("phase", "victim", "how"),
    [(phase, index % 2, signal.SIGKILL) for index, phase in enumerate(PHASES)]
    + [("the scatter", 1, signal.SIGSTOP)],
)
def test_the_survivors_raise(phase, victim, how):
    program = jobs.Program(lose_a_rank, phase, victim, how)
    timeout = 5 if how == signal.SIGSTOP else None
    with jobs.Job(2, BYTEPS_LOCAL_STAGE="gloo", BYTEPS_TIMEOUT=timeout) as job:
        job.start_all(program.command, [2, 1])
        jobs.wait_until(lambda: job.count("has raised") == 2, 120)
        jobs.all_fail_with(job.workers[1:], f"rank {victim}")


def train_elastically(phase):
    """Hosts of 2 and 2 ranks become hosts of 2 and 1. Returns the job's size in each step."""
    device = plug_in_nccl() if phase == "a kernel" else plug_in()
    model, first_rank = torch.nn.ParameterList([torch.zeros(LENGTH)]), bps.rank()
    optimizer = bps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    state = bps.elastic.TorchState(model, optimizer, sizes=[])

    @bps.elastic.run
    def train(state):
        while len(state.sizes) < 6:
            if len(state.sizes) == 3 and bps.size() == 4:
                if phase == "a kernel":
                    hold_up_the_gather(first_rank, victim=3, neighbour=2)
                elif first_rank == 3:
                    die_in(phase, device)
            optimizer.zero_grad()
            (model[0] * (1 + 2 * bps.rank())).sum().backward()
            optimizer.step()
            state.sizes.append(bps.size())
            state.commit()

    state.register_reset_callbacks([lambda: setattr(StrictNccl, "before_call", lambda *_: False)])
    train(state)
    torch.testing.assert_close(model[0].data, torch.full([LENGTH], -1.0 * sum(state.sizes)))
    assert bps.local_stage() != "off"
    return state.sizes


def hold_up_the_gather(rank, victim, neighbour):
    """The victim dies, and its neighbour's kernel waits for it. An abort leaves rubbish."""

    def before_call(name):
        if name == "all_gather" and rank == victim:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return name == "all_gather" and rank == neighbour

    StrictNccl.before_call = staticmethod(before_call)


@pytest.mark.parametrize("phase", ["the scatter", "the shard", "a kernel"])
def test_an_elastic_job_goes_on(phase):
    program = jobs.Program(train_elastically, phase)
    choice = "nccl" if phase == "a kernel" else "gloo"
    with jobs.Job(2, BYTEPS_LOCAL_STAGE=choice, BYTEPS_MIN_RANKS=2) as job:
        job.start_all(program.command, [2, 2])
        job.workers[0].succeed()
        job.workers[1].wait()
    assert program.results() == [[4, 4, 4, 3, 3, 3]] * 3


def count_descriptors_in_each_generation():
    gc.disable()  # A process that has imported PyTorch seldom collects its old objects.
    counts = []
    for _ in range(8):
        add_up("some")
        counts.append(psutil.Process().num_fds())
        bps.suspend()
        bps.resume(1, 0)
    return counts


def test_a_generations_stage_is_freed_when_it_ends():
    for counts in jobs.run(count_descriptors_in_each_generation, BYTEPS_LOCAL_STAGE="gloo"):
        assert counts[-1] < counts[1] + 10, counts


def go_on_without_a_result():
    device = plug_in_nccl()
    add_up("first")
    hold_up_the_gather(bps.rank(), victim=1, neighbour=0)

    def wait_with_the_gil(event, _used):
        if bps.rank() == 0 and not (device.is_on_side_stream or event.done()):
            ctypes.PyDLL(None).sleep(1000)  # As torch.save() does behind a stuck kernel.
        event.result()

    device.order_after = wait_with_the_gil
    add_up("second")


def test_a_script_never_gets_the_rubbish_of_an_aborted_kernel():
    program = jobs.Program(go_on_without_a_result)
    with jobs.Job(2) as job:
        first, _ = job.start_all(program.command, [2, 1]).workers
        jobs.all_fail_with([first], "rank 1", "counts on a result that its GPU lacks")


def a_broken_device():
    device = plug_in_nccl()
    add_up("first")
    if bps.rank() == 0:
        device.side_stream = lambda: 1 / 0
    add_up("second")


def test_a_device_that_takes_no_more_work_ends_the_job():
    program = jobs.Program(a_broken_device)
    with jobs.Job(2) as job:
        jobs.all_fail_with(job.start_all(program.command, [2, 1]).workers, "ZeroDivisionError")


def a_kernel_that_never_ends():
    plug_in_nccl()
    add_up("first")
    StrictNccl.before_call = staticmethod(lambda _: True)
    add_up("second")


def test_a_stuck_gpu_ends_the_job():
    program = jobs.Program(a_kernel_that_never_ends)
    with jobs.Job(1, BYTEPS_STALL_TIMEOUT=5) as job:
        worker = job.start("worker", program.command, BYTEPS_LOCAL_SIZE=2)
        jobs.all_fail_with([worker], 'not finished "second" within BYTEPS_STALL_TIMEOUT')
