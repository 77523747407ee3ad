import gc
import threading

import jobs
import numpy as np
import pytest

import byteps_like
import byteps_like.numpy as bps

both_levels = pytest.mark.parametrize("ranks", [2, [1, 1]], ids=str)


def total(array, name="x"):
    return bps.push_pull(array, average=False, name=name)


def odd_tensors():
    rank = bps.rank()
    for length in (10, 500_000, 3, 0, 70_000):  # One name, with a new tensor each time.
        np.testing.assert_array_equal(total(np.arange(length) + rank), np.arange(length) * 2 + 1)
    scalar = total(np.float32(1.5))
    assert (scalar.shape, scalar.dtype, scalar) == ((), np.float32, 3)
    assert total([1, 2]).tolist() == [2, 4]
    assert total(np.zeros((3, 0, 2))).shape == (3, 0, 2)
    assert total(np.int64(2**60 + 1 + rank)) == 2**61 + 3
    assert bps.push_pull(np.int64(2**63 - 1), name="x") == 2**63 - 1
    assert bps.push_pull(np.int32(-rank), name="x") == -1
    for name in ("poids é 重み 🙂", 'a "b"\n$(c) %s {d}\0e', "n" * 4096):
        assert total(np.ones(1), name) == 2

    base = np.arange(600_000.0).reshape(600, 1000)
    for view in (lambda a: a.T, lambda a: a[::2, ::-3], lambda a: a[:, 5]):
        array, wanted = base.copy(), base.copy()
        view(wanted)[...] *= 2
        np.testing.assert_array_equal(total(view(array)), view(wanted))
        np.testing.assert_array_equal(array, base)
        bps.synchronize(bps.byteps_push_pull(view(array), average=False))
        np.testing.assert_array_equal(array, wanted)
    assert total(np.broadcast_to(np.float32(2), (4, 5))).tolist() == [[4] * 5] * 4
    assert total(np.frombuffer(bytes([1] * 200_000), np.uint8)).min() == 2
    swapped = np.array([1, 256], ">i4")
    assert bps.synchronize(bps.byteps_push_pull(swapped, False)).tolist() == [2, 512]
    misaligned = np.zeros(800_001, np.uint8)[1:].view(np.float64)
    misaligned[:] = 1
    assert (bps.synchronize(bps.byteps_push_pull(misaligned, False)) == 2).all()

    third = bps.push_pull(np.full(3, 1 / 3), name="x", compression=bps.Compression.fp16)
    assert third.dtype == np.float64
    assert third[0] == np.float16(1 / 3)


@both_levels
def test_odd_tensors_and_names(ranks):
    jobs.run(odd_tensors, ranks=ranks)


def handles():
    bps.declare("late")
    if bps.rank() == 0:
        handle = bps.byteps_push_pull(np.ones(500_000), False, "late")
        gc.collect()
        assert not bps.poll(handle)
        untouched = np.ones(3)
        with pytest.raises(byteps_like.UsageError, match='"late" is already in flight'):
            bps.byteps_push_pull(untouched, name="late")
    total(np.zeros(0), "barrier")
    if bps.rank() == 1:
        handle = bps.byteps_push_pull(np.ones(500_000), False, "late")
    jobs.wait_until(lambda: bps.poll(handle))
    assert (bps.synchronize(handle) == 2).all()
    assert bps.synchronize(handle) is None
    assert bps.synchronize(-5) is None


def test_handles():
    jobs.run(handles)


def refusals():
    frozen = np.ones(3)
    frozen.flags.writeable = False
    for call, text in (
        (lambda: total(np.ones(3, np.uint16)), '"x" has type uint16'),
        (lambda: total(np.ones(3, bool)), "has type bool"),
        (lambda: total(np.ones(3, complex)), "has type complex128"),
        (lambda: total(np.array(["a"])), "not a type of numbers"),
        (lambda: total(np.ones(3), ""), "name must be a string"),
        (lambda: total(np.ones(3), 5), "name must be a string"),
        (lambda: total(np.ones(3), "\udc80"), "not valid Unicode"),
        (lambda: total(np.ones(3), "é" * 3000), "more than 4096 bytes"),
        (lambda: bps.push_pull(np.ones(3), name="x", priority=0.5), "priority"),
        (lambda: bps.push_pull(np.ones(3), name="x", priority=2**63), "priority"),
        (lambda: bps.byteps_push_pull(frozen), "read-only"),
        (lambda: bps.byteps_push_pull([1.0]), "must be an array"),
        (lambda: bps.broadcast_parameters([np.ones(3)], 2), "ranks are 0 to 1"),
        (lambda: bps.broadcast_parameters([np.ones(3)], -1), "root rank -1"),
        (lambda: bps.broadcast_parameters(np.ones((3, 3)), 0), "dict or a list"),
        (lambda: bps.broadcast_parameters([("a", np.ones(1))] * 2, 0), "two tensors named 'a'"),
        (lambda: bps.broadcast_object(threading.Lock(), 1), "Rank 1 cannot pickle"),
    ):
        with pytest.raises(ValueError, match=text) as error:
            call()
        assert isinstance(error.value, byteps_like.Error)
    with pytest.raises(AssertionError, match="needs name"):
        bps.push_pull(np.ones(3))
    assert total(np.ones(1)) == 2


def test_bad_calls_are_refused_and_the_job_goes_on():
    jobs.run(refusals)


def broadcasts():
    rank = bps.rank()
    arrays = {str(t): np.full((2, 3), rank, t).T for t in (bool, np.int16, np.complex64)}
    arrays["zero"] = np.array([-0.0 if rank else 1.0])
    bps.broadcast_parameters(dict(reversed(arrays.items())) if rank else arrays, root_rank=1)
    assert np.signbit(arrays.pop("zero"))
    assert all((array == 1).all() for array in arrays.values())
    assert bps.broadcast_object({"from": rank, "text": "ü" * 10**6})["text"] == "ü" * 10**6
    return bps.broadcast_object(None if rank == 0 else ("root", rank), 1, name="pair")


@both_levels
def test_broadcasts(ranks):
    assert jobs.run(broadcasts, ranks=ranks) == [("root", 1)] * 2
