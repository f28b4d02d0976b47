"""The order and the passes of `group_by_video`, on seeded random data sets and layouts."""

from collections import Counter

import datasets
import numpy as np
import pytest

from trainfeed.errors import SettingsError
from trainfeed.grouping import keys
from trainfeed.grouping.grouper import Grouper
from trainfeed.schedule.layout import EMPTY, Layout
from trainfeed.settings import Settings


def grouper_of(videos, size, accumulation, lockstep=False):
    return Grouper(size, keys.RowKeys(videos, videos, np.ones(len(videos), bool)), accumulation, lockstep)


def random_case(seed):
    rng = np.random.default_rng(seed)
    videos = np.repeat(np.arange(30), rng.integers(1, rng.choice([2, 6, 20]), 30))
    ranks, batch_size, accumulation = rng.integers(1, [4, 4, 7]).tolist()
    layout = Layout(len(videos), ranks, batch_size, *rng.integers(0, 2, 2).astype(bool).tolist())
    grouper = grouper_of(videos, int(rng.integers(2, 9)), accumulation, lockstep=bool(seed % 2))
    return rng, videos, layout, grouper


def steps_of(grouper, layout, order, done=0):
    step_samples = grouper.accumulation * layout.ranks * layout.batch_size
    for first in range(done // step_samples * grouper.accumulation, layout.batches, grouper.accumulation):
        positions = layout.positions(first, grouper.accumulation, done)
        yield positions, grouper.passes(positions, order)


@pytest.mark.parametrize("seed", range(40))
def test_each_row_has_one_slot_in_a_pass_that_fits_also_after_a_resume_from_any_rows(seed):
    rng, videos, layout, grouper = random_case(seed)
    drawn, done = rng.permutation(len(videos)), int(rng.integers(0, len(videos) // 2)) * (seed % 3 == 0)
    counts = np.bincount(rng.permutation(len(videos))[:done], minlength=len(videos))
    order = grouper.order(drawn, layout, done, counts if done else None)
    assert sorted(order) == sorted(drawn)
    assert counts[order[:done]].all()
    if not done:
        assert list(order[layout.slots :]) == list(drawn[layout.slots :])  # what `drop_last` leaves out
    for positions, by_rank in steps_of(grouper, layout, order, done):
        assert len({len(own) for own in by_rank}) == 1 or not seed % 2
        for rank, own in enumerate(by_rank):
            assert 1 <= len(own) <= len(positions)
            members = [member for one in own for group in one for member in group if member.position != EMPTY]
            slots = [
                (at, number * layout.ranks + rank) for number, batch in enumerate(positions[:, rank]) for at in batch
            ]
            assert sorted(members) == sorted(slot for slot in slots if slot[0] != EMPTY)
            for one in own:
                assert 1 <= len(one) <= layout.batch_size
                for group in one:
                    assert len(group) <= grouper.size
                    assert len({videos[order[member.position % len(order)]] for member in group}) == 1


@pytest.mark.parametrize("seed", range(10))
def test_a_resume_of_the_same_run_goes_on_in_the_same_order(seed):
    rng, videos, layout, grouper = random_case(seed)
    drawn, done = rng.permutation(len(videos)), grouper.accumulation * layout.ranks * layout.batch_size
    order = grouper.order(drawn, layout)
    counts = np.bincount(order[:done], minlength=len(videos))
    assert list(grouper.order(drawn, layout, done, counts)) == list(order)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(("size", "share"), [(16, 32), (8, 8)])
def test_few_groups_are_cut_the_ranks_are_even_and_each_epoch_is_shuffled_anew(size, share, strided):
    rng = np.random.default_rng(0)
    rows = rng.poisson(8, 1000) + 1
    videos = np.repeat(np.arange(len(rows)), rows)
    layout, grouper = Layout(len(videos), 4, 1, False, strided), grouper_of(videos, size, share)
    order, following = (grouper.order(rng.permutation(len(videos)), layout) for _ in range(2))
    passes = np.array([list(map(len, by_rank)) for _, by_rank in steps_of(grouper, layout, order)])
    assert passes.sum() <= 1.03 * np.ceil(rows / size).sum()  # cutting blindly would add 20% or more
    assert passes.max(axis=1).sum() <= 1.05 * passes.mean(axis=1).sum()
    assert len(set(videos[order[:500]]) & set(videos[following[:500]])) < 25
    first, last = (rows[videos[part]].mean() for part in (order[:2000], order[-2000:]))
    assert first == pytest.approx(last, rel=0.1)  # videos with many rows do not come first


def test_an_order_that_is_not_shuffled_stays_so():
    videos = np.array([0, 1, 0, 1, 2, 2, 3, 3])
    assert list(grouper_of(videos, 2, 4).order(np.arange(8), Layout(8, 1, 1, False))) == [0, 2, 1, 3, 4, 5, 6, 7]


# The text of a row, with V for a video and I for an image, and its media. Rows of one letter have that part in common.
ROWS = [
    ("sVa", ["a"], [], "aa"),
    ("sVbb", ["a"], [], "aa"),
    ("tVa", ["a"], [], "bb"),  # another system prompt
    ("sqV", ["a"], [], "cc"),  # questions that come before their video
    ("srV", ["a"], [], "dd"),
    ("sVa", ["a#t=1,2"], [], "ee"),
    ("sVVa", ["a", "b"], [], "af"),
    ("sVVb", ["a", "b"], [], "af"),
    ("sVqVb", ["a", "b"], [], "ag"),
    ("sVVa", ["a", "c"], [], "ah"),
    ("sVIa", ["a"], ["x"], "ai"),
    ("sVIa", ["a"], ["y"], "aj"),
    ("sa", [], [], "kk"),
    ("sa", None, [], "ll"),
]


@pytest.mark.parametrize("form", ["tokens", "tags", "parts", "frames"])
def test_rows_share_a_key_only_as_far_as_their_text_and_media_are_equal(form):
    def row(text, videos, images, _):
        kinds = {"V": "video", "I": "image"}
        if form == "tokens":
            return {"input_ids": list(text.encode()), "videos": videos, "images": images}
        parts = [{"type": kinds.get(letter, "text"), "text": None if letter in kinds else letter} for letter in text]
        content = parts if form == "parts" else text.replace("V", "<video>").replace("I", "<image>")
        videos = videos and [[name, "last"] for name in videos] if form == "frames" else videos
        return {"messages": [{"role": "user", "content": content}], "videos": videos, "images": images}

    shuffle = np.random.default_rng(0).permutation(len(ROWS))
    dataset = datasets.Dataset.from_list([row(*given) for given in ROWS]).select(shuffle)
    tokens = {"video": ord("V"), "image": ord("I")}
    found = keys.keys_of(dataset, tokens)
    for at, numbers in enumerate((found.first_video, found.all_media)):
        expected = np.array([ROWS[index][3][at] for index in shuffle])
        np.testing.assert_array_equal(numbers[:, None] == numbers, expected[:, None] == expected)
    assert list(found.has_video) == [bool(ROWS[index][1]) for index in shuffle]
    sampled = keys.sampled_keys(dataset, tokens, 100)
    assert sorted(Counter(sampled.all_media).values()) == sorted(Counter(found.all_media[found.has_video]).values())


def test_the_setting_is_a_number_of_rows():
    values = [Settings.load({"group_by_video": value}, {}).group_by_video for value in ("8", 1, 0, False, None)]
    assert values == [8, None, None, None, None]
    for value in (True, 2.5, -2):
        with pytest.raises(SettingsError, match="group_by_video must be the most rows in a group"):
            Settings.load({"group_by_video": value}, {})
