"""The plan by which TensorFlow's and MXNet's small gradients share buckets."""

import random

from byteps_like._ops import buckets
from byteps_like._ops.buckets import BUCKET_BYTES, NAMES_BYTES, SMALL_BYTES, Candidate


def names_in_buckets(candidates):
    return [[candidates[index].name for index in one] for one in buckets.plan(candidates)]


def test_neighbouring_layers_share_a_bucket():
    candidates = [Candidate(f"layer{number}", "float", SMALL_BYTES) for number in range(12, 6, -1)]
    assert names_in_buckets(candidates) == [
        ["layer7", "layer8", "layer9", "layer10"],
        ["layer11", "layer12"],
    ]


def test_the_plan_keeps_its_limits_and_does_not_depend_on_the_order():
    generator = random.Random(0)
    for _ in range(50):
        sizes = generator.choice([[4], [0, 4, SMALL_BYTES, SMALL_BYTES + 1]])
        candidates = [
            Candidate("ü" * generator.randrange(60) + str(i), i % 2, generator.choice(sizes))
            for i in range(generator.randrange(300))
        ]
        planned = buckets.plan(candidates)
        assert sorted(index for one in planned for index in one) == list(range(len(candidates)))
        for shared in ([candidates[index] for index in one] for one in planned if len(one) > 1):
            assert len({one.kind for one in shared}) == 1
            assert all(0 < one.size <= SMALL_BYTES for one in shared)
            assert sum(one.size for one in shared) <= BUCKET_BYTES
            assert len(buckets.name_of(one.name for one in shared).encode()) <= NAMES_BYTES
        shuffled = generator.sample(candidates, len(candidates))
        assert names_in_buckets(shuffled) == names_in_buckets(candidates)
