"""Compares the page of `trainfeed show` with the batches that training gets."""

import contextlib
import re
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.clips import FPS, SIZE, draw, encode, read_barcode
from support.data import as_pairs, text_of, text_rows, times_in, turns, video_row, video_rows, videos_in
from support.frames import save_frames
from support.lab import once_per_framework
from support.servers import Server
from support.shown import read_page, show

MARKUP = '</pre><script>alert("x")</script><img src=x onerror=alert(1)> &amp; {{ 7*7 }}'
EIGHT_FRAMES = {"lf": {"video_maxlen": 8}}  # the lab sets ms-swift's


def special(lab, name):
    return (151643 if lab.is_swift else 256) + {"image": 12, "video": 13}[name]


def tokens_of(lab, batch, at=0):
    kept = batch["attention_mask"][at] != 0
    ids, labels = batch["input_ids"][at][kept], batch["labels"][at][kept]
    media = {kind: int((ids == special(lab, kind)).sum()) for kind in ("video", "image")}
    answer = int((labels != -100).sum())
    prompt = len(ids) - answer - sum(media.values())
    return {**{kind: tokens for kind, tokens in media.items() if tokens}, "prompt": prompt, "answer": answer}


def videos_of(section):
    return [medium for medium in section.all("medium") if medium.text.strip().startswith("Video")]


def assert_frames_are_the_batchs(section, batch):
    trained = videos_in(batch)[: len(videos_of(section))]
    for video, frames in zip(videos_of(section), trained, strict=True):
        np.testing.assert_array_equal(video.pictures, frames.round())
        assert video.captions(r"frame (\d+)") == [read_barcode(frame) for frame in frames]


@once_per_framework
def four_rows(lab, clip):
    """The page and the trained batches of four rows: a video, two videos, markup, and an image with a video."""
    short = encode(lab.folder / "<b onclick=x>short.mp4", indices=range(63), size=(200, 120))
    Image.fromarray(draw(77)).save(picture := lab.folder / "picture.png")
    rows = [
        video_row(0, clip),
        video_row(1, short, f"{clip}#t=2,4"),
        {"messages": turns(MARKUP, 2), "videos": []},
        {"messages": [*turns("<image>first", 3), *turns("<video>second", 3)], "videos": [str(clip)]},
    ]
    file = lab.rows_file([{"images": [str(picture)] if row is rows[3] else [], **row} for row in rows])
    batches = lab.train(file, **EIGHT_FRAMES).by_row()
    page = show(lab, file, "--rows", "1-4", **EIGHT_FRAMES)
    return SimpleNamespace(page=page, sections=page.all("section"), batches=batches, file=file, short=short)


@pytest.mark.every_stack
def test_the_page_has_the_frames_times_and_tokens_of_the_batch(lab, four_rows):
    sections, batches, file = four_rows.sections, four_rows.batches, four_rows.file
    assert [len(videos_of(section)) for section in sections] == [1, 2, 0, 1]
    for number, section in enumerate(sections):
        batch = batches[number]
        assert section.texts("h2") == [f"Row {number + 1} of {str(file)!r}"]
        assert section.tokens == tokens_of(lab, batch)
        assert re.sub(r"<\|im_end\|>|\s", "", "".join(section.texts("mark"))) == text_of(batch["labels"]).replace(
            " ", ""
        )
        if number != 2:
            assert_frames_are_the_batchs(section, batch)
            stamps = times_in(batch["input_ids"])
            assert section.captions(r"timestamp in the prompt: ([\d.]+) s") == list(np.repeat(stamps, 2))
            true = np.reshape(section.captions(r"^([\d.]+) s"), (-1, 2))
            np.testing.assert_allclose(true.mean(axis=1), stamps, atol=0.051)
    assert read_barcode(sections[3].pictures[-1]) == 77
    assert not sections[2].pictures


@pytest.mark.every_stack
def test_each_frame_has_its_number_in_the_file_and_its_time_in_the_segment(four_rows):
    [whole], (_, segment) = map(videos_of, four_rows.sections[:2])
    assert whole.captions(r"^([\d.]+) s") == [frame / FPS for frame in whole.captions(r"frame (\d+)")]
    assert segment.captions(r"^([\d.]+) s") == [(frame - 50) / FPS for frame in segment.captions(r"frame (\d+)")]
    assert "a segment that starts at 2.00 s of 10.00 s" in segment.text


@pytest.mark.every_stack
def test_the_page_compares_the_source_with_the_model_s_input_and_names_the_limit(lab, four_rows):
    sections = four_rows.sections
    [whole], (_, segment) = map(videos_of, sections[:2])
    source, model = (row.texts("td") for row in whole.all("tr")[1:])
    height, width = whole.pictures[0].shape[:2]
    assert source == [f"{SIZE[0]} x {SIZE[1]}", "250", "25 fps", "10.00 s", ""]
    assert model == [f"{width} x {height}", "8", "0.8 fps", "10.00 s", str(sections[0].tokens["video"])]
    limited, by_rate = ("FPS_MAX_FRAMES=8", "FPS=2") if lab.is_swift else ("video_maxlen: 8", "video_fps: 2")
    assert whole.texts("limit")[0] == f"Frames: limited by {limited}. {by_rate} would take 20."
    assert segment.texts("limit")[0] == f"Frames: set by {by_rate}."


@pytest.mark.every_stack
def test_markup_in_prompts_and_paths_stays_text(four_rows):
    assert MARKUP in four_rows.sections[2].texts("pre")[0]
    assert str(four_rows.short) in four_rows.sections[1].text
    assert_nothing_is_active(four_rows.page)


def assert_nothing_is_active(page):
    assert not page.all("script")
    assert not any(name.startswith("on") for element in page.all() for name in element.attributes)
    assert all(image.attributes["src"].startswith("data:image/") for image in page.all("img"))


@pytest.mark.slow("swift")
def test_without_rows_it_shows_three_lengths_and_the_first_of_each_fault(lab, clip, clips):
    gone = lab.folder / "<img src=x onerror=alert(1)>.mp4"
    rows = video_rows(clip, gone, gone, clips / "empty.mp4", *[clip] * 5)
    for at, words in {0: 3, 4: 200, 5: 1, 6: 5, 7: 2, 8: 4}.items():
        rows[at]["messages"] = turns("word " * words + "<video>", at)
    rows[1]["messages"] = turns(f"<video>{MARKUP}", 1)
    arguments = {"lf": {"cutoff_len": 500, "video_maxlen": 8}, "swift": {"max_length": 500}, "ok": None}
    output = lab.folder / "untouched"
    page = show(lab, rows, *(["--output_dir", output] if lab.is_swift else [f"output_dir={output}"]), **arguments)
    sections = {int(section.texts("h2")[0].split()[1]): section for section in page.all("section")}

    why = {number: section.texts("verdict")[0].rpartition(" · ")[2] for number, section in sections.items()}
    assert why == {
        6: "the shortest",
        1: "a middle one",
        7: "the longest",
        2: "the first of 2 such rows",
        4: "the only such row",
        5: "the only such row",
    }
    checked = lab.trainfeed("check", rows, **arguments).log
    for number in (2, 4, 5):
        action, _, rest = sections[number].texts("finding")[0].partition(": ")
        assert re.search(
            rf"^  {action}: row {number} of .*: {re.escape(rest)}( \[1 more row])?$", checked, re.MULTILINE
        )
        assert not sections[number].all("sequence")
    assert MARKUP in sections[2].text
    assert_nothing_is_active(page)
    assert not output.exists()


@pytest.mark.slow("swift")
def test_both_halves_of_a_pair_are_shown_and_their_video_once(lab, clip):
    rows = as_pairs(lab.framework, video_rows(clip))
    arguments = {"lf": {"stage": "dpo", "video_maxlen": 8}, "swift": {"rlhf_type": "dpo"}}
    run = lab.train(rows, action="rlhf", **arguments)
    [batch], [step] = run.batches(), run.lines("steps")
    [section] = show(lab, rows, "--rows", "1", **arguments).all("section")
    assert f"the model computes {step['computed_tokens']} of its {step['tokens']} tokens" in section.text
    chosen, rejected = section.all("sequence")
    assert [chosen.tokens, rejected.tokens] == [tokens_of(lab, batch, 0), tokens_of(lab, batch, 1)]
    assert (chosen.texts("h3")[0].split()[0], rejected.texts("h3")[0].split()[0]) == ("Chosen", "Rejected")
    assert rejected.texts("mark")[0].startswith("no")
    assert len(videos_of(section)) == 1
    assert_frames_are_the_batchs(section, batch)


@pytest.mark.slow
def test_a_fitted_row_is_shown_as_training_gets_it(lab, clip):
    arguments = {"plugin": {"fit_videos": True}, "lf": {"cutoff_len": 170}, "swift": {"max_length": 170}}
    [batch] = lab.train(video_rows(clip), **arguments).batches()
    [section] = show(lab, video_rows(clip), "--rows", "1", **arguments).all("section")
    assert section.texts("verdict") == ["trained; fitted: over the length limit"]
    assert section.tokens == tokens_of(lab, batch)
    assert_frames_are_the_batchs(section, batch)
    setting = (
        "max_length by TRAINFEED_FIT_VIDEOS=true" if lab.is_swift else "cutoff_len by trainfeed: {fit_videos: true}"
    )
    assert setting in section.texts("limit")[0]


def watch_reads(note):
    from trainfeed.reading.reader import RunVideo

    opened = RunVideo.__init__

    def spy(video, reader, source, *args):
        note(source)
        opened(video, reader, source, *args)

    RunVideo.__init__ = spy


def test_only_the_rows_asked_for_are_encoded_and_packing_changes_none(lab, clip):
    other = shutil.copy(clip, lab.folder / "other.mp4")
    first, second = lab.rows_file(video_rows(other, clip, other), "a"), lab.rows_file(video_rows(clip, other), "b")
    datasets = {"lf": {"dataset": "a,b", "video_maxlen": 8}, "swift": {"dataset": [str(first), str(second)]}}
    alone = show(lab, first, "--rows", "a.jsonl:2,b.jsonl:1", **datasets)
    assert alone.texts("h2") == [f"Row 2 of {str(first)!r}", f"Row 1 of {str(second)!r}"]

    datasets["swift"]["attn_impl"] = "flash_attn"
    lab.probe(watch_reads)
    run = lab.trainfeed("show", first, "--rows", "a.jsonl:2,b.jsonl:1", packing=True, **datasets)
    packed = read_page(lab.folder / "show.html")
    assert set(run.notes) == {str(clip)}
    assert "Training packs rows together" in packed.text
    assert packed.texts("section") == alone.texts("section")


@pytest.mark.slow
@pytest.mark.swift
@pytest.mark.parametrize(
    ("variables", "frames", "size"),
    [
        ({"FPS": "0.1"}, "raised by FPS_MIN_FRAMES=4", "within VIDEO_MAX_TOKEN_NUM=768"),
        ({"VIDEO_MIN_TOKEN_NUM": "32"}, "limited by", "raised by VIDEO_MIN_TOKEN_NUM=32"),
        ({"VIDEO_MAX_TOKEN_NUM": "2"}, "limited by", "set by VIDEO_MIN_TOKEN_NUM=4, which overrules VIDEO_MAX_TOKEN"),
        ({"VIDEO_MIN_TOKEN_NUM": "4", "MODEL_SEQ_LEN": "40"}, "limited by", "limited by MODEL_SEQ_LEN=40"),
    ],
)
def test_the_variable_that_limits_a_video_is_named(lab, clip, variables, frames, size):
    def read_as_at_import(note):
        import os

        from qwen_vl_utils import vision_process

        vision_process.MODEL_SEQ_LEN = int(os.environ.get("MODEL_SEQ_LEN", vision_process.MODEL_SEQ_LEN))

    lab.probe(read_as_at_import)
    limits = show(lab, video_rows(clip), "--rows", "1", env=variables).texts("limit")
    assert limits[0].startswith(f"Frames: {frames}")
    assert limits[1].startswith(f"Size: {size}")


@pytest.mark.slow
@pytest.mark.llamafactory
@pytest.mark.parametrize(
    ("arguments", "frames", "size"),
    [
        (
            {"video_fps": 50, "video_min_pixels": 98304, "video_max_pixels": 98304},
            "all that it has",
            "raised by video_min_pixels: 98304.",
        ),
        (
            {"video_max_pixels": 1536, "video_fps": 1, "kind": "qwen25vl"},
            "set by video_fps: 1",
            "at 48 x 32. The model's processor decides",
        ),
    ],
)
def test_the_argument_that_limits_a_video_is_named(lab, clip, arguments, frames, size):
    limits = show(lab, video_rows(f"{clip}#t=0,1"), "--rows", "1", **arguments).texts("limit")
    assert limits[0].startswith(f"Frames: {frames}")
    assert size in limits[1]


def forget_qwens_layout(note):
    from trainfeed.commands.show import media

    media._CUTS_PATCHES = ()


def test_frames_in_an_unknown_layout_come_from_the_reader_and_the_page_says_so(lab, clip):
    lab.probe(forget_qwens_layout)
    smaller = {"env": {"VIDEO_MAX_PIXELS": "8192"}, "lf": {"video_maxlen": 8, "video_max_pixels": 8192}}
    [video] = show(lab, video_rows(clip), "--rows", "1", **smaller).all("medium")
    setting = "VIDEO_MAX_PIXELS=8192 (VIDEO_MAX_TOKEN_NUM=8)" if lab.is_swift else "video_max_pixels: 8192"
    assert video.texts("limit")[1] == f"Size: limited by {setting}."
    assert "These frames come from the reader, not from the batch" in video.text
    assert [read_barcode(picture) for picture in video.pictures] == video.captions(r"frame (\d+)")
    assert len(video.pictures) == 8


@pytest.mark.slow
def test_sources_of_every_kind_and_no_secret(lab, clip):
    folder = save_frames(lab.folder / "frames", range(12))
    with zipfile.ZipFile(archive := lab.folder / "videos.zip", "w") as members:
        members.write(clip, "inside/clip.mp4")
    with contextlib.closing(Server()) as server:
        server.files["/clip.mp4"], address = clip.read_bytes(), f"{server.url}/clip.mp4"
        signed = f"{address}?X-Amz-Signature=SECRET"
        rows = video_rows(f"{folder}#fps=3", "inside/clip.mp4", signed, f"{address}.gone?token=SECRET")
        rows[2]["messages"] = turns(f"<video>Is it {signed} ?x=1", 2)
        page = show(lab, rows, "--rows", "1-4", plugin={"video_archives": str(archive)}, **EIGHT_FRAMES)
    sections = page.all("section")
    for section in sections[:3]:
        assert [read_barcode(picture) for picture in section.pictures] == section.captions(r"frame (\d+)")
        assert len(section.pictures) == 8
    assert sections[0].all("tr")[1].texts("td")[1:4] == ["12", "3 fps", "4.00 s"]
    assert "unreadable video" in sections[3].texts("verdict")[0]
    assert "?... ?x=1" in sections[2].texts("pre")[0]
    assert "SECRET" not in (lab.folder / "show.html").read_text()


@pytest.mark.slow
def test_a_huge_row_gives_a_small_page_that_says_what_it_leaves_out(lab, clip):
    rows = [video_row(0, clip), video_row(1, *[f"{clip}#t=0,0.2"] * 20)]
    rows[0]["messages"] = turns("<video>" + "<&> " * 20_000, 0)
    every_frame = {"env": {"FPS": "25", "FPS_MAX_FRAMES": "250"}, "swift": {"max_length": 100_000}}
    page = show(
        lab, rows, "--rows", "1,2", lf={"video_fps": 25, "video_maxlen": 250, "cutoff_len": 100_000}, **every_frame
    )
    long, many = page.all("section")
    assert "32 of its 250 frames are shown" in long.text
    assert [read_barcode(picture) for picture in long.pictures] == long.captions(r"frame (\d+)")
    assert long.captions(r"frame (\d+)")[-1] == 249
    assert re.search(r"more like these.*7\d,\d+ characters left out.*R0R", long.texts("pre")[0], re.DOTALL)
    assert long.tokens["prompt"] > 80_000
    assert "Only the first 16 of its 20" in many.text
    assert (lab.folder / "show.html").stat().st_size < 1_000_000


@pytest.mark.slow
@pytest.mark.every_stack
def test_a_model_that_is_told_a_rate_and_a_list_of_frames(lab, clip):
    folder = save_frames(lab.folder / "frames", range(3))
    listed = [{**video_row(0, clip), "videos": [[str(folder / f"{at}.png") for at in range(3)]]}]
    arguments = {"kind": "qwen25vl", **EIGHT_FRAMES}
    [batch] = lab.train(video_rows(clip), **arguments).batches()
    [section] = show(lab, video_rows(clip), "--rows", "1", **arguments).all("section")
    assert section.tokens == tokens_of(lab, batch)
    assert [read_barcode(picture) for picture in section.pictures] == section.captions(r"frame (\d+)")
    assert "is told that its frames are 1.25 s apart" in section.text

    [video] = show(lab, listed, "--rows", "1", **arguments).all("medium")
    assert "a list of 3 pictures" in video.text
    assert [read_barcode(picture) for picture in video.pictures] == [0, 1, 2, 2]


@pytest.mark.slow
def test_rows_that_are_not_trained_say_why(lab):
    arguments = {
        "lf": {"val_size": 1, "max_samples": 3},
        "swift": {"split_dataset_ratio": 0.34, "eval_strategy": "epoch"},
    }
    file = lab.rows_file(text_rows(5))
    arguments["swift"]["dataset"] = f"{file}#3"
    trained = lab.train(file, **arguments).trained()
    verdicts = show(lab, file, "--rows", "1-5", **arguments).texts("verdict")
    assert [at for at, verdict in enumerate(verdicts) if verdict == "trained"] == sorted(trained)
    assert sorted(verdict.split()[0] for verdict in verdicts) == ["held", "left", "left", "trained", "trained"]

    run = lab.trainfeed("show", file, "--rows", "6", ok=False)
    assert run.code == 2
    assert f"There is no row 6 in {str(file)!r} (5 rows)." in run.log


@pytest.mark.slow
def test_a_stream_and_a_cut_row(lab):
    rows = [{"messages": turns("q" * 300, 0)}]
    arguments = {"streaming": True, "max_steps": 1, "dataloader_num_workers": 1, "lf": {"cutoff_len": 100}}
    arguments["swift"] = {"max_length": 100, "truncation_strategy": "left"}
    [batch] = lab.train(rows, **arguments).batches()
    [section] = show(lab, rows, **arguments).all("section")
    assert section.texts("verdict")[0].startswith("trained; cut: over the length limit")
    assert section.tokens["answer"] == (batch["labels"] != -100).sum()
    assert sum(section.tokens.values()) == 100


@pytest.mark.slow
def test_kto_and_reward_models(lab, clip):
    rows = [{**row, "label": bool(at % 2)} for at, row in enumerate(video_rows(*[clip] * 4))]
    arguments = {"lf": {"stage": "kto", "video_maxlen": 8}, "swift": {"rlhf_type": "kto"}}
    sections = show(lab, rows, "--rows", "1,2", per_device_train_batch_size=2, **arguments).all("section")
    assert [section.texts("h3")[-1].split()[0] for section in sections] == ["Undesirable", "Desirable"]
    assert [section.texts("mark")[0][:3] for section in sections] == ["R0R", "R1R"]
    assert [read_barcode(picture) for picture in sections[0].pictures] == sections[0].captions(r"frame (\d+)")

    page = show(lab, as_pairs(lab.framework, text_rows(1)), lf={"stage": "rm"}, swift={"rlhf_type": "rm"})
    assert [list(sequence.tokens) for sequence in page.all("sequence")] == [["text"], ["text"]]
    assert not any(sequence.all("mark") for sequence in page.all("sequence"))


@pytest.mark.slow
@pytest.mark.llamafactory
def test_pretraining_and_stored_packs(lab):
    page = show(lab, [{"text": "abc" * 50}], lf={"stage": "pt", "cutoff_len": 32})
    assert page.texts("mark")[-1].startswith("abc" * 50)

    arguments = {"packing": True, "cutoff_len": 256, "tokenized_path": str(lab.folder / "tokens")}
    [batch] = lab.train(text_rows(3), **arguments).batches()
    [section] = show(lab, text_rows(3), "--rows", "2", **arguments).all("section")
    assert "in a pack with 2 other rows" in section.text
    assert section.tokens == tokens_of(lab, batch)


def tiny_llava(folder, text_model):
    """Save a tiny LLaVA model. Its processor gives full frames, cropped to a square, and not patches."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, bos_token="<|endoftext|>")
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaNextVideoConfig(
        vision_config={**small, "model_type": "clip_vision_model", "image_size": 64, "patch_size": 16},
        text_config={**small, "model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    transformers.LlavaNextVideoForConditionalGeneration(config).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}
    transformers.LlavaNextVideoProcessor(
        video_processor=transformers.LlavaNextVideoVideoProcessor(**sizes),
        image_processor=transformers.LlavaNextImageProcessor(**sizes),
        tokenizer=tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.swift
def test_a_model_whose_batch_has_whole_frames(lab):
    rows = video_rows(encode(lab.folder / "square.mp4", indices=range(50), size=(128, 128)))
    model = tiny_llava(lab.folder / "llava", lab.model("text", False))
    arguments = {"model": model, "model_type": "llava_next_video_hf", "template": "llava_next_video_hf"}
    [video] = show(lab, rows, env={"NUM_FRAMES": "4"}, **arguments).all("medium")
    assert [read_barcode(picture) for picture in video.pictures] == video.captions(r"frame (\d+)") == [0, 16, 32, 49]
    assert video.all("tr")[2].text.startswith("Model64 x 64")
    assert "NUM_FRAMES=4" in video.texts("limit")[0]
