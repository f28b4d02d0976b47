"""Arranging a step moves only what its rules allow, loses nothing, and never costs time."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainfeed.balance.arrange import BalanceRules, arrange, batch_tokens, cost
from trainfeed.schedule.layout import EMPTY, Layout

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
any_rules = st.builds(BalanceRules, st.sampled_from(["samples", "batches"]), st.just(""), *[st.booleans()] * 3)


@st.composite
def steps(draw):
    """Draw a step's lengths, with the empty places of an epoch's last step or of a resumed first one."""
    micro_batches, ranks, batch = (draw(st.integers(1, 5)) for _ in range(3))
    samples = draw(st.integers(1, micro_batches * ranks * batch))
    layout = Layout(samples, ranks, batch, False, draw(st.booleans()))
    positions = layout.positions(0, micro_batches, draw(st.just(0) | st.integers(0, samples - 1)))
    lengths = np.random.default_rng(draw(st.integers(0, 999))).integers(1, draw(st.integers(2, 999)), positions.shape)
    return np.where(positions == EMPTY, 0, lengths)


def batches_of(places):
    return sorted(map(sorted, places.reshape(-1, places.shape[-1]).tolist()))


@seeded
@given(steps(), any_rules)
def test_only_what_the_rules_allow_moves(lengths, rules):
    before, after = np.arange(lengths.size).reshape(lengths.shape), arrange(lengths, rules)
    assert sorted(after.ravel()) == list(range(lengths.size))
    assert cost(lengths.ravel()[after], rules) <= cost(lengths, rules)
    sizes = [np.sort(np.count_nonzero(lengths.ravel()[places], axis=2), axis=None) for places in (before, after)]
    np.testing.assert_array_equal(*sizes)
    if rules.moves == "batches":
        assert batches_of(after) == batches_of(before)
    if not rules.crosses_ranks:
        for rank in range(lengths.shape[1]):
            assert sorted(after[:, rank].ravel()) == sorted(before[:, rank].ravel())


@seeded
@given(steps(), any_rules, st.integers(0, 999), st.sampled_from([0.05, 0.5]))
def test_ranks_that_called_the_towers_equally_often_still_do(lengths, rules, seed, rare):
    media = np.random.default_rng(seed).choice([2, 1, 0], lengths.shape, p=[1 - rare, rare / 2, rare / 2])
    media[lengths == 0] = 0
    places = arrange(lengths, rules, media)
    assert sorted(places.ravel()) == list(range(lengths.size))
    assert cost(lengths.ravel()[places], rules) <= cost(lengths, rules)
    if rules.moves == "batches":
        assert batches_of(places) == batches_of(np.arange(lengths.size).reshape(lengths.shape))
    original, arranged = (np.bitwise_or.reduce(each, axis=2) for each in (media, media.ravel()[places]))
    assert np.isin(arranged, original).all()
    for calls in map(np.array, itertools.product(range(3), repeat=4)):  # of a tower, by the kinds in a batch
        if not np.ptp(calls[original], axis=1).any():
            assert not np.ptp(calls[arranged], axis=1).any()


def test_an_image_may_join_text_where_both_were_beside_video_before():
    lengths, media = np.reshape([90, 1, 9, 80], (2, 2, 1)), np.reshape([2, 0, 1, 2], (2, 2, 1))
    arranged = lengths.ravel()[arrange(lengths, BalanceRules("batches", "", lockstep=True), media)]
    assert batches_of(arranged[..., 0]) == [[1, 9], [80, 90]]


def test_rare_text_rows_get_no_batch_of_their_own_and_the_videos_still_move():
    rules, lengths = BalanceRules("samples", "", lockstep=True), np.reshape([1, 90, 1, 9, 80, 8, 70, 7], (2, 2, 2))
    assert [1, 1] in lengths.ravel()[arrange(lengths, rules)].reshape(-1, 2).tolist()
    arranged = lengths.ravel()[arrange(lengths, rules, (lengths > 1).astype(np.int64))]
    assert batches_of(arranged) == [[1, 80], [1, 90], [7, 8], [9, 70]]


@seeded
@given(st.tuples(*[st.integers(1, 5)] * 3), any_rules)
def test_samples_of_one_length_stay_where_they_are(shape, rules):
    assert arrange(np.full(shape, 7), rules).ravel().tolist() == list(range(np.prod(shape)))


def test_nothing_moves_where_nothing_may():
    lengths = np.array([[[9], [1]], [[9], [1]]])
    assert arrange(lengths, BalanceRules("nothing", "")).ravel().tolist() == [0, 1, 2, 3]


@settings(seeded, max_examples=10)
@given(st.lists(st.integers(1, 99), min_size=6, max_size=6), st.sampled_from([(3, 2, 1), (2, 3, 1), (3, 1, 2)]))
def test_in_lockstep_no_arrangement_is_faster(values, shape):
    rules, lengths = BalanceRules("samples", "", lockstep=True), np.reshape(values, shape)
    best = min(cost(np.reshape(other, shape), rules)[0] for other in itertools.permutations(values))
    assert cost(lengths.ravel()[arrange(lengths, rules)], rules)[0] == best


@seeded
@given(st.integers(0, 999), st.tuples(*[st.integers(1, 6)] * 3), st.booleans())
def test_ranks_that_synchronize_once_end_within_one_batch_of_the_mean(seed, shape, pads):
    rules, lengths = BalanceRules("samples", "", pads=pads), np.random.default_rng(seed).integers(1, 999, shape)
    tokens = batch_tokens(lengths.ravel()[arrange(lengths, rules)], rules)
    assert tokens.sum(axis=0).max() <= tokens.sum(axis=0).mean() + tokens.max()


def test_ranks_that_synchronize_once_get_equal_totals_where_similar_micro_batches_would_not():
    rules, lengths = BalanceRules("samples", ""), np.reshape([9, 1, 5, 1, 5, 1], (3, 2, 1))
    assert lengths.ravel()[arrange(lengths, rules)].sum(axis=0).tolist() == [[11], [11]]


def test_joined_batches_get_equal_sums():
    rules, lengths = BalanceRules("samples", "", lockstep=True, pads=False), np.reshape([9, 8, 2, 1], (1, 2, 2))
    assert batch_tokens(lengths.ravel()[arrange(lengths, rules)], rules).tolist() == [[10, 10]]


def test_the_heaviest_micro_batch_does_not_always_fall_to_one_loader_worker():
    rules, random, heaviest = BalanceRules("samples", "", lockstep=True), np.random.default_rng(0), []
    for _ in range(200):
        lengths = random.integers(1, 999, (4, 4, 1))
        heaviest.append(lengths.ravel()[arrange(lengths, rules)].sum(axis=(1, 2)).argmax())
    assert np.bincount(heaviest, minlength=4).min() > 30
