"""Which holders get which shard of a table."""

import random
from collections import Counter

import pytest

from byteps_like._tables.holders import Process as Member
from byteps_like._tables.placement import NOWHERE, candidates, default_copies, plan


def servers(count, hosts=None, threads=1):
    return [Member(f"host{i % (hosts or count)}", f"server{i}", threads) for i in range(count)]


def pairs_of(placement):
    return {(shard, holder) for shard, held in enumerate(placement) for holder in held}


@pytest.mark.parametrize("seed", range(20))
def test_copies_stay_apart_and_even_as_servers_come_and_go(seed):
    chance, placement = random.Random(seed), NOWHERE
    everybody, copies = servers(12, threads=chance.randint(1, 3)), chance.randint(1, 3)
    for _ in range(5):
        present = sorted(chance.sample(everybody, chance.randint(1, 12)))
        placement = plan(placement, present, copies)
        for held in placement:
            assert len({holder.process for holder in held}) == min(copies, len(present))
        loads = Counter(holder.process for held in placement for holder in held)
        assert loads.keys() == {process.id for process in present}
        assert max(loads.values()) <= 1.2 * loads.total() / len(present)


def test_a_shards_copies_are_on_different_hosts():
    processes = servers(6, hosts=2)
    host_of = {process.id: process.host for process in processes}
    for first, second in plan(NOWHERE, processes, 2):
        assert host_of[first.process] != host_of[second.process]


@pytest.mark.parametrize(("before", "after"), [(8, 8), (8, 7), (8, 9)])
def test_a_change_moves_little_more_than_it_must(before, after):
    old = plan(NOWHERE, servers(before), 2)
    moved = pairs_of(plan(old, servers(after), 2)) - pairs_of(old)
    assert len(moved) <= 1.5 * len(pairs_of(old)) * abs(after - before) / max(after, before)


def test_ranks_and_leaving_servers_hold_rows_only_if_nobody_else_can():
    rank = Member("host0", "rank", 1, is_server=False)
    leaving, staying = Member("host1", "leaving", 1, is_leaving=True), Member("host2", "s", 1)
    assert candidates([rank, leaving, staying]) == [staying]
    assert candidates([rank, leaving]) == [leaving]
    assert candidates([rank]) == [rank]


def test_only_ranks_that_end_together_keep_no_second_copy():
    ranks = [Member("host0", f"rank{i}", 1, is_server=False) for i in range(2)]
    assert default_copies(ranks, is_elastic=False) == 1
    assert default_copies(ranks, is_elastic=True) == 2
    assert default_copies([ranks[0], ranks[1]._replace(host="host1")], is_elastic=False) == 2
    assert default_copies(servers(2, hosts=1), is_elastic=False) == 2
