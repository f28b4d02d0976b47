"""In LLaMA-Factory, each family is asked with the token ids, positions and pixels that it was trained on."""

import re
import shutil
from pathlib import Path

import pytest
from support import conformance, engines
from support.conformance import LIMITS, rows_unlike_training
from support.data import video_rows
from support.families import FAMILIES
from support.lab import TESTS
from support.readback import Patch
from support.run import json_lines
from support.tables import table_file

from trainfeed.inference.record import FILE

pytestmark = pytest.mark.llamafactory
TWO_TOKENS = {"max_new_tokens": 2, "do_sample": False}
AS_TRAINED = "[trainfeed] Video is read as in training."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def media(folder):
    return conformance.make_every_form(folder)


def train(lab, kind, folder, media, settings, **arguments):
    engines.use_side_packages(lab, "jieba", "rouge-chinese")
    lab.probe(conformance.read_back_pixels)
    arguments = {**LIMITS["lf"], "video_max_pixels": 9000, "finetuning_type": "lora", **arguments}
    settings = {"video_archives": str(folder / "*.zip"), "share_prefix": False, **settings}  # to read each row back
    return lab.train(conformance.make_rows(media), settings, kind=kind, per_device_train_batch_size=8, **arguments)


def predict(lab, kind, media, plugin=True, **arguments):
    arguments.update(do_train=False, do_predict=True, predict_with_generate=True, dataset=None, eval_dataset="rows")
    arguments = {"cutoff_len": None, "finetuning_type": "lora", "per_device_eval_batch_size": 3, **arguments}
    run = lab.train(conformance.make_rows(media), plugin, kind=kind, **TWO_TOKENS, **arguments)
    labels = [line["label"] for line in json_lines(run.output / "generated_predictions.jsonl")]
    assert [re.search(r"R(\d)R", label)[1] for label in labels] == list(map(str, range(len(media))))
    return run


def model_config(lab, kind, **arguments):
    config = {"model_name_or_path": str(lab.model(kind, False)), "template": FAMILIES[kind].lf_template}
    return lab.write({**config, "infer_dtype": "float32", **arguments})


def chat(lab, kind, media, plugin=True, **arguments):
    config = model_config(lab, kind, trainfeed=plugin, **TWO_TOKENS, **arguments)
    return lab.run(["python", TESTS / "support" / "chatting.py", config, lab.rows_file(conformance.make_rows(media))])


def merge_and_move(lab, kind, adapter):
    """Export with no `trainfeed` key, as the stock examples do."""
    export = lab.folder / "merged"
    config = model_config(lab, kind, adapter_name_or_path=str(adapter), export_dir=str(export))
    lab.run(["llamafactory-cli", "export", config])
    return shutil.move(export, lab.folder / "moved")


def every_family():
    kinds = [kind for kind, family in FAMILIES.items() if family.lf_template]
    return [pytest.param(kind, marks=[] if kind == "qwen3vl" else [pytest.mark.slow]) for kind in kinds]


@pytest.mark.parametrize("kind", every_family())
def test_a_checkpoint_and_its_moved_export_are_asked_as_they_were_trained(lab, folder, media, kind):
    trained = train(lab, kind, folder, media, {"video_sampling": "fast"}, save_strategy="epoch")
    checkpoint = trained.output / "checkpoint-1"
    assert (checkpoint / FILE).read_text() == (trained.output / FILE).read_text()
    model = {"adapter_name_or_path": str(trained.output)}
    if not kind.startswith("omni"):  # stock exports only their thinker, which it cannot load again
        model = {"model_name_or_path": str(merge_and_move(lab, kind, trained.output))}
    for run in (predict(lab, kind, media, **model), chat(lab, kind, media, adapter_name_or_path=str(checkpoint))):
        assert rows_unlike_training(trained, run, media) == []
        assert AS_TRAINED in run.log


@pytest.mark.slow
def test_what_the_user_sets_wins_and_a_model_without_the_file_gets_the_defaults(lab, folder, media):
    trained = train(lab, "qwen3vl", folder, media, {})
    adapter = {"adapter_name_or_path": str(trained.output)}
    streamed = predict(lab, "qwen3vl", media, streaming=True, max_steps=1, **adapter)
    assert rows_unlike_training(trained, streamed, media) == []

    fast = chat(lab, "qwen3vl", media, {"video_sampling": "fast"}, **adapter)
    assert 4 in rows_unlike_training(trained, fast, media)  # the longest
    assert "except: video_sampling is fast (training: exact)." in fast.log
    fewer = predict(lab, "qwen3vl", media, video_maxlen=6, **adapter)
    assert 4 in rows_unlike_training(trained, fewer, media) and "video_maxlen is 6 (training: 8)" in fewer.log

    (trained.output / FILE).unlink()
    bare = chat(lab, "qwen3vl", media[:4], **adapter)
    assert f"The model has no {FILE}" in bare.log and 0 in rows_unlike_training(trained, bare, media[:4])


@pytest.mark.slow
def test_a_prompt_is_fitted_to_the_limit_of_training(lab, folder, media):
    trained = train(lab, "qwen3vl", folder, media, {"fit_videos": True}, video_maxlen=40, cutoff_len=150)
    assert ("fitted",) in trained.ledger("action")
    adapter = {"adapter_name_or_path": str(trained.output)}
    assert rows_unlike_training(trained, predict(lab, "qwen3vl", media, **adapter), media) == []
    lengths = list(map(int, re.findall(r"Prompt tokens: (\d+)", chat(lab, "qwen3vl", media, **adapter).log)))
    assert len(lengths) == 4 and max(lengths) <= 150 and lengths[2] > 110


@pytest.mark.slow
def test_a_run_that_trains_and_then_generates_has_the_true_positions_in_both(lab, folder, media):
    trained = train(lab, "qwen25vl", folder, media, {})
    both = {"predict_with_generate": True, "do_predict": True, "eval_dataset": "rows", **TWO_TOKENS}
    run = train(lab, "qwen25vl", folder, media, {}, **both)
    wanted = {sequence.row: sequence.positions for sequence in conformance.sequences_in(trained)}
    seen = list(conformance.sequences_in(run))
    assert {(each.row, each.trained is None) for each in seen} == {(row, it) for row in wanted for it in (True, False)}
    assert all((each.positions == wanted[each.row][:, : len(each.tokens)]).all() for each in seen)
    shared = train(lab, "qwen25vl", folder, media, {"share_prefix": True}, **both)
    assert shared.losses == pytest.approx(trained.losses, rel=1e-5)


@pytest.mark.slow
def test_stock_generates_with_the_positions_of_text_and_bfloat16_moves_none_of_ours(lab, folder, media):
    trained = train(lab, "qwen25vl", folder, media, {}, video_maxlen=24)
    wanted = {sequence.row: sequence.positions for sequence in conformance.sequences_in(trained)}
    ours = chat(lab, "qwen25vl", media, adapter_name_or_path=str(trained.output), infer_dtype="bfloat16")
    prompts = list(conformance.sequences_in(ours))
    assert len(prompts) == len(media)
    assert all((each.positions == wanted[each.row][:, : len(each.tokens)]).all() for each in prompts)
    [stock] = conformance.sequences_in(chat(lab, "qwen25vl", media[:1], None))
    assert (stock.positions == stock.positions[0, 0] + range(len(stock.tokens))).all()


@pytest.mark.slow
def test_bytes_frame_lists_and_a_bad_row_each_get_their_line_even_when_streamed(lab, folder, media):
    engines.use_side_packages(lab, "jieba", "rouge-chinese")
    rows, video = video_rows(*"abcd"), Path(media[0][0].name).read_bytes()
    in_table = [{**rows[at], "videos": [data]} for at, data in enumerate([video, b"text", video])]
    table_file(lab, in_table, "bytes.parquet")
    lab.probe(conformance.read_back)
    listed = lab.rows_file([{**rows[3], "videos": [[str(folder / "frames" / f"{at}.png") for at in (430, 431)]]}])
    arguments = {"do_train": False, "do_predict": True, "predict_with_generate": True, "dataset": None, **TWO_TOKENS}
    run = lab.train(listed, eval_dataset="bytes,rows", streaming=True, max_steps=1, **arguments)
    lines = json_lines(run.output / "generated_predictions.jsonl")
    assert [line["label"] and line["label"].strip() for line in lines] == ["R0R", None, "R2R", "R3R"]
    assert lines[1]["error"].startswith("unreadable video") and lines[1]["row"] == 2
    tokens = [token for note in run.notes for row in note["tokens"] for token in row]
    assert {frame for token in tokens if type(token) is Patch for frame in token.frames} >= {0, 19, 430, 431}
