"""`trainfeed check` and `trainfeed prepare`."""

import json
import re
import shutil

import av
import numpy as np
import pytest
from support.clips import encode
from support.data import text_rows, turns, video_row, video_rows

LIMITS = {"lf": {"cutoff_len": 500, "video_maxlen": 8}, "swift": {"max_length": 500}}


def as_json(run):
    return json.loads(next(line for line in run.log.splitlines() if line.startswith('{"format_version"')))


@pytest.mark.every_stack
def test_check_lists_each_faulty_row_and_the_plan(lab, clip, clips):
    rows = video_rows(clip, lab.folder / "gone.mp4", clips / "empty.mp4", clips / "truncated_faststart.mp4", clip, clip)
    rows[4]["messages"] = turns("long " * 200 + "<video>", 4)
    run = lab.trainfeed("check", rows, "--json", "--ranks", "2", ok=False, kind="qwen25vl", **LIMITS)
    result = as_json(run)
    assert run.code == 1
    assert [row["row"] for row in result["rows"]] == [2, 3, 4, 5]
    assert "max_lost_frames" in result["rows"][2]["why"]
    assert (result["rows_in_files"], result["unusable_rows"]) == (6, 4)
    # ms-swift keeps a filler in each bad row's place.
    assert result["plan"]["steps_per_epoch"] == (3 if lab.is_swift else 1)
    assert result["video_seconds"]["max"] == 10
    assert 50 < result["tokens"]["min"] <= result["tokens"]["max"] <= 500


@pytest.mark.slow("swift")
def test_only_deep_finds_damage_inside_a_file(lab):
    video = encode(lab.folder / "damaged.mp4", indices=range(50))
    with av.open(video) as container:
        last = [packet for packet in container.demux(video=0) if packet.size][-1]
    with open(video, "r+b") as file:  # the packet keeps its length and type, so only a decoder can tell
        file.seek(last.pos + 6)
        file.write(bytes(last.size - 6))
    rows, every_frame = video_rows(video), {"FPS": "25", "FPS_MAX_FRAMES": "250"}
    arguments = {"env": every_frame, "lf": {"video_fps": 25, "video_maxlen": 250}}
    assert as_json(lab.trainfeed("check", rows, "--json", **arguments))["rows"] == []
    assert "damaged: row 1 of" in lab.trainfeed("check", rows, "--deep", **arguments).log


def test_check_needs_no_weights_and_passes_clean_rows(lab):
    bare = shutil.copytree(
        lab.model("text", lab.is_swift), lab.folder / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    gpu_only = {"deepspeed": "zero3", "bf16": True, "use_cpu": None, "per_device_train_batch_size": 4}
    run = lab.trainfeed(
        "check",
        text_rows(605),
        "--ranks",
        "16",
        lf={"model_name_or_path": str(bare)},
        swift={"model": str(bare)},
        **gpu_only,
    )
    assert "10 steps an epoch; the last has 29 samples" in run.log
    assert run.log.endswith("Every row can be used.\n")


def test_a_malformed_dataset_is_named(lab):
    (file := lab.rows_file(text_rows(2))).write_text('{"messages": [],}\n')
    run = lab.trainfeed("check", file, ok=False)
    assert run.code == 2
    assert f"Cannot read the dataset {str(file)!r}: line 1, column" in run.log


@pytest.mark.slow("swift")
def test_training_repeats_nothing_that_prepare_did(lab, clip):
    videos = [shutil.copy(clip, lab.folder / f"{number}.mp4") for number in range(4)]
    rows, plugin = lab.rows_file(video_rows(*videos)), {"video_cache_dir": str(lab.folder / "frames")}
    arguments = {"lf": {"video_maxlen": 8}, "swift": {"lazy_tokenize": False, "load_from_cache_file": True}}
    prepared = lab.trainfeed("prepare", rows, plugin=plugin, ranks=2, **arguments)
    assert "The frames need about" in prepared.log
    assert "2 videos decoded, 0 already cached" in prepared.log  # rank 0's half

    next(path for path in (lab.folder / "frames").rglob("*.entry") if path.stat().st_size > 100_000).unlink()
    assert "1 video decoded, 3 already cached" in lab.trainfeed("prepare", rows, plugin=plugin, **arguments).log

    warm = lab.train(rows, plugin, **arguments)
    assert [read["cache_hit"] for read in warm.lines("videos")] == [True] * 4
    assert not re.search(r"(Map|Running tokenizer).*examples/s", warm.log)
    cold = lab.train(rows, **arguments)
    np.testing.assert_array_equal(warm.batches()[0]["pixel_values_videos"], cold.batches()[0]["pixel_values_videos"])
    assert warm.losses == cold.losses


@pytest.mark.slow("swift")
def test_a_killed_map_worker_is_explained(lab, clip):
    rows = [video_row(number, clip) for number in range(5)] + [video_row(5, lab.folder / "fatal.mp4")]
    arguments = {
        "lf": {"preprocessing_num_workers": 2},
        "swift": {"dataset_num_proc": 2, "lazy_tokenize": False, "dataset_shuffle": False},
    }
    run = lab.train(rows, plant={"killed_by": "fatal.mp4"}, ok=False, **arguments)
    message = run.log.rpartition("DataError")[2]
    assert re.search(r"held 3 rows, from row 4 of .* to row 6 of .*fatal.mp4', using \d\.\d GiB", message)
    assert message.count("It held") == 1
    assert f"Lower {'dataset_num_proc' if lab.is_swift else 'preprocessing_num_workers'}" in message
