"""Random mixes of all features, in jobs that lose and gain roles. SEEDS=100 asks for more."""

import os
import random

import mixed_training
import mixed_training_torch
import mixes
import pytest
from mixes import VANS, Mix
from strikes import SCHEDULER, outlive_strikes

SEEDS = int(os.environ.get("SEEDS", 6))


@pytest.mark.parametrize("van", VANS)
def test_everything_at_once(van):
    seed, train, mix = list(VANS).index(van), mixed_training_torch.train, Mix(local_stage="nccl")
    first = SCHEDULER, 0, 2  # Then come ranks of the first worker, and the first server.
    outlive_strikes(seed, train, mix, [2, 1], 2, first, BYTEPS_MIN_RANKS=1, **VANS[van])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_mix_in_a_random_job(seed):
    chance = random.Random(seed)
    mix, van = mixes.draw(chance, torch_share=0.3), chance.choice(list(VANS))
    ranks = [chance.randint(1, 2) for _ in range(chance.randint(2, 3))]
    variables = {
        "BYTEPS_MIN_RANKS": chance.choice([1, 1, None]),
        "BYTEPS_IO_THREADS": chance.randint(1, 2),
        "BYTEPS_SERVER_ENGINE_THREAD": chance.randint(1, 2),
    }
    train = (mixed_training_torch if mix.local_stage else mixed_training).train
    outlive_strikes(seed, train, mix, ranks, chance.randint(0, 3), **variables, **VANS[van])
