"""`check`, `prepare` and the run say the same of each row."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.clips import encode
from support.data import text_rows, turns, video_row
from support.lab import once_per_framework

SAME = ("row", "action", "reason", "why", "bad", "media", "fault")


def as_json(run):
    return json.loads(next(line for line in run.log.splitlines() if line.startswith('{"format_version"')))


def picture(path):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    return path


def image_row(number, image):
    return {"messages": turns("<image>q", number), "images": [str(image)]}


def frames_row(number, *frames):
    return {"messages": turns("<video>q", number), "videos": [list(map(str, frames))]}


def both(*files):
    return {"lf": {"dataset": ",".join(file.stem for file in files)}, "swift": {"dataset": list(map(str, files))}}


@once_per_framework
def flawed(lab, clips):
    """`check`, a run and `prepare` on twelve rows, most of which have a flaw."""
    folder = lab.folder / "data"
    good, short = picture(folder / "good.png"), encode(folder / "short.mp4", indices=range(25))
    (folder / "half.png").write_bytes(good.read_bytes()[:5000])
    (folder / "page.png").write_text("<html>")
    rows = [
        image_row(0, good),
        image_row(1, "pics/late.png"),  # its name is also valid base64
        image_row(2, folder / "half.png"),
        image_row(3, folder / "page.png"),
        video_row(4, short),
        video_row(5, clips / "html_error.mp4"),
        video_row(6, "gone.mp4"),
        {**video_row(7, short, short), "messages": turns("<video>q", 7)},
        {"messages": turns("<video>q", 8)},
        {"messages": turns("q", 9)},
    ]
    frames = [frames_row(10, good, good), frames_row(11, good, folder / "lost.png")]
    file = lab.rows_file(rows)
    arguments = {**both(file, lab.rows_file(frames, "frames")), "env": {"ROOT_IMAGE_DIR": str(folder)}}
    # ms-swift adds the tag that a second video lacks.
    usable = {0, 4, 9, 10, 7} if lab.is_swift else {0, 4, 9, 10}

    checked = as_json(lab.trainfeed("check", file, "--json", ok=False, **arguments))
    run = lab.train(file, {"max_bad_rows": 8}, per_device_train_batch_size=4, **arguments)
    prepared = lab.trainfeed("prepare", file, plugin={"video_cache_dir": str(lab.folder / "cache")}, **arguments).log
    return SimpleNamespace(checked=checked, run=run, prepared=prepared, usable=usable, file=file, folder=folder)


def test_check_predicts_the_ledger(lab, flawed):
    checked, run, usable = flawed.checked, flawed.run, flawed.usable
    assert f"{12 - len(usable)} rows cannot be used, and max_bad_rows is 1" in checked["stop"]
    # ms-swift opens a row's media only when it trains, so its plan still holds the bad ones.
    media = "4 rows with images, 6 rows with video" if lab.is_swift else "1 row with images, 2 rows with video"
    assert media in checked["plan"]["text"]
    assert run.trained() == dict.fromkeys(usable, 1)
    verdicts = {(line["file"], *map(line.get, SAME)) for line in run.lines("rows")}
    assert verdicts == {(line["file"], *map(line.get, SAME)) for line in checked["rows"]}


def test_the_ledger_names_each_row_s_file_and_cause(lab, flawed, clips):
    run, file, folder, usable = flawed.run, flawed.file, flawed.folder, flawed.usable
    lost = {line["row"] - 1 + (0 if line["file"] == str(file) else 10): line for line in run.lines("rows")}
    assert set(lost) == set(range(12)) - usable
    assert {
        number: (line["reason"], line["media"], line["fault"]) for number, line in lost.items() if "media" in line
    } == {
        1: ("unreadable image", "pics/late.png", "absent"),
        2: ("unreadable image", str(folder / "half.png"), "file"),
        3: ("unreadable image", str(folder / "page.png"), "file"),
        5: ("unreadable video", str(clips / "html_error.mp4"), "file"),
        6: ("unreadable video", "gone.mp4", "absent"),
        11: ("unreadable image", str(folder / "lost.png"), "absent"),
    }
    assert lost[8]["why"] == "invalid: it has 1 <video> tag and 0 videos"
    for number, name in ((1, "pics/late.png"), (6, "gone.mp4")):
        assert f"looked for at '{folder.parent / name}' and at '{folder / name}'" in lost[number]["why"]
        assert f"Set {'ROOT_IMAGE_DIR' if lab.is_swift else 'media_dir'}" in lost[number]["why"]


def test_prepare_names_the_same_rows_as_check(flawed):
    checked, prepared, lost = flawed.checked, flawed.prepared, 12 - len(flawed.usable)
    assert [prepared.count(f"{line['action']}: {line['text']}") for line in checked["rows"]] == [1] * lost
    assert checked["stop"] in prepared
    assert re.search(r"The cache holds \d+\.\d [kM]B\.", prepared)


@pytest.mark.llamafactory
def test_the_token_cache_follows_an_image_that_arrives_and_one_that_goes_bad(lab):
    folder = lab.folder / "data"
    images = [picture(folder / "good.png"), picture(folder / "fragile.png"), "late.png"]
    rows = lab.rows_file([image_row(number, image) for number, image in enumerate(images)])
    arguments = {"kind": "qwen25vl", "per_device_train_batch_size": 3}
    lab.trainfeed("prepare", rows, **arguments)
    picture(folder / "late.png")
    assert lab.train(rows, **arguments).trained() == {0: 1, 1: 1, 2: 1}
    images[1].unlink()
    run = lab.train(rows, **arguments)
    assert run.trained() == {0: 1, 2: 1}
    assert run.ledger("row", "action", "media") == [(2, "skipped", str(images[1]))]


def note_what_is_built(note):
    import transformers

    for owner, name in ((transformers.PreTrainedModel, "post_init"), (transformers.Trainer, "__init__")):
        stock = getattr(owner, name)

        def noting(self, *args, original=stock, name=name, **kwargs):
            note(name)
            return original(self, *args, **kwargs)

        setattr(owner, name, noting)


def test_too_many_bad_rows_stop_the_run_as_soon_as_it_knows(lab):
    rows = text_rows(4)
    rows[1]["messages"][0]["content"] = rows[2]["messages"][0]["content"] = None
    lab.probe(note_what_is_built)
    run = lab.train(rows, ok=False)
    assert "2 rows cannot be used, and max_bad_rows is 1" in run.log
    assert run.ledger("row", "reason") == [(2, "invalid"), (3, "invalid")]
    # ms-swift loads its model before it opens the data.
    assert set(run.notes) == ({"post_init"} if lab.is_swift else set())


def test_a_column_of_paths_that_nothing_reads_is_named(lab):
    rows = [{"messages": turns(text, 0), "video_path": "a.mp4"} for text in ("<video>q", "q")]
    checked = as_json(lab.trainfeed("check", rows, "--json", kind="qwen25vl", ok=False))
    [row] = checked["rows"]
    assert (row["row"], row["bad"]) == (1, True)
    assert "1 <video> tag and 0 videos. Nothing reads the column 'video_path'" in row["why"]
    plan = "\n".join(checked["plan"]["text"])
    assert re.search(
        r"no row has video, images or audio\nNothing reads the column 'video_path' of '.*rows.jsonl'", plan
    )
    trained = "\n".join(lab.train(rows, kind="qwen25vl").summary["plan"]["text"])
    assert "no row has video, images or audio\nNothing reads the column 'video_path'" in trained


@pytest.mark.llamafactory
@pytest.mark.parametrize("streaming", [False, True])
def test_a_template_that_fails_every_row_ends_the_run_with_the_cause(lab, streaming):
    rows = [video_row(number, "a.mp4") for number in range(3)]
    stream = {"streaming": True, "max_steps": 1, "dataloader_num_workers": 1} if streaming else {}
    run = lab.train(rows, kind="text", ok=False, **stream)
    assert "This model does not support video input" in run.log.rpartition("DataError")[2]
