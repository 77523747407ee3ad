"""Tensors in flight: memory that two operations share, and calls that are interrupted."""

import signal
import time

import jobs
import numpy as np
import pytest

import byteps_like
import byteps_like.numpy as bps


def shared_memory():
    own = bps.rank() + 1
    tensor = np.full(100_000, own, "f4")
    for other in (tensor, tensor[-1:], tensor[500:900]):
        for pair in ([tensor, other], [other, tensor]):
            with pytest.raises(byteps_like.UsageError, match="pass each tensor once"):
                bps.grouped_allreduce_(pair, op=bps.Sum)
    assert (tensor == own).all()
    assert (np.array(bps.grouped_allreduce([tensor, tensor], op=bps.Sum)) == 3).all()
    bps.grouped_allreduce_([tensor[:7], tensor[7:]], op=bps.Sum)
    assert (tensor == 3).all()

    # It is refused until the script has waited, whether or not the operation has ended by then.
    for start in (bps.allreduce_async_, bps.allreduce_async):
        handle = start(tensor, name="first")
        bps.barrier()
        time.sleep(0.05)
        with pytest.raises(byteps_like.UsageError, match='"second" shares memory with "first"'):
            bps.allreduce_(tensor[10:], name="second")
        bps.synchronize(handle)
    assert (bps.allreduce_(tensor, op=bps.Sum) == 6).all()

    tied = np.full(100_000, own, "f4")
    bps.broadcast_parameters({"embedding": tied, "head": tied}, 1)
    assert (tied == 2).all()


def polling():
    matrix = np.full((4, 4), bps.rank() + 1.0)
    handles = [bps.allreduce_async_(matrix[:, column], op=bps.Sum) for column in (0, 1)]
    jobs.wait_until(lambda: all(map(bps.poll, handles)))
    assert matrix.tolist() == [[3, 3, bps.rank() + 1, bps.rank() + 1]] * 4
    matrix[:] = 0
    assert not bps.synchronize(handles[0]).any()


def interrupted(call):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        call()


def repetitions():
    """Rank 1 makes each call only after rank 0 has been interrupted in it."""
    for call, wanted in (
        (lambda value: bps.allreduce(np.array([value]), op=bps.Sum), 2),
        (lambda value: bps.push_pull(np.full(100_000, value), False, "loss"), 2),
        (lambda value: bps.grouped_allreduce_([np.array([value]), np.zeros(1)])[0], 1),
        (lambda value: bps.allgather_object(value), 1),
    ):
        if bps.rank() == 0:
            interrupted(lambda call=call: call(-1.0))
        bps.barrier()
        for value in (10.0, 100.0):
            assert call(value)[0] == wanted * value

    if bps.rank() == 0:
        handle = bps.allreduce_async(np.ones(1))
        interrupted(lambda: bps.synchronize(handle))
    bps.barrier()
    assert (bps.allreduce(np.full(1, 3.0)) if bps.rank() else bps.synchronize(handle)) == 2
    assert bps.allreduce(np.ones(1)) == 1


def another_name_after_an_interruption():
    """A name of the script's is taken as it is, so "layer2" cannot be a repetition of "layer1"."""
    if bps.rank() == 0:
        handle = bps.allreduce_async(np.ones(1), name="layer1")
        interrupted(lambda: bps.synchronize(handle))
    assert bps.allreduce(np.ones(1), name="layer2") == 1
    first = bps.allreduce(np.ones(1), name="layer1") if bps.rank() else bps.synchronize(handle)
    assert first == 1


def all_of_these():
    shared_memory()
    polling()
    repetitions()
    another_name_after_an_interruption()


def test_results_are_right_or_the_call_is_refused():
    jobs.run(all_of_these)


def a_repetition_of_a_call_that_counts():
    if bps.rank() == 0:
        interrupted(lambda: bps.synchronize(bps.allreduce_async(np.ones(1))))
        bps.allreduce(np.ones(1))
    bps.barrier()


def test_a_call_that_may_be_a_repetition_ends_the_job():
    program = jobs.Program(a_repetition_of_a_call_that_counts)
    with jobs.Job(2) as job:
        workers = job.start_all(program.command).workers
        jobs.all_fail_with(workers, 'interrupted the wait for "unnamed.0"', "its handle again")
