"""Stages and options beyond plain SFT."""

import json

import numpy as np
import pytest
from support.clips import encode
from support.data import as_pairs, barcodes_in, text_of, text_rows, video_rows
from support.lab import IS_SWIFT_3

PACKING = {"lf": {"packing": True, "cutoff_len": 400}, "swift": {"packing": True, "max_length": 400}}


@pytest.fixture
def shorts(tmp_path):
    return [encode(tmp_path / f"{n}.mp4", indices=range(100 * n, 100 * n + 50)) for n in range(3)]


def test_dpo_decodes_a_pair_s_video_once(lab, shorts):
    stage = {"lf": {"stage": "dpo"}, "swift": {"rlhf_type": "dpo"}, "action": "rlhf"}
    run = lab.train(as_pairs(lab.framework, video_rows(*shorts)), **stage)
    assert run.trained() == {0: 1, 1: 1, 2: 1}
    assert sorted(read["video"] for read in run.lines("videos")) == list(map(str, shorts))
    for row, batch in run.by_row().items():
        chosen, rejected = barcodes_in(batch)
        assert chosen == rejected
        assert (chosen[0], chosen[-1]) == (100 * row, 100 * row + 49)


def test_kto_and_reward_models_train_every_row(lab):
    rows = [{**row, "label": bool(number % 2)} for number, row in enumerate(text_rows(6))]
    kto = lab.train(
        rows, True, 2, "rlhf", per_device_train_batch_size=2, lf={"stage": "kto"}, swift={"rlhf_type": "kto"}
    )
    assert "6 rows trained" in kto.log
    assert kto.trained(key="completion_labels" if lab.is_swift else "labels").keys() == set(range(6))
    reward = lab.train(
        as_pairs(lab.framework, text_rows(5)), action="rlhf", lf={"stage": "rm"}, swift={"rlhf_type": "rm"}
    )
    assert reward.trained(key="input_ids") == dict.fromkeys(range(5), 1)


def test_lora_with_evaluation_and_the_linear_patch_embedding(lab, shorts):
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "per_device_eval_batch_size": 1}
    arguments.update(
        lf={"finetuning_type": "lora", "val_size": 0.3}, swift={"tuner_type": "lora", "split_dataset_ratio": 0.34}
    )
    run = lab.train(video_rows(*shorts), {"linear_patch_embedding": True}, **arguments)
    assert sorted([*run.trained(), *run.trained("eval")]) == [0, 1, 2]
    assert "1 dropped: held out for evaluation" in run.log
    assert "runs as a matrix product" in run.log
    assert np.isfinite(run.logged("eval_loss")).all()
    assert (run.output / "checkpoint-2" / "adapter_model.safetensors").exists()
    assert run.summary["phases"]["evaluation"] > 0


def test_streaming_names_a_bad_video_even_without_a_temp_folder(lab, shorts):
    def refuse_our_temp_folder(note):
        import tempfile

        original = tempfile.mkdtemp

        def make(suffix=None, prefix=None, dir=None):
            if prefix == "trainfeed-":
                note("refused")
                raise PermissionError(13, "Permission denied")
            return original(suffix, prefix, dir)

        tempfile.mkdtemp = make

    lab.probe(refuse_our_temp_folder)
    rows = video_rows(shorts[0], lab.folder / "gone.mp4", *shorts[1:])
    run = lab.train(
        rows,
        streaming=True,
        max_steps=5,
        dataloader_num_workers=1,
        lf={"accelerator_config": {"dispatch_batches": False}},
    )
    assert "cannot be known in advance" in run.log
    assert run.trained().keys() == {0, 2, 3}
    assert len(run.lines("steps")) == 5
    assert {read["backend"] for read in run.lines("videos")} == {"pyav"}
    assert set(run.ledger("row", "video", "excerpt")) == {(2, str(lab.folder / "gone.mp4"), "<video>q")}
    assert "refused" in run.notes


def test_packing_trains_each_row_once_and_counts_tokens_without_decoding(lab, shorts):
    rows = video_rows(*shorts, lab.folder / "gone.mp4", *shorts)
    run = lab.train(rows, plant={"no_flash_attention": lab.is_swift, "no_decoding_in_maps": True}, **PACKING)
    assert run.trained() == dict.fromkeys((0, 1, 2, 4, 5, 6), 1)
    assert len(run.batches()) < 6
    assert run.ledger("row", "action") == [(4, "dropped")]
    assert len(run.lines("videos")) == 6


@pytest.mark.every_stack
@pytest.mark.stacks("old")
@pytest.mark.llamafactory
def test_pretraining_blocks_lose_no_token_for_any_workers(lab):
    documents = [f"<{number}{'x' * (number % 37)}>" for number in range(60)]
    rows, arguments = (
        [{"text": text} for text in documents],
        {"stage": "pt", "cutoff_len": 64, "disable_shuffling": True},
    )

    def blocks(plugin, workers, batch):
        run = lab.train(rows, plugin, preprocessing_num_workers=workers, preprocessing_batch_size=batch, **arguments)
        return run, [text_of(batch["input_ids"]) for batch in run.batches()]

    (_, one), (_, two), (_, stock) = blocks(True, 1, 1000), blocks(True, 2, 7), blocks(None, 2, 7)
    assert one == two
    assert "".join(one).split() == documents
    assert len("".join(stock)) < len("".join(one))
    unmended, same = blocks({"keep_packing_tail": False}, 2, 7)
    assert same == stock
    lost = {row - 1 for (row,) in unmended.ledger("row")}
    assert lost >= {number for number, text in enumerate(documents) if text not in "".join(stock)}


@pytest.mark.every_stack
@pytest.mark.stacks("old")
@pytest.mark.swift
def test_max_epochs_and_swift_pretraining(lab):
    rows = [{"messages": [{"role": "assistant", "content": f"..R{number}R"}]} for number in range(5)]
    run = lab.train(rows, True, 2, "pt", max_steps=50, max_epochs=2, system=None)
    assert "6 steps in all (max_epochs)" in run.log
    assert run.trained() == dict.fromkeys(range(5), 2)


@pytest.mark.swift
@pytest.mark.skipif(IS_SWIFT_3, reason="its sequence parallelism needs CUDA")
def test_sequence_parallel_ranks_count_as_one(lab):
    run = lab.train(text_rows(5), True, 2, sequence_parallel_size=2, attn_impl="sdpa")
    assert "2 processes share each rank's batches" in run.log
    assert [step["samples"] for step in run.lines("steps")] == [1] * 5


@pytest.mark.llamafactory
def test_ppo_reports_what_cannot_apply(lab):
    arguments = {"stage": "ppo", "reward_model": "none", "reward_model_type": "full", "ok": False}
    assert (
        "save_every_epochs cannot apply, because PPO"
        in lab.train(text_rows(2), {"save_every_epochs": 1}, **arguments).log
    )
    assert "PPO has a loop of its own" in lab.train(text_rows(2), **arguments).log


@pytest.mark.swift
def test_a_checkpoint_works_in_infer_and_export(lab):
    run = lab.train(text_rows(2), save_strategy="epoch", tuner_type="lora")
    checkpoint = run.output / "checkpoint-2"
    assert json.loads((checkpoint / "args.json").read_text())["custom_register_path"]
    answers = lab.folder / "answers.jsonl"
    flags = ["--val_dataset", lab.rows_file(text_rows(2)), "--max_new_tokens", "2", "--result_path", answers]
    log = lab.run(["swift", "infer", "--adapters", checkpoint, *flags]).log
    assert "is on, in ms-swift" in log
    assert "Video is read" not in log  # by a text model
    assert len(answers.read_text().splitlines()) == 2
    lab.run(["swift", "export", "--adapters", checkpoint, "--merge_lora", "true"])
    assert (run.output / "checkpoint-2-merged" / "model.safetensors").exists()
