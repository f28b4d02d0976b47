"""Tests the search behind `fit_videos`, with a token count of the same form as Qwen3-VL's."""

import random

import pytest

from trainfeed.rows import video_names
from trainfeed.rows.fit_videos import ENOUGH_FRAMES, Cell, Limit, VideoShape, fits_for
from trainfeed.rows.row_errors import CannotFitError

CELL = Cell(2, 32)


def tokens_of(shapes, text):
    return text + sum(shape.frames // 2 * (8 + shape.height * shape.width // 32**2) for shape in shapes)


def fitted(shapes, text, limit, tries=None):
    def applied(fits):
        return [fit or shape for fit, shape in zip(fits, shapes, strict=True)]

    def tokens_with(fits):
        if tries is not None:
            tries.append(fits)
        return tokens_of(applied(fits), text)

    return applied(fits_for(shapes, tokens_of(shapes, text), CELL, Limit("max_length", limit), tokens_with))


def test_any_row_comes_under_the_limit_with_nothing_to_spare_or_is_refused_with_cause():
    rng, tries, rows = random.Random(0), [], 0
    for _ in range(3000):
        sizes = [(32 * rng.randint(1, 24), 32 * rng.randint(1, 40)) for _ in range(rng.choice([1, 1, 2, 5]))]
        shapes = [VideoShape(2 * rng.choice([1, 3, rng.randint(1, 384)]), *size) for size in sizes]
        text, limit = rng.randint(5, 300), rng.choice([256, 1024, 8192])
        if tokens_of(shapes, text) <= limit:
            continue
        try:
            after, rows = fitted(shapes, text, limit, tries), rows + 1
        except CannotFitError:
            assert text + len(shapes) * (8 + 16) > limit
            continue
        pairs = list(zip(shapes, after, strict=True))
        assert tokens_of(after, text) <= limit
        for old, new in pairs:
            assert all(0 < now <= then for now, then in zip(new, old, strict=True))
            assert new.frames % 2 == new.height % 32 == new.width % 32 == 0
            skew = abs(new.height * old.width - new.width * old.height) / max(old.height, old.width)
            assert skew <= 16 or min(new.height, new.width) == 32
        if any(old[1:] != new[1:] for old, new in pairs):  # only once fewer frames were not enough
            assert tokens_of([old._replace(frames=min(old.frames, ENOUGH_FRAMES)) for old in shapes], text) > limit
        more = [new._replace(frames=min(new.frames + 2, old.frames)) for old, new in pairs]
        assert more == after or tokens_of(more, text) > limit
    assert rows > 1500
    assert len(tries) / rows < 7  # each one encodes the row


def test_the_longest_video_gives_way_first():
    short, long = VideoShape(10, 64, 64), VideoShape(200, 64, 64)
    assert fitted([short, long], 16, 256) == [short, VideoShape(30, 64, 64)]


def test_a_row_that_cannot_fit_says_how_far_it_got():
    with pytest.raises(CannotFitError, match="2 frames of 128x64 it still has 316 tokens, and max_length is 256"):
        fitted([VideoShape(60, 352, 640)], 300, 256)


@pytest.mark.parametrize("video", ["a:b.mp4#t=1,2", "s3://bucket/a.mp4", ["1.png", "2.png"]])
def test_a_name_carries_its_fit(video):
    fit = VideoShape(8, 64, 96)
    assert video_names.split_fit(video_names.with_fit(video, fit)) == (video, fit)
    assert video_names.split_fit(video_names.with_fit(video, None)) == (video, None)


def test_frames_that_are_encoded_as_text_stay_text_and_those_in_the_row_are_refused():
    fit = VideoShape(8, 64, 96)
    text = video_names.with_fit(video_names.frames_as_text(["1.png", "2.png"]), fit)
    assert isinstance(text, str)
    assert video_names.split_fit(video_names.restore_frames(text)) == (["1.png", "2.png"], fit)
    with pytest.raises(CannotFitError, match="stored in the row"):
        video_names.with_fit([{"bytes": b"png"}], fit)
