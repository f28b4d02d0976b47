"""The product's promise, on drawn cases: each usable row carries loss once an epoch, and the ledger has the others."""

import json
import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest
from support import toy
from support.clips import encode
from support.data import video_rows

EPOCHS = (1, 2, 3)


@dataclass
class Case:
    rows: int
    faults: dict  # the epochs in which each row fails
    starts: list  # the ranks, batch, accumulation and workers, before and after a resume
    stop_at: int

    @classmethod
    def draw(cls, seed, most_rows, most_ranks):
        draw = random.Random(seed)
        rows = draw.randint(4, most_rows)
        faults = {}
        for row in draw.sample(range(rows), draw.randint(1, rows // 2)):
            is_for_good = draw.random() < 0.4
            faults[row] = EPOCHS if is_for_good else tuple(draw.sample(EPOCHS, draw.randint(1, 2)))
        starts = [
            (draw.randint(1, most_ranks), draw.randint(1, 3), draw.randint(1, 3), draw.randint(0, 2)) for _ in range(2)
        ]
        steps = math.ceil(rows / math.prod(starts[0][:3])) * len(EPOCHS)
        return cls(rows, faults, starts, draw.randint(1, steps - 1))

    def check(self, runs):
        last = runs[-1]
        for epoch in EPOCHS:
            lost = sorted(row for row, epochs in self.faults.items() if epoch in epochs)
            assert sum((run.trained(epoch=epoch) for run in runs), Counter()) == Counter(
                set(range(self.rows)) - set(lost)
            )
            noted = [(line["row"] - 1, line["action"]) for line in last.lines("rows") if line["epoch"] == epoch]
            assert sorted(noted) == [(row, "skipped") for row in lost]
            totals = [line for line in last.lines("epochs") if line["epoch"] == epoch and line["is_whole"]]
            sums = [(line["trained"], line["skipped"], line["dropped"], line["rows_in_files"]) for line in totals]
            assert sums == [(self.rows - len(lost), len(lost), 0, self.rows)]
        assert {line["epoch"] for line in last.lines("rows")} <= set(EPOCHS)


def seeds(quick, everywhere, slow):
    for seed in range(slow):
        marks = [pytest.mark.stacks("old", "oldest", "newest")] if seed < everywhere else []
        yield pytest.param(seed, marks=marks if seed < quick else pytest.mark.slow)


@pytest.mark.parametrize("seed", seeds(quick=8, everywhere=4, slow=100))
def test_drawn_runs_of_the_trainer(tmp_path, seed):
    case = Case.draw(seed, most_rows=40, most_ranks=3)
    runs = []
    for *geometry, workers in case.starts:
        where = {"resume": runs[0].checkpoint} if runs else {"stop_at": case.stop_at}
        options = {"num_train_epochs": len(EPOCHS), "dataloader_num_workers": workers, "settings": {"max_bad_rows": 20}}
        runs.append(toy.train(tmp_path, toy.Rows(case.rows, case.faults), *geometry, **where, **options))
    case.check(runs)
    assert list(runs[1].steps) == list(range(case.stop_at + 1, max(runs[1].steps) + 1))


def take_videos_away_and_stop(note):
    import json
    import os

    import torch
    import transformers

    case = json.loads(os.environ["CASE"])

    class Script(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.epoch = int(state.epoch or 0)

        def on_epoch_begin(self, args, state, control, **_):
            self.epoch += 1
            self.arrange(state)

        def on_train_end(self, args, state, control, **_):
            self.epoch = 0
            self.arrange(state)

        def arrange(self, state):
            for video, epochs in case["faults"].items() if state.is_world_process_zero else ():
                source, target = (video, video + ".away") if self.epoch in epochs else (video + ".away", video)
                if os.path.exists(source):
                    os.rename(source, target)
            if torch.distributed.is_initialized():
                torch.distributed.barrier()

        def on_step_end(self, args, state, control, **_):
            if state.global_step == case["stop_at"]:
                control.should_save = control.should_training_stop = True

    train = transformers.Trainer.train

    def scripted(trainer, *args, **kwargs):
        trainer.add_callback(Script())
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train = scripted


@pytest.mark.parametrize("seed", [1, 5, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 4))])
def test_drawn_runs_through_the_command_lines(lab, seed):
    case = Case.draw(seed, most_rows=9, most_ranks=2)
    clip = encode(lab.folder / "clip.mp4", indices=range(4), size=(96, 64)).read_bytes()
    videos = [lab.folder / f"{row}.mp4" for row in range(case.rows)]
    for video in videos:
        video.write_bytes(clip)
    faults = {str(videos[row]): epochs for row, epochs in case.faults.items()}
    env, file = {"CASE": json.dumps({"faults": faults, "stop_at": case.stop_at})}, lab.rows_file(video_rows(*videos))
    lab.probe(take_videos_away_and_stop)
    runs = []
    for ranks, batch, accumulation, workers in case.starts:
        arguments = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        arguments.update(num_train_epochs=len(EPOCHS), dataloader_num_workers=workers)
        if runs:
            arguments.update(resume_from_checkpoint=str(runs[0].output / f"checkpoint-{case.stop_at}"))
        runs.append(lab.train(file, {"max_bad_rows": 20}, ranks, env=env, **arguments))
    case.check(runs)
