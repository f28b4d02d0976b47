"""Tests seeded properties of the frame plans."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainfeed.video.frame_plan import cheapest_nearby, plan_runs, spread
from trainfeed.video.index import in_display_order

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@st.composite
def streams(draw):
    """Draw closed GOPs, whose frames after the key frame are stored in any order."""
    pts, keys = [], []
    for length in draw(st.lists(st.integers(1, 30), min_size=1, max_size=8)):
        keys.append(len(pts))
        pts += [len(pts), *draw(st.permutations(range(len(pts) + 1, len(pts) + length)))]
    return in_display_order(np.array(pts), np.array(keys), np.array(keys), np.array([], int))


@seeded
@given(streams(), st.integers(1, 40))
def test_runs_cover_the_wanted_frames_and_no_other_gop(packets, count):
    frames = spread(len(packets.pts), count)
    runs = plan_runs(packets, frames)
    assert sorted(frame for run in runs for frame in run.wanted.values()) == sorted(set(frames))
    for run in runs:
        assert run.start in packets.keys
        assert set(run.wanted) <= set(packets.pts[run.start : run.stop])
        assert packets.pts[run.stop - 1] in run.wanted
        assert not any(run.start < key < run.stop for key in packets.keys)


@seeded
@given(streams(), st.integers(1, 40))
def test_fast_frames_keep_count_and_order_and_take_a_key_frame_where_there_is_one(packets, count):
    frames = np.unique(spread(len(packets.pts), count))
    moved = cheapest_nearby(packets, frames)
    assert len(moved) == len(frames)
    assert (np.diff(moved) > 0).all()
    owner = np.abs(np.arange(frames[-1] + 1)[:, None] - frames).argmin(axis=1)
    for at, frame in enumerate(moved):
        assert owner[frame] == at
        assert (frame in packets.keys) == any(owner[key] == at for key in packets.keys if key <= frames[-1])
