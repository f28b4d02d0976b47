"""Tests the limit on bad rows, and that the totals add up."""

import shutil
from collections import Counter

import pytest
import transformers
from support import toy
from support.clips import encode
from support.data import text_rows, video_row, video_rows


@pytest.fixture
def short(tmp_path):
    return encode(tmp_path / "short.mp4", indices=range(4), size=(96, 64))


@pytest.mark.slow("swift")
def test_the_limit_is_a_share_of_the_rows_chosen(lab, short):
    file = lab.rows_file(video_rows(*[short, lab.folder / "gone.mp4"] * 500))
    run = lab.train(file, ok=False, lf={"max_samples": 12}, swift={"dataset": f"{file}#12"})
    assert "cannot be used, and max_bad_rows is 1." in run.log


def test_a_row_that_trains_again_no_longer_counts(tmp_path):
    faults = {row: [row + 1] for row in range(4)}
    run = toy.train(tmp_path, toy.Rows(20, faults), 1, 20, num_train_epochs=4, settings={"max_bad_rows": 1})
    assert [line["skipped"] for line in run.lines("epochs")] == [1] * 4


@pytest.mark.slow("swift")
def test_rows_of_a_cached_map_s_last_batch_train_once_they_are_restored(lab, short):
    late = [lab.folder / f"late{number}.mp4" for number in range(2)]
    file = lab.rows_file(
        [
            *text_rows(998),
            video_row(998, short),
            video_row(999, short),
            *(video_row(1000 + n, late[n]) for n in range(2)),
        ]
    )
    arguments = {
        "kind": "qwen3vl",
        "max_steps": 1,
        "swift": {"lazy_tokenize": False, "load_from_cache_file": True, "dataset_shuffle": False},
    }
    assert lab.train(file, **arguments).ledger("row", "reason") == [
        (1001, "unreadable video"),
        (1002, "unreadable video"),
    ]
    for video in late:
        shutil.copy(short, video)
    restored = lab.train(file, **arguments)
    assert (restored.summary["plan"]["rows"], restored.ledger("row")) == (1002, [])


def test_fillers_are_copied_from_another_sample_when_the_first_goes_bad(tmp_path):
    # Row 0 is the first candidate. Row 5 needs a filler in every epoch.
    rows = toy.Rows(8, {5: [1, 2], 0: [2]})
    run = toy.train(tmp_path, rows, num_train_epochs=2, settings={"max_bad_rows": 2})
    assert run.trained(2) == Counter({1, 2, 3, 4, 6, 7})


def lose_the_first_video_in_epoch_two(note):
    import os

    import transformers

    class Remove(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            for name in ["second.mp4", "first.mp4"][: round(state.epoch)]:
                if os.path.exists(name):
                    os.remove(name)

    train = transformers.Trainer.train

    def with_callback(trainer, *args, **kwargs):
        trainer.add_callback(Remove())
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train = with_callback


@pytest.mark.slow("swift")
def test_the_video_that_fillers_are_copied_from_goes_bad_in_mid_run(lab, short):
    videos = [shutil.copy(short, lab.folder / f"{name}.mp4") for name in ("first", "second", "third")]
    lab.probe(lose_the_first_video_in_epoch_two)
    arguments = {"num_train_epochs": 3, "dataloader_num_workers": 0, "swift": {"dataset_shuffle": False}}
    run = lab.train(video_rows(*videos), {"max_bad_rows": 2}, **arguments)
    assert run.trained() == {0: 2, 1: 1, 2: 3}


def test_a_callback_may_iterate_the_loader(tmp_path):
    class Peek(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            assert sum(len(batch["labels"]) for batch in train_dataloader) == 10
            next(iter(train_dataloader))

    arguments = {"num_train_epochs": 2, "dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    plain = toy.train(tmp_path / "plain", toy.Rows(10), 1, 2, 2, **arguments)
    run = toy.train(tmp_path, toy.Rows(10), 1, 2, 2, prepare=lambda trainer: trainer.add_callback(Peek()), **arguments)
    assert run.steps == plain.steps
    assert [line["trained"] for line in run.lines("epochs")] == [10, 10]


def test_ranks_that_shard_different_orders_stop_the_run(tmp_path):
    def seed_by_rank(trainer):
        trainer.accelerator.dataloader_config.data_seed = trainer.args.process_index

    run = toy.train(tmp_path, toy.Rows(20), 2, prepare=seed_by_rank, ok=False)
    assert run.log.count("ScheduleError: Epoch 1 does not add up") == 2


def test_one_word_for_each_thing_and_the_totals_add_up(lab, short, clips):
    rows = video_rows(*[short] * 9, clips / "truncated_faststart.mp4")
    rows += [{"messages": [{"role": "robot", "content": "?"}] * 2, "videos": []}] * 3
    arguments = {"per_device_train_batch_size": 3, "dataloader_drop_last": True, "eval_strategy": "epoch"}
    arguments.update(per_device_eval_batch_size=1, lf={"val_size": 0.3}, swift={"split_dataset_ratio": 0.3})
    run = lab.train(rows, {"max_bad_rows": 3, "max_lost_frames": 1}, **arguments)

    held = run.lines("splits")[0]  # LLaMA-Factory holds rows out before it finds that they are invalid
    assert held["used"] == len(run.trained("eval"))
    assert f"{3 - held['dropped']} dropped: invalid" in run.log
    assert f"{held['rows_in_files']} dropped: held out for evaluation" in run.log
    assert "Epoch 1: 6 rows trained, 0 skipped, 7 dropped, of 13 in the files" in run.log
    assert " removed: " not in run.log
    assert "Skipped" not in run.log
    lines = [line for line in run.lines("rows") if not line.get("evaluation")]
    dropped = [line["row"] - 1 + n for line in lines if line["action"] == "dropped" for n in range(line.get("rows", 1))]
    assert sorted([*dropped, *run.trained()]) == list(range(13))
    assert run.lines("epochs")[0]["damaged"] == sum(line["action"] == "damaged" for line in lines) == 1


@pytest.mark.swift
def test_a_run_that_ends_in_its_warm_up_gets_a_warning(lab):
    run = lab.train(text_rows(16), max_epochs=1, max_steps=1000, warmup_ratio=0.05, per_device_train_batch_size=4)
    assert len(run.losses) == 4
    assert "spans 1,000 steps, and the run ends 0.4% of the way through it" in run.log
