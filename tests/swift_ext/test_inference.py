"""`swift infer` reads video as the model was trained, and gives each row one result."""

import json

import pytest
from support import archives, swift_inference
from support.clips import encode
from support.data import barcodes_in, text_rows, turns, video_row
from support.frames import save_frames
from support.lab import PLUGIN, once_per_framework
from support.swift_inference import UNSET, flags, infer, model_with_record
from support.tables import table_file

pytestmark = pytest.mark.swift
LIMITS = {"FPS": 2, "FPS_MAX_FRAMES": 4, "VIDEO_MIN_TOKEN_NUM": 4}
NO_TURN = {"messages": [{"role": "nobody", "content": "q"}]}


def short_clip(lab, name, first):
    return encode(lab.folder / name, indices=range(first, first + 40), fps=10, size=(192, 128))


def frames_seen(run):
    return [video for batch in run.notes if "video_grid_thw" in batch for video in barcodes_in(batch)]


@once_per_framework
def every_form(lab):
    plain, member, stored = (short_clip(lab, f"{first}.mp4", first) for first in (0, 100, 200))
    archive = archives.pack(lab.folder / "videos.zip", {"in/zip.mp4": member})
    frames = save_frames(lab.folder / "frames", range(300, 304))
    (broken := lab.folder / "broken.mp4").write_bytes(b"no video")
    rows = [
        {**NO_TURN, "videos": [str(plain)]},
        video_row(1, plain),
        video_row(2, broken),
        video_row(3, "in/zip.mp4"),
        {"messages": turns("<video><video>q", 4), "videos": [str(plain)]},
        video_row(5, f"{plain}#t=1,3"),
        video_row(6, "absent.mp4"),
        video_row(7, f"{frames}#fps=2"),
    ]
    listed = [{"messages": turns("<video>q", 8), "videos": [[str(frames / f"{at}.png") for at in (301, 302)]]}]
    as_bytes = [{"messages": turns("<video>q", 9), "videos": [{"bytes": stored.read_bytes(), "path": "own.mp4"}]}]
    files = [lab.rows_file(rows), lab.rows_file(listed, "listed"), table_file(lab, as_bytes, "bytes.parquet")]
    model = model_with_record(lab, LIMITS, video_archives=str(archive))
    lab.probe(swift_inference.note_prompts)
    return infer(lab, files, UNSET, **model, custom_register_path=PLUGIN, max_batch_size=2, metric="acc")


@pytest.mark.stacks("old")
def test_every_form_of_video_is_read_with_the_limits_of_training(every_form):
    run, results = every_form
    assert "Video is read as in training." in run.log
    assert frames_seen(run) == [
        [0, 13, 26, 39],
        [100, 113, 126, 139],
        [10, 16, 23, 29],
        [300, 301, 302, 303],
        [301, 302],
        [200, 213, 226, 239],
    ]
    assert [len(frames) for frames in results[8]["videos"]] == [2]
    assert results[9]["videos"] == ["<row 1 of bytes.parquet> own.mp4"]


@pytest.mark.stacks("old")
def test_each_row_has_one_result_and_a_bad_one_says_why(every_form):
    run, results = every_form
    assert [result["labels"] for result in results] == [None if at in (0, 4) else f"R{at}R" for at in range(10)]
    errors = {result["row"] - 1: result["error"] for result in results if "error" in result}
    assert list(errors) == [at for at, result in enumerate(results) if "error" in result] == [0, 2, 4, 6]
    for at, cause in {0: "nobody", 2: "broken.mp4", 4: "2 <video> tags", 6: "absent.mp4"}.items():
        assert cause in errors[at]
        assert (results[at]["response"], results[at]["file"][-10:]) == ("", "rows.jsonl")
    assert results[0]["videos"] is None
    assert "No answer for 4 rows" in run.log
    assert "trainfeed_row" not in json.dumps(results)


def test_what_the_user_sets_wins_and_a_prompt_is_fitted_to_the_limit_of_training(lab):
    clip, limit = short_clip(lab, "a.mp4", 0), 130
    trained = {**LIMITS, "VIDEO_MAX_PIXELS": 32**2 * 24, "VIDEO_MAX_TOKEN_NUM": 24, "max_length": limit}
    model = model_with_record(lab, {**trained, "FPS": 4}, fit_videos=True)
    wordy = {"messages": turns("<video>" + "q" * limit, 2), "videos": [f"{clip}#t=0,1"]}
    rows = lab.rows_file([video_row(0, f"{clip}#t=0,1"), video_row(1, clip), wordy])
    lab.probe(swift_inference.note_prompts)
    own = json.dumps({"fps_max_frames": 16, "video_max_pixels": 32**2 * 6})
    run, results = infer(lab, [rows], UNSET, **model, custom_register_path=PLUGIN, model_kwargs=own)
    assert "except: FPS_MAX_FRAMES is 16 (training: 4); VIDEO_MAX_PIXELS is 6144 (training: 24576)." in run.log
    short, long, unfit = run.notes
    assert short["video_grid_thw"].tolist() == unfit["video_grid_thw"].tolist() == [[2, 4, 6]]
    assert 2 < long["video_grid_thw"][0, 0] < 8
    assert limit - 22 < long["input_ids"].size <= limit < unfit["input_ids"].size
    assert not any("error" in result for result in results)


@pytest.mark.slow
def test_a_model_without_a_record_gets_our_reader(lab, clips):
    model, rows = model_with_record(lab, None), [lab.rows_file([video_row(0, f"{clips / 'vfr.mp4'}#t=4,")])]
    lab.probe(swift_inference.note_prompts)
    run, _ = infer(lab, rows, **model, custom_register_path=PLUGIN, streaming=True)
    assert "The model has no trainfeed_video.json" in run.log
    assert [(frames[0], frames[-1]) for frames in frames_seen(run)] == [(120, 149)]
    assert "[trainfeed]" not in infer(lab, [lab.rows_file(text_rows(1), "text")], **model)[0].log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("good", "env", "arguments", "results", "message"),
    [
        (0, {}, {}, 1, "No row could be answered"),
        (1, {"TRAINFEED_MAX_BAD_ROWS": "0"}, {}, 2, "1 row cannot be used, and max_bad_rows is 0"),
        (1, {}, {"strict": True}, 0, "Cannot read video 'absent.mp4'"),
    ],
)
def test_bad_rows_can_fail_the_command(lab, clip, good, env, arguments, results, message):
    rows = lab.rows_file([video_row(0, "absent.mp4"), *[video_row(1, clip)] * good])
    model = {**model_with_record(lab, LIMITS), "custom_register_path": PLUGIN}
    run, written = infer(lab, [rows], env, ok=False, **model, **arguments)
    assert message in run.log
    assert len(written) == results


@pytest.mark.slow
def test_the_stock_reader_can_be_kept(lab):
    clip = short_clip(lab, "a.mp4", 0)
    model = {**model_with_record(lab, LIMITS, video_sampling="fast"), "custom_register_path": PLUGIN}
    lab.probe(swift_inference.note_prompts)
    rows = lab.rows_file([video_row(0, clip), video_row(1, f"{clip}#t=1,3")])
    run, results = infer(lab, [rows], {**UNSET, "TRAINFEED_VIDEO_BACKEND": "stock"}, **model)
    assert frames_seen(run) == [[0, 13, 26, 39]]
    assert "video_backend is stock (training: auto)" in run.log
    assert results[1]["row"] == 2


@pytest.mark.slow
@pytest.mark.stacks("old")
@pytest.mark.parametrize("streaming", [False, True])
def test_streamed_answers_go_on_after_a_bad_row(lab, streaming):
    clip, model = short_clip(lab, "a.mp4", 0), {**model_with_record(lab, LIMITS), "custom_register_path": PLUGIN}
    lab.probe(swift_inference.note_prompts)
    rows = [{**NO_TURN, "videos": [str(clip)]}, video_row(1, "absent.mp4"), video_row(2, f"{clip}#t=1,3")]
    run, results = infer(lab, [lab.rows_file(rows[streaming:])], UNSET, **model, stream=True, streaming=streaming)
    assert frames_seen(run) == [[10, 16, 23, 29]]
    assert [result["labels"] for result in results] == [None, "R1R", "R2R"][streaming:]
    assert "absent.mp4" in results[-2]["error"] and not {"error", "trainfeed_row"} & results[-1].keys()
    assert streaming or [result.get("row") for result in results] == [1, 2, None]


@pytest.mark.slow
def test_a_sample_has_a_result_for_its_own_invalid_rows(lab):
    rows = [NO_TURN if number in (0, 2, 5) else row for number, row in enumerate(text_rows(6))]
    model = {**model_with_record(lab, LIMITS), "custom_register_path": PLUGIN}
    run, results = infer(lab, [f"{lab.rows_file(rows)}#2", lab.rows_file(rows[4:], "whole")], **model)
    assert [result.get("row") or result["labels"] for result in results] == [1, "R1R", 3, "R3R", "R4R", 2]
    assert "Invalid, and not drawn: 1 row." in run.log


@pytest.mark.slow
def test_two_ranks_give_each_row_one_result(lab, clip):
    rows = [video_row(0, clip), video_row(1, clip), {**NO_TURN, "videos": [str(clip)]}, video_row(3, "absent.mp4")]
    model = {**model_with_record(lab, LIMITS), "custom_register_path": PLUGIN, "device_map": "cpu"}
    run, results = infer(lab, [lab.rows_file(rows)], ranks=2, **model, ddp_backend="gloo")
    assert [result.get("row") for result in results] == [None, None, 3, 4]
    assert run.log.count("No answer for 2 rows") == 1


@pytest.mark.slow
@pytest.mark.stacks("old")
def test_the_held_out_rows_are_those_of_training_and_each_merge_has_the_record(lab, clip):
    rows = [video_row(number, clip) for number in range(8)]
    rows[1]["messages"] = turns("<video><video>q", 1)  # which stock would keep
    arguments = {"split_dataset_ratio": 0.5, "save_strategy": "epoch", "tuner_type": "lora"}
    trained = lab.train(rows, **arguments, model_kwargs=json.dumps({"fps": 0.5, "trainfeed_video_sampling": "fast"}))
    adapter = trained.output / f"checkpoint-{trained.checkpoints[-1]}"
    record = json.loads((adapter / "trainfeed_video.json").read_text())
    assert (record["limits"]["FPS"], record["settings"]["video_sampling"]) == (0.5, "fast")

    _, results = infer(lab, [], UNSET, adapters=adapter, load_data_args=True, merge_lora=True)
    held_out = [int(result["labels"][1]) for result in results if "error" not in result]
    assert sorted([*trained.trained(), *held_out]) == [0, *range(2, 8)]
    assert [result["row"] for result in results if "error" in result] == [2] * (2 in held_out)
    lab.run(["swift", "merge_lora", *flags(adapters=adapter, output_dir=lab.folder / "merged")])
    for merged in (adapter.with_name(f"{adapter.name}-merged"), lab.folder / "merged"):
        assert json.loads((merged / "trainfeed_video.json").read_text()) == record
