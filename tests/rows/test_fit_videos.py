"""`fit_videos`, in both frameworks' own runs."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from datasets import load_from_disk
from PIL import Image
from support.archives import pack
from support.clips import draw, encode
from support.data import as_pairs, barcodes_in, text_of, times_in, turns, video_row, video_rows, videos_in
from support.lab import once_per_framework

LIMIT, FPS, FRAMES = 256, 10, 300
FIT = {"fit_videos": True}
ALL_FRAMES = {"FPS_MAX_FRAMES": "768"}
QUICK = "-c:v libx264 -preset ultrafast -pix_fmt yuv420p -g 50"


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """Write the videos. Each long one lasts 30 s."""
    folder = tmp_path_factory.mktemp("fit")
    encode(folder / "long.mp4", QUICK, range(FRAMES), FPS)
    encode(folder / "short.mp4", QUICK, range(20), FPS)
    encode(folder / "large.mp4", QUICK, range(0, FRAMES, 5), 2, (576, 384))
    (folder / "frames").mkdir()
    for number in range(60):
        Image.fromarray(draw(number)).save(folder / "frames" / f"{number}.png")
    pack(folder / "videos.zip", {"packed.mp4": folder / "long.mp4"})
    return folder


def limited(lf=None, swift=None, env=None, **common):
    lf, swift = {"cutoff_len": LIMIT, **(lf or {})}, {"max_length": LIMIT, **(swift or {})}
    return {"lf": lf, "swift": swift, "env": {**ALL_FRAMES, **(env or {})}, **common}


def assert_spans(codes, first, last, step=1):
    """Assert that the frames are spread evenly from `first` to `last`, to the nearest frame."""
    assert np.abs(np.array(codes) - np.linspace(first, last, len(codes))).max() <= step
    assert (codes[0], codes[-1]) == (first, last)


def length(batch):
    """Return a batch's length without the padding, which LLaMA-Factory adds up to a multiple of 8."""
    return batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].size


def as_json(run):
    return json.loads(next(line for line in run.log.splitlines() if line.startswith('{"format_version"')))


@once_per_framework
def fitted(lab, media):
    """A prepared run with rows of every form that are too long, its `check`, and the same run without fitting."""
    long, short = media / "long.mp4", media / "short.mp4"
    rows = video_rows(long, short, media / "large.mp4", f"{long}#t=5,25", f"{media}/frames#fps=2", "packed.mp4")
    rows += [video_row(6, short, long), {**video_row(7, long), "messages": turns("<video>" + "q" * LIMIT, 7)}]
    rows = lab.rows_file(rows)
    plugin = {**FIT, "video_archives": str(media / "videos.zip"), "video_cache_dir": str(lab.folder / "cache")}
    arguments = limited(lf={"video_max_pixels": 576 * 384})

    lab.trainfeed("prepare", rows, plugin=plugin, **arguments)
    run = lab.train(rows, plugin, **arguments)
    checked = as_json(lab.trainfeed("check", rows, "--json", plugin=plugin, ok=False, **arguments))
    without = lab.train(rows, {**plugin, "fit_videos": False, "max_bad_rows": 8}, **arguments)  # on the same cache
    return SimpleNamespace(run=run, batches=run.by_row(), checked=checked, without=without)


def test_long_rows_train_within_256_tokens_and_keep_their_text(fitted):
    batches = fitted.batches
    assert sorted(batches) == list(range(7))
    for number in (0, 2, 3, 4, 5, 6):
        assert 200 < length(batches[number]) <= LIMIT
        assert re.search(r" q +assistant +R\dR", text_of(batches[number]["input_ids"]))


def test_fitted_videos_keep_their_spans_and_true_times(fitted):
    batches = fitted.batches
    for number, ends in {0: (0, 299), 2: (0, 295, 5), 3: (50, 249), 4: (0, 59), 5: (0, 299)}.items():
        assert_spans(*barcodes_in(batches[number]), *ends)
    for number in (0, 2):
        times, [codes] = times_in(batches[number]["input_ids"]), barcodes_in(batches[number])
        assert times[-1] > 27
        assert times == pytest.approx(np.reshape(codes, (-1, 2)).mean(axis=1) / FPS, abs=0.051)


def test_a_video_loses_frames_before_it_loses_size(fitted):
    batches = fitted.batches
    assert [video.shape for video in videos_in(batches[0])] == [(10, 128, 192, 3)]  # fewer, and no smaller
    [large] = videos_in(batches[2])
    assert len(large) >= 8
    assert large.shape[2] < 576
    assert [len(codes) for codes in barcodes_in(batches[6])] == [4, 10]  # the short one keeps its frames


def test_prepare_caches_the_fitted_frames_and_tokens(fitted):
    assert all(read["cache_hit"] for read in fitted.run.lines("videos"))
    assert "Running tokenizer" not in fitted.run.log


def test_the_ledger_says_how_each_row_was_fitted_or_why_it_could_not_be(fitted):
    run, batches, [large] = fitted.run, fitted.batches, videos_in(fitted.batches[2])
    ledger = {line["row"] - 1: line for line in run.lines("rows")}
    assert sorted(ledger) == [0, 2, 3, 4, 5, 6, 7]
    tokens = length(batches[0])
    before_and_after = (
        rf"1,\d\d\d tokens, and \w+ is 256. It now has {tokens}: 60 frames of 192x128 became 10 frames of"
    )
    assert re.search(before_and_after, ledger[0]["why"])
    assert f"became {len(large)} frames of {large.shape[2]}x{large.shape[1]}" in ledger[2]["why"]
    assert (ledger[7]["reason"], ledger[7]["bad"]) == ("fit_videos cannot make it fit", True)
    assert "with only 2 frames of 128x96 it still has" in ledger[7]["why"]
    assert run.lines("epochs")[0]["fitted"] == run.summary["epochs"]["totals"]["fitted"] == 6


def test_check_predicts_the_fits(fitted):
    run, batches, checked = fitted.run, fitted.batches, fitted.checked
    assert [(row["row"], row["action"], row["why"]) for row in checked["rows"]] == run.ledger("row", "action", "why")
    assert checked["tokens"]["max"] == max(map(length, batches.values()))


def test_without_fitting_the_long_rows_are_lost_and_the_setting_is_advised(lab, fitted):
    without, batches = fitted.without, fitted.batches
    assert list(without.by_row()) == [1]
    np.testing.assert_equal(without.by_row()[1], batches[1])
    advice = "TRAINFEED_FIT_VIDEOS=true" if lab.is_swift else "trainfeed: {fit_videos: true}"
    assert [advice in why for (why,) in without.ledger("why")] == [True] * 7
    assert advice in str([found for found in without.summary["findings"] if found["cause"] == "long_rows"])


@pytest.mark.stacks("newest")
def test_packs_hold_fitted_lists_of_frames_that_keep_their_times(lab, media):
    frames = [str(media / "frames" / f"{number}.png") for number in range(60)]
    rows = [{**video_row(number, ""), "videos": [video]} for number, video in enumerate([frames, frames[:2]] * 2)]
    arguments = limited(lf={"tokenized_path": str(lab.folder / "tokens")}, packing=True)
    if not lab.is_swift:  # it only tokenizes, and the next run loads that
        lab.trainfeed("prepare", rows, plugin=FIT, **arguments)
    run = lab.train(rows, FIT, plant={"no_flash_attention": lab.is_swift}, **arguments)
    assert (run.trained(), len(run.batches())) == (dict.fromkeys(range(4), 1), 3)
    batch = run.by_row()[0]
    [codes] = barcodes_in(batch)
    assert_spans(codes, 0, 59)
    assert times_in(batch["input_ids"]) == pytest.approx(np.reshape(codes, (-1, 2)).mean(axis=1) / 2, abs=0.051)
    assert run.ledger("row", "action") == [(1, "fitted"), (3, "fitted")]
    if not lab.is_swift:
        assert "is stale" in lab.trainfeed("check", rows, ok=False, **arguments).log


def test_both_halves_of_a_pair_get_the_frames_that_the_longer_leaves_room_for(lab, media):
    rows = as_pairs(lab.framework, video_rows(media / "long.mp4"))
    answer = "no" * 30
    rows[0].update(
        {"rejected_response": answer} if lab.is_swift else {"rejected": turns("", 0)[1] | {"content": answer}}
    )
    run = lab.train(rows, FIT, action="rlhf", **limited({"stage": "dpo"}, {"rlhf_type": "dpo"}))
    [batch] = run.batches()
    chosen, rejected = barcodes_in(batch)
    assert chosen == rejected
    assert_spans(chosen, 0, 299)
    assert batch["input_ids"].shape[1] <= LIMIT
    assert answer in text_of(batch["input_ids"][1])
    [(why,)] = run.ledger("why")
    assert why.count("became") == 1


@pytest.mark.llamafactory
def test_kto_leaves_room_for_the_answer_that_it_borrows(lab, media):
    rows = [{**row, "label": True} for row in video_rows(*[media / "long.mp4"] * 4)]
    rows[0]["messages"][1]["content"] += "a" * 60
    rows[2] = {"messages": turns("q", 2), "videos": [], "label": False}
    rows[2]["messages"][1]["content"] += "b" * 215
    tokens = lab.folder / "tokens"  # LLaMA-Factory 0.9.5 cannot train Qwen3-VL by KTO
    lab.trainfeed("prepare", rows, plugin=FIT, **limited({"stage": "kto", "tokenized_path": str(tokens)}))
    samples = load_from_disk(tokens)["train"]
    assert max(len(sample[name]) for sample in samples for name in ("input_ids", "kl_input_ids")) <= LIMIT
    assert "a" * 60 in text_of(samples[1]["kl_input_ids"])
    assert times_in(samples[1]["input_ids"]) == times_in(samples[0]["input_ids"])
    assert times_in(samples[3]["kl_input_ids"]) == times_in(samples[3]["input_ids"])
    notes = json.loads((tokens / "trainfeed_tokens.json").read_text())["notes"]
    assert [(note["row"], note["action"]) for note in notes] == [
        (0, "fitted"),
        (1, "fitted"),
        (3, "cut"),
        (3, "fitted"),
    ]


@pytest.mark.stacks("old")
@pytest.mark.parametrize("packing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stream_is_fitted_and_qwen_2_5_is_told_the_new_rate(lab, media, packing):
    def note_rates(note):
        from transformers import Trainer

        step = Trainer.training_step

        def noting(self, model, inputs, *args, **kwargs):
            note([float(seconds) for seconds in inputs["second_per_grid_ts"]])
            return step(self, model, inputs, *args, **kwargs)

        Trainer.training_step = noting

    lab.probe(note_rates)
    arguments = limited(kind="qwen25vl", streaming=True, dataloader_num_workers=1, max_steps=2, packing=packing)
    plant = {"no_flash_attention": lab.is_swift and packing}
    run = lab.train(video_rows(*[media / "long.mp4"] * 2), FIT, plant=plant, **arguments)
    assert run.trained() == {0: 1, 1: 1}
    for batch, [seconds] in zip(run.batches(), run.notes, strict=True):
        assert 200 < batch["input_ids"].size <= LIMIT + 8 * packing
        assert seconds * batch["video_grid_thw"][0, 0] == pytest.approx(30, rel=0.01)
    assert {action for (action,) in run.ledger("action")} == {"fitted"}


@pytest.mark.slow
@pytest.mark.swift
@pytest.mark.parametrize("strategy", ["delete", "right", "left"])
def test_ms_swift_s_own_least_frame_size_gives_way_under_each_strategy(lab, media, strategy):
    arguments = limited(swift={"truncation_strategy": strategy}, env={"VIDEO_MIN_TOKEN_NUM": "128"})
    [batch] = lab.train(video_rows(media / "long.mp4"), FIT, **arguments).batches()
    assert 200 < batch["input_ids"].size <= LIMIT
    assert times_in(batch["input_ids"])[-1] > 27


def test_a_family_that_it_does_not_support_is_refused(lab):
    run = lab.train([{"messages": turns("q", 0)}], FIT, ok=False)
    because = "it supports only the Qwen-VL templates, and this run's template is qwen"
    assert f"fit_videos cannot apply, because {because}" in run.log


@pytest.mark.slow
def test_a_loop_that_it_does_not_support_is_refused_by_check_too(lab, media):
    arguments = limited(
        {"stage": "ppo", "reward_model": "none", "reward_model_type": "full"},
        {"rlhf_type": "grpo", "attn_impl": "sdpa"},
    )
    run = lab.trainfeed("check", video_rows(media / "long.mp4"), plugin=FIT, ok=False, **arguments)
    assert re.search("fit_videos cannot apply, because (PPO has a training loop|rlhf_type grpo generates)", run.log)
