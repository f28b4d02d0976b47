"""A run that trainfeed stops first saves what it has trained, and a resume loses no row."""

import os
import time
from collections import Counter

import pytest
import torch
import transformers
from support import toy
from support.clips import encode
from support.data import video_rows

import trainfeed
from trainfeed.loader import collator

EVERYWHERE = pytest.mark.stacks("old", "oldest", "newest")


def in_order(trainer):
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)


@EVERYWHERE
def test_too_many_bad_rows_save_the_last_step_and_fixed_rows_train_after_the_resume(tmp_path):
    arguments = {"num_train_epochs": 1, "prepare": in_order}
    first = toy.train(tmp_path, toy.Rows(20, {2: [1], 13: [1]}), 2, 1, 2, ok=False, **arguments)
    assert f"Step 3 is saved. Resume from {str(first.checkpoint)!r}" in first.log
    rest = toy.train(tmp_path, toy.Rows(20), 2, 1, 2, resume=first.checkpoint, **arguments)
    assert first.trained(1) + rest.trained(1) == Counter(range(20))
    assert [(line["trained"], line["skipped"]) for line in rest.lines("epochs")] == [(20, 0)]


class OneRowBreaks(toy.Rows):
    def __getitem__(self, row):
        if row == 7:
            raise KeyError("a bug in the dataset")
        return super().__getitem__(row)


def test_an_error_on_one_rank_makes_all_ranks_save(tmp_path):
    arguments = {"num_train_epochs": 1, "prepare": in_order}
    first = toy.train(tmp_path, OneRowBreaks(12), 2, ok=False, **arguments)
    assert first.log.count("DataError: Cannot load row 8") == 2
    rest = toy.train(tmp_path, toy.Rows(12), 2, resume=first.checkpoint, **arguments)
    assert first.trained(1) + rest.trained(1) == Counter(range(12))


@pytest.mark.parametrize("held", [OneRowBreaks(8), toy.Rows(8, {2: [0], 4: [0]})], ids=["an error", "the limit"])
def test_an_evaluation_that_stops_the_run_saves_first(tmp_path, held):
    def prepare(trainer):
        trainer.eval_dataset, trainer.args.eval_strategy = held, "epoch"

    run = toy.train(tmp_path, toy.Rows(8), 2, prepare=prepare, ok=False, per_device_eval_batch_size=1)
    assert run.log.count("Step 4 is saved") == 2
    assert (run.output / "checkpoint-4" / "optimizer.pt").exists()


class Stream(torch.utils.data.IterableDataset):
    """5,000 rows, of which some fail in the collator."""

    collate, _read = toy.Rows.collate, toy.Rows._read
    count, epoch = 5000, 0

    def __init__(self, bad):
        self.faults = dict.fromkeys(bad, range(9))

    def __iter__(self):
        return ({"input_ids": [row], "labels": [row]} for row in range(self.count))


def test_the_limit_of_a_stream_is_the_same_after_a_resume(tmp_path):
    rows = Stream([*range(2000, 3100, 100), 4600])
    first = toy.train(tmp_path, rows, 1, 500, stop_at=8, max_steps=10)
    assert len(first.lines("rows")) == 11
    rest = toy.train(tmp_path, rows, 1, 500, resume=first.checkpoint, max_steps=10)
    assert len(first.trained(1) + rest.trained(1)) == 5000 - 12


def test_a_stream_that_is_stopped_resumes_at_the_step_that_was_not_trained(tmp_path):
    first = toy.train(tmp_path, Stream([700, 1700]), 1, 500, max_steps=10, settings={"max_bad_rows": 1}, ok=False)
    assert "Step 3 is saved" in first.log
    rest = toy.train(tmp_path, Stream([]), 1, 500, resume=first.checkpoint, max_steps=10)
    assert first.trained(1) + rest.trained(1) == Counter(set(range(5000)) - {700})


class StorageGoesAway(toy.Rows):
    def _read(self, row):
        if len(self.faults) == 4:
            raise trainfeed.VideoError(f"Cannot read video '{row}.mp4': timed out", f"{row}.mp4", fault="passing")
        self.faults[row] = ()


def test_a_run_that_gives_up_on_its_storage_saves_first(tmp_path, monkeypatch):
    monkeypatch.setattr(collator, "OUTAGE_S", 0.2, raising=False)
    settings = {"max_bad_rows": 100, "video_timeout": 0.05}
    first = toy.train(tmp_path, StorageGoesAway(10), settings=settings, num_train_epochs=1, ok=False)
    assert "No row can be read" in first.log
    assert "Resume it once the storage is back" in first.log
    rest = toy.train(tmp_path, toy.Rows(10), resume=first.checkpoint, num_train_epochs=1)
    assert first.trained(1) + rest.trained(1) == Counter(range(10))


def storage_stays_away(note):
    """Take the storage away from the end of step 1 until the run says that it waits, after several timeouts."""
    import os
    import threading
    import time
    from pathlib import Path

    import transformers

    folder, away, log = Path("mount"), Path("away"), Path(os.environ["SPY_FOLDER"], "log")

    def come_back():
        while "No row can be read" not in log.read_text(errors="replace"):
            time.sleep(0.05)
        away.rename(folder)

    class Outage(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                folder.rename(away)
                threading.Thread(target=come_back, daemon=True).start()

    transformers.trainer.DEFAULT_CALLBACKS.append(Outage)


def test_an_outage_that_outlasts_the_timeout_costs_no_row(lab):
    (lab.folder / "mount").mkdir()
    videos = [encode(lab.folder / "mount" / f"{number}.mp4", indices=range(4), size=(96, 64)) for number in range(4)]
    lab.probe(storage_stays_away)
    run = lab.train(video_rows(*videos), {"video_timeout": 0.5, "max_bad_rows": 100}, dataloader_num_workers=0)
    assert "The run waits up to 10 min" in run.log
    assert run.trained() == Counter(range(4))
    assert not run.lines("rows")


def test_a_second_run_in_the_folder_of_a_live_one_is_refused(tmp_path):
    class Wait(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                (tmp_path / "live").write_text(str(os.getpid()))
                deadline = time.monotonic() + 100
                while not (tmp_path / "tried").exists() and time.monotonic() < deadline:
                    time.sleep(0.05)

    def first_run():
        rows = toy.Rows(4, {2: [1]})
        toy.train(tmp_path, rows, num_train_epochs=1, prepare=lambda trainer: trainer.add_callback(Wait()))

    first = torch.multiprocessing.get_context("fork").Process(target=first_run)
    first.start()
    try:
        while first.is_alive() and not (tmp_path / "live").exists():
            time.sleep(0.05)
        second = toy.train(tmp_path, toy.Rows(4), ok=False)
    finally:
        (tmp_path / "tried").touch()
        first.join()
    assert first.exitcode == 0
    assert f"Another run is training in {str(second.output)!r} (process {(tmp_path / 'live').read_text()}" in second.log
    assert [line["row"] for line in second.lines("rows")] == [3]
    toy.train(tmp_path, toy.Rows(4))  # the folder is free again


def test_a_framework_is_refused_before_it_loads_its_model(lab):
    folder = lab.folder / "live" / "trainfeed"
    folder.mkdir(parents=True)
    with open(folder / "run.lock", "w") as lock:
        os.lockf(lock.fileno(), os.F_TLOCK, 0)
        run = lab.train(video_rows("gone.mp4"), ok=False, output_dir=str(folder.parent))
    assert "Another run is training in" in run.log
    assert [path.name for path in folder.iterdir()] == ["run.lock"]
