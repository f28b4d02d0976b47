"""Rows are matched by their content, so a data file may be edited between a checkpoint and its resume."""

import json
import random
from collections import Counter

import datasets
import pytest
from support import toy
from support.clips import encode
from support.data import numbers_in, text_rows, video_rows

from trainfeed.rows.preprocessing.provenance import hash_row


def edited(numbers, rng, new):
    """Remove, add, move and duplicate some lines."""
    numbers = list(numbers)
    for _ in range(rng.randint(1, 12)):
        edit, at = rng.choice(["remove", "add", "move", "duplicate"]), rng.randrange(len(numbers))
        line = next(new) if edit == "add" else numbers[at] if edit == "duplicate" else numbers.pop(at)
        if edit != "remove":
            numbers.insert(rng.randint(0, len(numbers)), line)
    return numbers


def trained_up_to(run, last):
    return run.trained() - Counter(row for batch in run.batches(after=last) for row in numbers_in(batch["labels"]))


def train_table(folder, numbers, *geometry, **arguments):
    def prepare(trainer):
        rows = [{"input_ids": [number], "labels": [number]} for number in numbers]
        trainer.train_dataset = datasets.Dataset.from_list(rows)

    return toy.train(folder, toy.Rows(100), *geometry, prepare=prepare, num_train_epochs=2, **arguments)


@pytest.mark.parametrize("seed", range(8))
def test_every_row_that_is_left_trains_once_through_two_edits(tmp_path, seed):
    rng, new = random.Random(seed), iter(range(50, 100))
    numbers, done, checkpoint, step = [*range(50), 3, 3], Counter(), None, 0
    for stops in (True, True, False):
        geometry = 1 + (seed % 4 == 0), rng.randint(1, 2), rng.randint(1, 2)
        step += rng.randint(1, 2)
        run = train_table(tmp_path, numbers, *geometry, resume=checkpoint, stop_at=step if stops else None)
        done = (done & Counter(numbers)) + run.trained(1)
        assert done <= Counter(numbers)
        if stops:
            checkpoint, numbers = run.checkpoint, edited(numbers, rng, new)
    assert done == run.trained(2) == Counter(numbers)
    assert [(line["is_whole"], line["trained"]) for line in run.lines("epochs")][-2:] == [(True, len(numbers))] * 2


@pytest.mark.parametrize(
    ("seed", "packs"),
    [(0, False), (1, True), *(pytest.param(n, bool(n % 2), marks=pytest.mark.slow) for n in range(2, 6))],
)
@pytest.mark.slow("swift")
def test_every_line_that_is_left_in_an_edited_file_trains_once(lab, seed, packs):
    rng, rows = random.Random(seed), text_rows(60)
    arguments = {"save_strategy": "steps", "save_steps": 3, "per_device_train_batch_size": 1 if packs else 4}
    if packs:
        arguments.update(packing=True, lf={"cutoff_len": 200}, swift={"max_length": 200})
        arguments.update(plant={"no_flash_attention": lab.is_swift})
    first = lab.train(rows[:40], **arguments)
    done, numbers = trained_up_to(first, 3), edited(range(40), rng, iter(range(40, 60)))
    assert 0 < len(done) < 40

    after_edit = [rows[number] for number in numbers]
    rest = lab.train(after_edit, resume_from_checkpoint=str(first.output / "checkpoint-3"), **arguments)
    assert rest.trained() == Counter(numbers) - done
    assert f"Epoch 1: {len(numbers)} rows trained" in rest.log
    if packs:  # this checkpoint has packs that are partly done
        again = lab.train(after_edit, resume_from_checkpoint=str(rest.output / "checkpoint-6"), **arguments)
        assert again.trained() == rest.trained() - trained_up_to(rest, 6)
        assert f"Epoch 1: {len(numbers)} rows trained" in again.log


def remove_two_videos(note):
    import os

    import transformers

    class Remove(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            for name in ("3.mp4", "9.mp4"):
                os.remove(name)

    transformers.trainer.DEFAULT_CALLBACKS.append(Remove)


def test_a_run_that_stops_for_bad_rows_resumes_once_their_lines_are_removed(lab):
    video = encode(lab.folder / "short.mp4", indices=range(4), size=(96, 64)).read_bytes()
    for number in range(14):
        (lab.folder / f"{number}.mp4").write_bytes(video)
    rows = video_rows(*(lab.folder / f"{number}.mp4" for number in range(14)))
    arguments = {"per_device_train_batch_size": 2, "lf": {"disable_shuffling": True}}
    arguments.update(swift={"train_dataloader_shuffle": False, "dataset_shuffle": False})
    lab.probe(remove_two_videos)
    first = lab.train(rows, ok=False, **arguments)
    assert first.checkpoints == [4]

    lab._probe = None
    left = [row for number, row in enumerate(rows) if number not in (3, 9)]
    rest = lab.train(left, resume_from_checkpoint=str(first.output / "checkpoint-4"), **arguments)
    assert first.trained() + rest.trained() == Counter(set(range(14)) - {3, 9})
    assert "Epoch 1: 12 rows trained, 0 skipped, 0 dropped, of 12 in the files" in rest.log


@pytest.mark.llamafactory
def test_rows_are_matched_through_a_tokenized_path_that_was_made_again(lab):
    rows, saves = text_rows(20), {"save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 2}
    lab.train(rows[3:], tokenized_path=str(lab.folder / "new"), max_steps=1)
    first = lab.train(rows, True, 2, tokenized_path=str(lab.folder / "old"), **saves)  # rank 0 alone hashes all rows
    resume = {"resume_from_checkpoint": str(first.output / "checkpoint-2"), "tokenized_path": str(lab.folder / "new")}
    assert lab.train(rows[3:], **resume, **saves).trained() == Counter(range(3, 20)) - trained_up_to(first, 2)


def test_a_checkpoint_takes_under_16_bytes_a_row(tmp_path):
    def prepare(trainer):
        columns = {"input_ids": [[number] for number in range(20_000)], "labels": [[0]] * 20_000}
        trainer.train_dataset = datasets.Dataset.from_dict(columns)

    run = toy.train(tmp_path, toy.Rows(1), 1, 9_999, prepare=prepare, stop_at=2, num_train_epochs=1)
    stored = (run.checkpoint / "trainfeed_plan.json").read_text()
    assert len(json.loads(stored)["sources"][0]["hashes"]) > 8 * 19_998
    assert len(stored) < 16 * 20_000


def test_a_row_s_hash_is_fixed_and_does_not_depend_on_its_neighbours():
    row = {"messages": [{"role": "user", "content": "q"}], "score": 1}
    beside_others = {"score": 1.0, "images": None, "messages": [{"content": "q", "role": "user", "loss": None}]}
    assert hash_row(row) == hash_row(beside_others) == -7495753106815688791  # checkpoints store it
    assert hash_row({**row, "score": 2}) != hash_row(row)
