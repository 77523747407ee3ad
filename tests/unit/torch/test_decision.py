"""The rules by which a rank decides what to do after a sync."""

import itertools

import pytest

from byteps_like.torch._grad_sync.decision import Comparison, Mismatch, WeightsToCompare, decide
from byteps_like.torch._grad_sync.gradient import CHANGED, DROPPED
from byteps_like.torch._grad_sync.sync_state import RankSyncState, SyncPoint

BACKWARD = {"point": SyncPoint.END_OF_BACKWARD}


def sync(*ranks, comparison=Comparison.EDITED):
    """Each rank's decision. A rank is given by how it differs from one at an ordinary step()."""
    states = []
    for rank, fields in enumerate(ranks):
        usual = dict.fromkeys(RankSyncState._fields, 0) | {"point": SyncPoint.STEP, "optimizer": 1}
        usual["rank_unless_late"] = len(ranks) if fields.get("late") else rank
        states.append(RankSyncState(**usual | fields))
    least, most = (RankSyncState(*map(pick, zip(*states, strict=True))) for pick in (min, max))
    return [decide(least, most, state.point, comparison) for state in states]


def common(*ranks, **options):
    """The decision, which must be the same on all ranks."""
    (decision,) = set(sync(*ranks, **options))
    return decision


def test_ranks_that_agree_leave_with_nothing_more_to_do():
    decision = common({}, {})
    assert decision.may_leave and decision.is_agreed
    assert not (decision.merges_due or decision.checks_averages or decision.resends_edited)
    assert decision.mismatch is decision.mismatch_if_due is decision.mismatch_if_far_apart is None


@pytest.mark.parametrize(
    ("fields", "mismatch"),
    [
        ({"parameters_digest": 5, "steps": 1}, Mismatch.PARAMETERS),
        ({"steps": 1, "dropped_after_average": 1}, Mismatch.STEPS),
        ({"dropped_after_average": 1}, Mismatch.DROPPED),
    ],
)
def test_what_no_exchange_can_mend_is_an_error_on_every_rank(fields, mismatch):
    assert common({}, fields, {}).mismatch is mismatch
    assert common(fields, fields).mismatch is None


def test_ranks_with_different_gradients_merge_their_lists():
    assert common({"due_digest": 1}, {"due_digest": 2}).merges_due


def test_all_ranks_send_under_the_highest_attempt():
    assert common({"attempt": 2}, {}).attempt == 2


@pytest.mark.parametrize(("earlier", "later"), list(itertools.combinations(SyncPoint, 2)))
def test_a_rank_at_a_later_point_stays_to_serve_the_others(earlier, later):
    first, second = sync({"point": earlier}, {"point": later})
    assert (first.may_leave, second.may_leave, first.is_agreed) == (True, False, False)
    assert (first.is_late, second.is_late) == (False, earlier < SyncPoint.SYNCHRONIZE <= later)


def test_a_gradient_that_has_grown_keeps_all_ranks_for_another_sync():
    assert not common(BACKWARD | {"resend_needed": 1}, BACKWARD).may_leave


@pytest.mark.parametrize("edit", [DROPPED, CHANGED])
def test_an_edit_on_a_rank_that_is_ahead_forbids_another_pass(edit):
    for decision in sync(BACKWARD, {"edit": edit}):
        assert decision.mismatch_if_due is Mismatch.EDITED_BEFORE_PASS
    assert common({}, {"edit": edit}).mismatch_if_due is None


def test_equal_edits_before_another_pass_are_checked_by_value():
    for decision in sync(BACKWARD | {"edit": CHANGED}, {"edit": CHANGED}):
        assert decision.checks_averages and decision.mismatch_if_due is None


def test_edited_gradients_that_differ_are_averaged_once():
    ranks = {"edited_digest": 1}, {"edited_digest": 2}
    first = common(*ranks)
    assert first.resends_edited and not first.may_leave and first.root_rank is None
    second = common(*ranks, comparison=first.comparison)
    assert second.is_agreed and not second.resends_edited


@pytest.mark.parametrize("other", [BACKWARD, {"optimizer": 2}, {"point": SyncPoint.SYNCHRONIZE}])
def test_values_count_only_at_the_same_final_point_of_the_same_optimizer(other):
    for decision in sync({"edited_digest": 1}, other):
        assert not (decision.resends_edited or decision.is_agreed)


@pytest.mark.parametrize(
    ("fields", "mismatch"),
    [
        ({"reworked": 1}, Mismatch.REWORKED),
        ({"reworked": 1, "sums_edited": 1}, Mismatch.SUMS_EDITED),
    ],
)
def test_edits_that_an_average_would_get_wrong_are_refused_if_they_differ(fields, mismatch):
    assert common(fields | {"edited_digest": 1}, {}).mismatch_if_far_apart is mismatch
    assert common(fields, {}).mismatch_if_far_apart is None


def test_a_late_rank_has_all_gradients_compared_and_copies_a_punctual_ranks():
    ranks = {"late": 1}, {"edited_digest": 1, "reworked": 1}, {"edited_digest": 1}
    first = common(*ranks)
    assert first.comparison is Comparison.ALL and not (first.may_leave or first.resends_edited)
    second = common(*ranks, comparison=first.comparison)
    assert second.resends_edited and second.root_rank == 1 and not second.may_leave
    assert second.mismatch_if_far_apart is None
    third = common(*ranks, comparison=second.comparison)
    assert third.is_agreed and third.root_rank is None


def test_ranks_that_are_all_late_average_what_differs():
    decision = common({"late": 1}, {"late": 1, "edited_digest": 1}, comparison=Comparison.ALL)
    assert decision.resends_edited and decision.root_rank is None


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"weights_digest": 1}, WeightsToCompare.NONE),
        ({"weights_digest": 2}, WeightsToCompare.SAMPLED),
        ({"weights_digest": 1, "asks_for_all_weights": 1}, WeightsToCompare.ALL),
        ({}, WeightsToCompare.UNKNOWN),
        ({"weights_digest": 2, "optimizer": 2}, WeightsToCompare.UNKNOWN),
        ({"weights_digest": 2} | BACKWARD, WeightsToCompare.UNKNOWN),
    ],
)
def test_weights_are_compared_only_where_the_digests_call_for_it(other, expected):
    assert {each.weights_to_compare for each in sync({"weights_digest": 1}, other)} == {expected}


def test_all_ranks_ask_for_the_same_exchanges_whatever_their_states():
    """A rank that made an exchange alone would wait for ever."""
    flags = "late", "edited_digest", "reworked", "edit", "resend_needed"
    ranks = [
        {"point": point} | dict(zip(flags, values, strict=True))
        for point in (SyncPoint.END_OF_BACKWARD, SyncPoint.STEP)
        for values in itertools.product((0, 1), repeat=len(flags))
    ]
    for pair in itertools.combinations(ranks, 2):
        shared = {each._replace(may_leave=None, is_late=None) for each in sync(*pair)}
        assert len(shared) == 1, pair
