"""What the model itself is given: each row's own pixels, at their true times."""

import numpy as np
import pytest
from PIL import Image
from support.clips import H264, encode, ffmpeg
from support.data import barcodes_in, numbers_in, turns, video_rows


def note_the_model_s_inputs(note):
    import transformers
    from support import spy

    original = transformers.Qwen3VLModel.forward

    def forward(model, *args, **kwargs):
        note(spy.tensors(kwargs))
        return original(model, *args, **kwargs)

    transformers.Qwen3VLModel.forward = forward


@pytest.mark.llamafactory
def test_kto_sees_each_row_s_video_in_all_four_forward_passes(lab):
    videos = [encode(lab.folder / f"{n}.mp4", indices=range(100 * n, 100 * n + 25 * (n + 1))) for n in range(2)]
    rows = [{**row, "label": bool(number)} for number, row in enumerate(video_rows(*videos))]
    rows[1]["messages"][1]["content"] += " and more"  # so that the KL sequences have other lengths
    lab.probe(note_the_model_s_inputs)
    run = lab.train(rows, stage="kto", per_device_train_batch_size=2, disable_shuffling=True)
    passes = [inputs for inputs in run.notes if numbers_in(inputs["input_ids"])]  # not those of the run's own check
    assert [numbers_in(inputs["input_ids"]) for inputs in passes] == [[0, 1], [1, 0]] * 2  # and the reference's
    for inputs in passes:
        assert [frames[0] for frames in barcodes_in(inputs)] == [0, 100]
        assert inputs["position_ids"].shape[1:] == inputs["input_ids"].shape


@pytest.mark.llamafactory
def test_internvl_rows_get_their_own_pixels(lab):
    ffmpeg(f"-f lavfi -i color=red:s=64x64:d=1 {H264}", video := lab.folder / "red.mp4")
    Image.new("RGB", (56, 56), "blue").save(image := lab.folder / "blue.png")
    media = [("<video>", [video], []), ("<image>", [], [image]), ("<video><image><video>", [video] * 2, [image])]
    rows = [
        {"messages": turns(tags, number), "videos": list(map(str, videos)), "images": list(map(str, images))}
        for number, (tags, videos, images) in enumerate(media)
    ]
    [batch] = lab.train(rows, per_device_train_batch_size=3, disable_shuffling=True, kind="internvl").batches()
    colours = "".join("rgb"[tile.mean(axis=(1, 2)).argmax()] for tile in batch["pixel_values"])
    assert colours == "rr" + "b" + "rrbrr"


@pytest.mark.stacks("old", "newest")
def test_qwen2_5_vl_gets_the_time_positions_that_it_was_published_with(lab):
    short = encode(lab.folder / "short.mp4", indices=range(100), size=(56, 56))
    long = encode(lab.folder / "long.mp4", indices=range(300), fps=10, size=(56, 56))
    limits = {"lf": {"video_fps": 4, "video_maxlen": 32}, "env": {"FPS": "4", "FPS_MAX_FRAMES": "32"}}
    run = lab.train(video_rows(short, long), kind="qwen25vl", **limits)
    for row, step_s, steps in ((0, 0.5, 8), (1, 1.875, 16)):
        batch = run.by_row()[row]
        ids, times = batch["input_ids"][0], batch["position_ids"][-3, 0]
        video = np.flatnonzero(ids == np.bincount(ids).argmax())
        assert np.unique(times[video] - times[video[0]]).tolist() == [int(step * step_s * 2) for step in range(steps)]
        assert batch["position_ids"][-3:, 0, video[-1] + 1].tolist() == [times[video[-1]] + 1] * 3


def test_columns_for_a_video_s_start_and_end_stop_the_run(lab, clip):
    rows = [{**row, "video_start": 8, "video_end": 10} for row in video_rows(clip)]
    run = lab.train(rows, ok=False)
    assert "has the columns 'video_start', 'video_end'" in run.log
    assert "#t=8,10" in run.log
    [[first, *_]] = barcodes_in(lab.train([{**rows[0], "videos": [f"{clip}#t=8,10"]}]).by_row()[0])
    assert first == 200
