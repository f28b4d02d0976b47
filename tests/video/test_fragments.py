"""Tests what may follow a `#`, and the arithmetic of a span."""

import itertools
import math
from fractions import Fraction as F

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainfeed.video.convert import Picture
from trainfeed.video.frame_plan import cheapest_nearby, plan_runs
from trainfeed.video.index import Index, in_display_order
from trainfeed.video.segments import cut
from trainfeed.video.sources.fragments import Fragment, Span, parse, split

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.mark.parametrize(
    ("text", "start", "end", "fps"),
    [
        ("t=2,6", 2, 6, None),
        ("t=2", 2, None, None),
        ("t=2.,", 2, None, None),
        ("t=,6.25", 0, F(25, 4), None),
        ("t=npt:1:02:03.5,2:00:00", F(7447, 2), 7200, None),
        ("t=02:03,2:04", 123, 124, None),
        ("t=1e-05, .5", F(1, 10**5), F(1, 2), None),
        ("t=0%3A10%2C20", 10, 20, None),
        ("fps=30000/1001&t=1,2", 1, 2, F(30000, 1001)),
    ],
)
def test_each_way_to_write_a_span(text, start, end, fps):
    assert split(f"a#b.mp4#{text}") == ("a#b.mp4", text)
    assert parse(text) == Fragment(Span(start, end), fps)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "neither a start nor an end") for text in ("t=", "t=,")),
        *((text, "not after its start") for text in ("t=6,2", "t=2,2", "t=,0")),
        *((f"t={time}", "not a time") for time in ("-1,2", "2-6", "2s", "1,2,3", "0:75", "nan", "None,3", "9" * 5000)),
        *((f"fps={rate}", "not a rate") for rate in ("0", "", "-3", "3/0", "inf", "1000000")),
        *((text, "neither t nor fps") for text in ("T=2,6", "start=2", "2,6", "t=1&xywh=0,0,9,9")),
        ("t=1&t=2", "t twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_fragment_says_what_is_wrong(text, cause):
    assert split(f"a.mp4#{text}") == ("a.mp4", text)
    with pytest.raises(ValueError, match=f"is malformed: .*{cause}.*write it as #t=2,6"):
        parse(text)


@pytest.mark.parametrize("name", ["a.mp4", "clips/#shorts cat.mp4", "part #2.mp4", "a#1/b.mp4", "http://h/a.mp4#id=7"])
def test_other_names_have_no_fragment(name):
    assert split(name) == (name, "")


def index_of(lengths, tick, gop=5):
    """Index frames of `lengths` ticks. In each GOP, each second and third frame are stored in swapped order."""
    ticks = np.cumsum([0, *lengths[:-1]])
    order = np.arange(len(ticks))
    for at in range(1, len(order) - 1, gop):
        order[[at, at + 1]] = order[[at + 1, at]]
    keys = np.arange(0, len(ticks), gop)
    packets = in_display_order(ticks[order] + 77, keys, keys, np.empty(0, np.int64))
    times, duration = ticks.astype(float) * tick.numerator / tick.denominator, sum(lengths) * tick
    return Index(times, duration, len(ticks) / duration, Picture(2, 2), "h264", packets)


lengths = st.lists(st.integers(3000, 9000), min_size=1, max_size=60)
ticks = st.sampled_from([F(1, 90000), F(1, 15360), F(1001, 30000), F(1, 1000)])
shares = st.fractions(0, 1, max_denominator=200)


@seeded
@given(lengths, ticks, st.data())
def test_a_span_between_frames_is_indexed_as_a_file_of_those_frames(lengths, tick, data):
    whole = index_of(lengths, tick)
    first = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(first + 1, len(whole)))
    printed = ",".join(f"{float(sum(lengths[:edge]) * tick):.6f}" for edge in (first, stop))
    part, alone = cut(whole, parse(f"t={printed}").span), index_of(lengths[first:stop], tick)
    assert part.first == first
    assert part.index.timestamps.tolist() == alone.timestamps.tolist()
    assert abs(part.index.duration - alone.duration) <= F(1, 1000)
    assert part.index.duration * part.index.fps == stop - first


@seeded
@given(st.sampled_from([F(25), F(30000, 1001), F(1, 2)]), st.integers(1, 300), shares, shares)
def test_at_a_constant_rate_the_rate_stays_and_the_length_is_exact(fps, count, start, more):
    whole = index_of([1] * count, 1 / fps)
    start = start * whole.duration * F(199, 200)
    end = start + (more + F(1, 100)) * whole.duration
    part = cut(whole, Span(start, end))
    inside = range(math.ceil(start * fps), min(math.ceil(end * fps), count)) or [math.floor(start * fps)]
    assert (part.first, len(part.index)) == (inside[0], len(inside))
    assert (part.index.fps, part.index.duration) == (fps, len(inside) / fps)
    assert part.index.positions(np.arange(len(inside))) == list(range(len(inside)))


@seeded
@given(lengths, ticks, st.sets(shares, max_size=4))
def test_spans_that_meet_share_no_frame_and_lose_none_and_fast_stays_inside(lengths, tick, marks):
    whole = index_of(lengths, tick)
    edges = sorted({F(0), whole.duration, *(mark * whole.duration for mark in marks)})
    seen = []
    for start, end in itertools.pairwise(edges):
        part = cut(whole, Span(start, end))
        assert part.index.duration > 0
        if part.times_in_whole[0] < float(start) - 1e-6:  # no frame begins in it
            assert (len(part.index), part.first) == (1, seen[-1])
            continue
        seen += range(part.first, part.first + len(part.index))
        moved = cheapest_nearby(part.index.packets, np.arange(0, len(part.index), 7))
        assert moved.min() >= 0 and moved.max() < len(part.index)
        runs = plan_runs(whole.packets, moved + part.first)
        assert runs[0].start > part.first - 5 and runs[-1].stop <= part.first + len(part.index) + 1
    assert seen == list(range(len(whole)))


def test_a_picture_that_is_held_does_not_stretch_a_span():
    slides = index_of([1, 1, 1, 60, 1], F(1))
    assert cut(slides, Span(F(1), F(6))).index.duration == 5
    part = cut(slides, Span(F(10), F(14)))
    assert (part.first, len(part.index), part.index.duration) == (3, 1, 4)
