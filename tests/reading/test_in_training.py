"""Video through both frameworks, judged by the pixels and tokens that reach the model."""

from pathlib import Path

import numpy as np
import pytest
from support.clips import H264, PATCHES, encode, read_blocks
from support.data import barcodes_in, times_in, turns, video_row, video_rows, videos_in
from support.lab import TRANSFORMERS

from trainfeed.demo.inputs import make_video

FOOTAGE = Path(__file__).parents[3] / "shared" / "footage"
FEW_FRAMES = {"lf": {"video_maxlen": 8}}


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """Real footage where it lies beside the checkout, and always a generated scene."""
    return [
        make_video(tmp_path_factory.mktemp("scene") / "scene.mp4", 3, (360, 640), preset="veryfast"),
        *sorted(FOOTAGE.glob("*.mp4")),
    ]


@pytest.mark.every_stack
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        pytest.param("qwen3vl", 1, marks=pytest.mark.stacks("old", "newest")),
        pytest.param("qwen25vl", 2, marks=pytest.mark.stacks("oldest")),
    ],
)
def test_ordinary_video_gives_stock_tokens_through_our_reader(lab, footage, kind, ranks):
    videos = footage + footage[:1] * (len(footage) % ranks)  # so that stock loses no row
    arguments = {
        "kind": kind,
        "env": {"VIDEO_MAX_TOKEN_NUM": "64"},
        "freeze_vit" if lab.is_swift else "freeze_vision_tower": True,
    }
    ours, stock = (lab.train(video_rows(*videos), plugin, ranks, **arguments, **FEW_FRAMES) for plugin in (True, None))
    assert sorted((read["video"], read["backend"]) for read in ours.lines("videos")) == sorted(
        (str(v), "pyav") for v in videos
    )
    assert ours.by_row().keys() == stock.by_row().keys() == set(range(len(videos)))
    for row, batch in ours.by_row().items():
        theirs = stock.by_row()[row]
        assert {n: (v.shape, v.dtype) for n, v in batch.items()} == {n: (v.shape, v.dtype) for n, v in theirs.items()}
        np.testing.assert_array_equal(batch["input_ids"], theirs["input_ids"])
        if kind == "qwen3vl" and row == 0:  # the footage is BT.709, which LLaMA-Factory converts wrongly
            assert np.abs(videos_in(batch)[0] - videos_in(theirs)[0]).mean() <= 0.5


def check_clip(batch, about):
    (codes,), (pixels,) = barcodes_in(batch), videos_in(batch)
    shown = about["frames"]
    positions = [shown.index(code) for code in codes]
    assert positions == sorted(positions)
    distinct = sorted(set(positions))
    is_a_moment = about["times"][-1] < 1 and distinct == [0]  # LLaMA-Factory's rule then asks for one frame
    assert is_a_moment or (positions[0], positions[-1]) == (0, len(shown) - 1)
    assert np.abs(distinct - np.linspace(0, len(shown) - 1, len(distinct))).max() <= 1
    true_times = np.array(about["times"])[positions].reshape(-1, 2).mean(axis=1)
    np.testing.assert_allclose(times_in(batch["input_ids"]), true_times, atol=0.051)
    if "monochrome" not in about["what"] and "GIF" not in about["what"]:
        assert np.abs(read_blocks(pixels[0])[3] - PATCHES).max() < 8


def test_every_awkward_clip_trains_right_or_is_named(lab, clips, truth):
    names = list(truth)
    run = lab.train(
        video_rows(*(clips / name for name in names)), {"max_bad_rows": 5, "max_lost_frames": 0.2}, **FEW_FRAMES
    )
    batches = {names[row]: batch for row, batch in run.by_row().items()}
    by_status = {
        status: {n for n in names if truth[n]["status"] == status} for status in ("ok", "damaged", "unreadable")
    }
    by_status["damaged"].remove("truncated_faststart.mp4")  # it has lost more than max_lost_frames
    by_status["unreadable"].add("truncated_faststart.mp4")
    assert batches.keys() == by_status["ok"] | by_status["damaged"]
    for name in sorted(by_status["ok"]):
        try:
            check_clip(batches[name], truth[name])
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"{name}: {barcodes_in(batches[name])}") from error
    noted = {(names[row - 1], action, Path(video).name) for row, action, video in run.ledger("row", "action", "video")}
    skipped = {(name, "skipped" if lab.is_swift else "dropped", name) for name in by_status["unreadable"]}
    assert skipped <= noted
    assert ("zeroed_middle.mp4", "damaged", "zeroed_middle.mp4") in noted
    assert {name for name, _, _ in noted - skipped} <= by_status["damaged"]
    assert not [word for word in ("smart_nframes", "Traceback", "torchvision as default") if word in run.log]


@pytest.mark.swift
def test_clips_that_break_decord_all_train_quietly(lab, clips):
    long = encode(lab.folder / "long.mp4", f"{H264} -preset ultrafast", [n % 500 for n in range(10_300)], size=(96, 64))
    videos = [long, *sorted(clips.glob("half_fps_*")), *sorted(clips.glob("trimmed_decord_*"))]
    run = lab.train(video_rows(*videos), env={"FORCE_QWENVL_VIDEO_READER": "decord", "FPS_MAX_FRAMES": "16"})
    assert run.trained() == dict.fromkeys(range(6), 1)
    assert not run.lines("rows")
    assert not [
        word for word in ("EOF", "smart_nframes", "Traceback", "torchvision", "decord error") if word in run.log
    ]


@pytest.mark.llamafactory
def test_stock_faults_on_cut_and_headerless_clips(lab, clips, clip):
    cut = lab.train(video_rows(clip, clips / "cut_copy.mp4", clip, clip), None, ok=None, disable_shuffling=True)
    assert len(cut.batches()) < 4
    (batch,) = lab.train(video_rows(clips / "vp9.webm"), None, **FEW_FRAMES).batches()
    assert barcodes_in(batch) == [list(range(8))]


@pytest.mark.every_stack
def test_each_of_several_videos_gets_its_own_frames_and_times(lab, clip):
    short, slow = encode(lab.folder / "short.mp4", indices=range(50)), encode(lab.folder / "slow.mp4", fps=10)
    in_two_turns = {
        "messages": [*turns("<video>q", 9)[:1], {"role": "assistant", "content": "a"}, *turns("<video>q", 3)]
    }
    groups = [(clip, short), (short, clip), (clip, slow), (short, clip)]
    rows = [video_row(number, *videos) for number, videos in enumerate(groups)]
    rows[3].update(in_two_turns)
    alone = [video_row(number, video) for number, video in enumerate((clip, short, slow), 4)]
    batches = lab.train(rows + alone, **FEW_FRAMES).by_row()
    own = {video: batches[number] for number, video in enumerate((clip, short, slow), 4)}
    for number, videos in enumerate(groups):
        assert barcodes_in(batches[number]) == [barcodes_in(own[video])[0] for video in videos]
        assert times_in(batches[number]["input_ids"]) == [
            time for video in videos for time in times_in(own[video]["input_ids"])
        ]
    if not lab.is_swift and TRANSFORMERS >= (5, 0):
        (stock,) = lab.train(rows[2:3], None, **FEW_FRAMES).batches()
        assert times_in(stock["input_ids"]) == times_in(own[clip]["input_ids"]) * 2


def test_fast_sampling_moves_to_key_frames_and_reports_their_times(lab, clip):
    arguments = {"lf": {"video_maxlen": 4}, "env": {"FPS_MAX_FRAMES": "4"}, "swift": {"load_from_cache_file": True}}
    (exact,), (fast,) = (
        lab.train(video_rows(clip), {"video_sampling": how}, **arguments).batches() for how in ("exact", "fast")
    )
    assert barcodes_in(exact) == [[0, 83, 166, 249]]
    (codes,) = barcodes_in(fast)
    assert len(set(codes)) == 4
    assert all(code % 50 == 0 for code in codes[:3])
    assert times_in(fast["input_ids"]) == pytest.approx(np.reshape(codes, (2, 2)).mean(axis=1) / 25, abs=0.051)


def test_lists_of_frames_give_stock_tokens(lab):
    from PIL import Image
    from support.clips import draw

    frames = [str(lab.folder / f"{number}.png") for number in range(4)]
    for number, path in enumerate(frames):
        Image.fromarray(draw(number)).save(path)
    rows = [{**video_row(0, ""), "videos": [frames]}]
    (ours,), (stock,) = (lab.train(rows, plugin).batches() for plugin in (True, None))
    assert barcodes_in(ours) == [[0, 1, 2, 3]]
    for name in ("input_ids", "pixel_values_videos"):
        np.testing.assert_array_equal(ours[name], stock[name])


@pytest.mark.llamafactory
def test_a_stale_tokenized_path_is_refused(lab, clip, clips):
    rows, arguments = (
        video_rows(clip, clips / "empty.mp4"),
        {"tokenized_path": str(lab.folder / "tokens"), **FEW_FRAMES},
    )
    first, second = lab.train(rows, **arguments), lab.train(rows, **arguments)
    assert "Loaded tokenized dataset" in second.log
    assert second.ledger("row", "action") == first.ledger("row", "action") == [(2, "dropped")]
    assert (
        "is stale: the video reader was exact" in lab.train(rows, {"video_sampling": "fast"}, ok=False, **arguments).log
    )
