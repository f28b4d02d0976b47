"""Seeded properties of the frame plans, the save plan, the packer and the loader budget."""

import itertools
import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamafactory_ext.pretraining import Packer
from trainfeed import machine
from trainfeed.schedule.layout import Layout
from trainfeed.schedule.plan import Plan
from trainfeed.schedule.provenance import ROW
from trainfeed.schedule.tuning import Budget, choose
from trainfeed.video.index import in_display_order
from trainfeed.video.plan import cheapest_nearby, plan_runs, spread

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
GIB = 2**30


@st.composite
def streams(draw):
    """Closed GOPs, whose frames after the key frame are stored in any order."""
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


@seeded
@given(st.integers(1, 200), st.sampled_from([0.1, 0.25, 0.5, 1, 1.5, 2]), st.integers(1, 5))
def test_epoch_saves_are_the_first_steps_at_or_past_each_multiple(steps, every, epochs):
    plan = Plan(Layout(steps, 1, 1, False), steps, 1, 1, 1, epochs, save_every_epochs=every)
    marks = (math.ceil(Fraction(str(every)) * steps * n) for n in itertools.count(1))
    expected = sorted(set(itertools.takewhile(lambda step: step <= steps * epochs, marks)))
    assert list(plan.saves()) == expected == [n for n in range(1, steps * epochs + 1) if plan.is_epoch_multiple(n)]


def test_the_plan_says_when_save_total_limit_removes_epoch_saves():
    plan = Plan(Layout(10, 1, 1, False), 10, 1, 1, 1, 4.5, save_strategy="epoch", save_total_limit=2)
    assert plan.describe()[-3:-1] == ["45 steps in all, to epoch 4.5", "5 saves, at step 10, 20, 30, 40, 45"]
    assert plan.describe()[-1].startswith("save_total_limit 2 will remove 3 epoch saves, up to step 30")


@seeded
@given(st.lists(st.integers(2, 40), min_size=1, max_size=30), st.integers(3, 20), st.integers(1, 9), st.booleans())
def test_packing_loses_no_token_whatever_the_batch_size(lengths, size, batch, adds_bos):
    tokens = itertools.count()
    documents = [{"input_ids": list(itertools.islice(tokens, length)), ROW: row} for row, length in enumerate(lengths)]
    tokenizer = SimpleNamespace(add_bos_token=adds_bos, bos_token_id=-1)
    processor = SimpleNamespace(tokenizer=tokenizer, data_args=SimpleNamespace(cutoff_len=size))
    packer = Packer(processor, len(documents))
    blocks = [block for at in range(0, len(documents), batch) for block in packer.pack(documents[at : at + batch])]
    assert blocks == Packer(processor, len(documents)).pack(documents)
    assert [token for block in blocks for token in block["input_ids"][adds_bos:]] == list(range(sum(lengths)))
    assert all(2 <= len(block["input_ids"]) <= size for block in blocks)
    assert all(len(block["input_ids"]) == size for block in blocks[:-2])


def test_the_loader_fits_the_cores_memory_and_shared_memory():
    roomy = Budget(14, 200 * GIB, 100 * GIB)
    assert choose(roomy, 50 << 20, 64, None, None) == (13, 5)
    assert choose(roomy, 50 << 20, 8, 2, None) == (2, 4)
    assert choose(Budget(14, 8 * GIB, 100 * GIB), 200 << 20, 1, None, None)[0] < 4
    assert choose(Budget(14, 200 * GIB, 64 << 20), 50 << 20, 1, None, None)[0] == 0


def test_container_limits_count(tmp_path, monkeypatch):
    (group := tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (group / "cpu.max").write_text("max 100000")
    for name, text in {
        "cpu.max": "50000 100000",
        "memory.max": "9000",
        "memory.current": "5000",
        "memory.stat": "inactive_file 1000",
    }.items():
        (group.parent / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.cores(), machine.free_memory()) == (1, 5000)
