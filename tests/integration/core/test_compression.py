"""The compressors against their definitions, their state, and what they refuse."""

import pickle

import definitions
import jobs
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import byteps_like
import byteps_like.numpy as bps
from byteps_like.numpy import Compression

SETTINGS = [
    {"compressor": "onebit"},
    {"compressor": "onebit", "scaling": True},
    {"compressor": "topk", "k": 3},
    {"compressor": "topk", "k": 0.01},
    {"compressor": "topk", "k": 0.7},
    {"compressor": "randomk", "k": 0.1, "seed": 2020},
    {"compressor": "dithering", "k": 1, "seed": 2**64 - 1},
    {"compressor": "dithering", "k": 6, "seed": 5, "partition": "natural"},
    {"compressor": "dithering", "k": 300, "seed": 5, "normalize": "l2"},
]
# The first entry of each compressor that scales its results, for the tests that need only one.
ONE_OF_EACH = {one["compressor"]: one for one in reversed(SETTINGS[1:])}
EXTRAS = [{}, {"ef": "vanilla"}, {"ef": "vanilla", "momentum": "nesterov"}]
LENGTH = 17_003


def gradient(rank, step, length=LENGTH):
    return np.random.default_rng([rank, step]).normal(size=length).astype(np.float32)


def sums_of(hosts, step):
    ends = np.cumsum(hosts)
    return [
        sum(gradient(r, step) for r in range(e - n, e)) for n, e in zip(hosts, ends, strict=True)
    ]


def total(values, compression, name="x"):
    return bps.push_pull(values, False, name, compression=compression)


def as_defined(hosts):
    """Each entry of SETTINGS must give what its definition in definitions.py gives."""
    for params in (one | extra for one in SETTINGS for extra in EXTRAS):
        compression = Compression.from_params(params, 0.9)
        defined = definitions.Job(params, len(hosts), 0.9 * ("momentum" in params))
        for step in range(3):
            result, wanted = (
                total(gradient(bps.rank(), step), compression),
                defined(sums_of(hosts, step)),
            )
            # A last bit can tip an element that lies on the edge between two levels.
            assert np.mean(~np.isclose(result, wanted, 1e-5, 1e-5)) < 3e-4 * step + 1e-9, params


def each_partition_by_itself(hosts):
    """Each partition has its own k, and its own random stream."""
    for params in ONE_OF_EACH.values():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BYTEPS_PARTITION_BYTES", "32768")
            compression = Compression.from_params(params)
        own = np.tile(gradient(bps.rank(), 0)[:8192], 3)
        wanted = definitions.Job(params, len(hosts))([one[:8192] for one in sums_of(hosts, 0)])
        assert_allclose(total(own, compression), np.tile(wanted, 3), 1e-5, 1e-5)


def other_types_and_sizes(hosts):
    rank, size = bps.rank(), bps.size()
    wanted = definitions.Job(ONE_OF_EACH["onebit"], len(hosts))(sums_of(hosts, 0))
    for dtype in ("f8", "f2", ml_dtypes.bfloat16):
        own = gradient(rank, 0).astype(dtype)
        result = bps.allreduce(np.r_[own, own], compression=Compression.onebit(ef=False))
        assert result.dtype == dtype
        assert np.mean(np.isclose(np.float32(result[:LENGTH]), wanted / size, 0.02)) > 0.98

    small = np.arange(5.0) + rank
    assert_array_equal(total(small, Compression.topk(1)), total(small, Compression.none))
    heavy = Compression.onebit(momentum=0.5)
    assert [total(np.ones(1), heavy)[0] / size for _ in range(2)] == [1.5, 1.75]
    assert not total(np.zeros(LENGTH), Compression.topk(5)).any()
    assert not total(np.zeros(LENGTH), Compression.dithering(3)).any()

    # This has several partitions, with payloads beyond one message. Every nonzero value is kept.
    large = np.tile(np.float32([0, 1, 2]), 1_000_001)
    assert_array_equal(total(large, Compression.topk(0.7)), large * size)
    spikes = np.zeros(500_000, np.float32)  # No sample finds these.
    spikes[[3, 77_777, 499_999]] = 5, -7, 6
    assert np.flatnonzero(total(spikes, Compression.topk(2))).tolist() == [77_777, 499_999]

    ones = np.ones(LENGTH, np.float32)
    drawn = [total(ones, Compression.randomk(100, ef=False)) for _ in range(2)]
    assert (drawn[0] != drawn[1]).any() and 90 < np.sum(drawn[0] == size) <= 100
    thirds = np.r_[1, np.full(LENGTH, 1 / 3)]
    assert total(thirds, Compression.dithering(1))[1:].mean() == pytest.approx(size / 3, 0.1)

    for wire, dtype in ((Compression.fp16, "f2"), (Compression.bf16, ml_dtypes.bfloat16)):
        for own in (gradient(rank, 0, 3), np.float64(gradient(rank, 0, 300_001))):
            rounded = total(own.astype(dtype), Compression.none)
            assert_array_equal(total(own, wire), rounded.astype(own.dtype), strict=True)
        assert total(np.int64(2**40 + 1), wire) == size * (2**40 + 1)
    both = Compression.from_params({"compressor": "topk", "k": 1, "fp16": True})
    assert total(np.r_[1 / 3, np.zeros(40_000)], both)[0] == np.float16(
        size * float(np.float16(1 / 3))
    )


def nothing_is_lost():
    """Feedback delivers in the end what the first step left out."""
    compression, first = Compression.topk(0.2), gradient(bps.rank(), 0)
    delivered = sum(total(first * (step == 0), compression) for step in range(25))
    assert_allclose(delivered, total(first, Compression.none), 1e-4, 1e-5)


def overflows():
    for params in ONE_OF_EACH.values():
        for bad in (np.nan, -np.inf):
            compression = Compression.from_params(params | EXTRAS[2], 0.9)
            own = gradient(bps.rank(), 0)
            own[9] = bad if bps.rank() == bps.size() - 1 else own[9]
            assert np.isnan(total(own, compression)).all()
            for step in range(2):
                result = total(gradient(bps.rank(), step), compression)
                assert np.isfinite(result).all()
            if params["compressor"] == "randomk":  # All sides still draw alike.
                assert np.count_nonzero(result) > 0.9 * 0.1 * LENGTH


def stateful():
    return Compression.dithering(3, seed=7, ef=True, momentum=0.5)


def two_steps(compression, first):
    lengths = {"large": 1_100_000, "small": 9}
    return [
        total(gradient(bps.rank(), step, length), compression, name).tobytes()
        for step in (first, first + 1)
        for name, length in lengths.items()
    ]


def checkpoints():
    compression = stateful()
    two_steps(compression, 0)
    saved = pickle.dumps(compression.state_dict())
    assert b"byteps_like." not in saved and len(set(bps.allgather_object(saved))) == 1
    wanted, fresh = two_steps(compression, 2), stateful()
    assert two_steps(fresh, 2) != wanted
    for resumed in (fresh, compression, stateful()):
        resumed.load_state_dict(pickle.loads(saved))
        assert two_steps(resumed, 2) == wanted

    state = pickle.loads(saved)
    cut = {"large": state["tensors"]["large"] | {"elements": 5}}
    for damaged, text in (
        ({}, "not what"),
        (state | {"version": 2}, "version 2"),
        (state | {"options": state["options"] | {"k": 4}}, "k=4"),
        (state | {"tensors": cut}, '"large" is damaged'),
        (state | {"tensors": {"x": {}}}, "damaged"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            compression.load_state_dict(damaged)


def a_stored_state():
    """Version 1, from two hosts that had averaged arange(20) once. It opens on any number."""
    compression = Compression.topk(2)
    stored = pickle.loads((jobs.DATA / "compressor-state-1.pickle").read_bytes())
    compression.load_state_dict(stored)
    rest = sum(bps.push_pull(np.zeros(20, "f4"), True, "x", 0, 0, compression) for _ in range(30))
    assert_allclose(rest, np.r_[np.arange(18), 0, 0], 1e-6)


def refusals():
    ones = np.ones(LENGTH, np.float32)
    for refused, text in (
        (lambda: total(np.ones(3, np.int32), Compression.onebit()), "int32.*onebit"),
        (lambda: total(np.ones(3, np.int32), Compression.threshold(1)), "int32.*threshold"),
        (lambda: total(ones, Compression.topk(LENGTH + 1)), "fewer than the k"),
        (lambda: bps.allreduce(ones, compression=Compression.onebit()), "needs name"),
        (lambda: bps.allreduce(ones, None, "x", Compression.onebit(), bps.Max), "Sum or Average"),
        (lambda: bps.reducescatter(ones, "x", Compression.onebit()), "Only an allreduce"),
    ):
        with pytest.raises(byteps_like.UsageError, match=text):
            refused()
    if bps.size() > 1:
        for other, text in (
            (Compression.topk(6, False), "k=6"),
            (Compression.none, "no compressor"),
        ):
            with pytest.raises(byteps_like.MismatchError, match=f"compression.*k=5.*{text}"):
                total(ones, other if bps.rank() else Compression.topk(5, False))


def everything(hosts):
    as_defined(hosts)
    each_partition_by_itself(hosts)
    other_types_and_sizes(hosts)
    nothing_is_lost()
    overflows()
    unset = {"compressor": "", "ef": None, "momentum": "", "k": 1, "scaling": False}
    assert total(np.ones(LENGTH), Compression.from_params(unset)).all()
    checkpoints()
    refusals()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BYTEPS_MIN_COMPRESS_BYTES", "0")
        a_stored_state()


@pytest.mark.parametrize(
    ("ranks", "servers", "threads"),
    [([1, 2], 2, 2), ([1, 1, 1], 0, 1), (2, 0, 1), (1, 0, 1)],
    ids=str,
)
def test_compressed_sums(ranks, servers, threads):
    hosts = ranks if isinstance(ranks, list) else [ranks]
    jobs.run(everything, hosts, ranks=ranks, servers=servers, BYTEPS_IO_THREADS=threads)


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"compressor": "twobit"}, "'twobit'"),
        ({"k": 3}, "compressor must be"),
        ({"compresor": "topk"}, "no option 'compresor'"),
        ({"compressor": "topk"}, "needs k"),
        *(({"compressor": "topk", "k": k}, "k is") for k in (0, -1, 1.5, float("nan"), 2**40)),
        ({"compressor": "topk", "k": "3"}, "k must be a number"),
        ({"compressor": "dithering", "k": 0.5}, "levels"),
        ({"compressor": "dithering", "k": 128, "partition": "natural"}, "1 to 127"),
        ({"compressor": "dithering", "k": 2, "normalize": "l1"}, "normalize"),
        ({"compressor": "randomk", "k": 2, "seed": 0}, "seed"),
        ({"compressor": "onebit", "ef": "strawberry"}, "ef"),
        ({"compressor": "onebit", "momentum": "nesterov"}, "needs a value"),
        ("onebit", "dict"),
    ],
)
def test_bad_settings(params, text):
    with pytest.raises(byteps_like.UsageError, match=text):
        Compression.from_params(params)


def test_a_compressor_shows_the_settings_that_it_uses():
    assert repr(Compression.threshold(0.5)) == "Lossy(threshold=0.5)"
    assert repr(Compression.from_params({"fp16": True})) == "Lossy(fp16=True)"
    assert repr(Compression.topk(3)).startswith("Lossy(method='topk', k=3.0, ef=True, partition_")
