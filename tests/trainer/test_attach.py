"""`attach` on a plain Trainer, in this process."""

import json

import pytest
import torch
import transformers
from support.run import json_lines

import trainfeed

pytestmark = pytest.mark.contract


@pytest.fixture
def trainer(model, tmp_path):
    def make(dataset=None, **arguments):
        rows = [{"input_ids": torch.full((6,), number), "labels": torch.full((6,), number)} for number in range(10)]
        common = {
            "use_cpu": True,
            "report_to": "none",
            "logging_steps": 1,
            "save_strategy": "no",
            "num_train_epochs": 2,
        }
        arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=3, **{**common, **arguments})
        network = transformers.AutoModelForCausalLM.from_pretrained(model("text"))
        return transformers.Trainer(network, arguments, train_dataset=rows if dataset is None else dataset(rows))

    return make


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_it_adds_saves_and_timing_and_changes_no_loss(trainer, tmp_path):
    stock = losses(trainer())
    trainfeed.attach(attached := trainer(), save_every_epochs=1)
    assert losses(attached) == stock
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]
    assert [step["samples"] for step in json_lines(tmp_path / "trainfeed" / "steps.jsonl")] == [3, 3, 3, 1] * 2
    assert "get_batch_samples" not in vars(attached)


def test_each_checkpoint_and_the_final_model_say_how_video_was_read(trainer, tmp_path):
    trainfeed.attach(attached := trainer(num_train_epochs=1), save_every_epochs=1, video_sampling="fast")
    attached.train()
    attached.save_model(tmp_path / "final")
    for folder in ("checkpoint-4", "final"):
        stored = json.loads((tmp_path / folder / "trainfeed_video.json").read_text())
        assert (stored["framework"], stored["settings"]["video_sampling"]) == ("transformers", "fast")


def test_without_timing_there_is_still_a_plan(trainer, tmp_path):
    trainfeed.attach(attached := trainer(), timing=False)
    attached.train()
    assert not json_lines(tmp_path / "trainfeed" / "steps.jsonl")
    assert json.loads((tmp_path / "trainfeed" / "summary.json").read_text())["plan"]["total_steps"] == 8


def test_a_requested_stop_is_no_failure(trainer):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 3

    trainfeed.attach(attached := trainer())
    attached.add_callback(Stop())
    assert len(losses(attached)) == 3


def test_a_run_that_ends_short_of_its_plan_fails(trainer):
    trainfeed.attach(attached := trainer())
    count = attached.set_initial_training_values
    attached.set_initial_training_values = lambda *args: (1, *count(*args)[1:])  # one epoch of the two
    with pytest.raises(trainfeed.ScheduleError, match="ended after 4 of 8 planned steps"):
        attached.train()


def test_stop_iteration_in_the_dataset_names_the_row(trainer):
    class Faulty(torch.utils.data.Dataset):
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return next(iter(())) if index == 7 else self.rows[index]

    assert len(losses(trainer(Faulty))) < 8
    trainfeed.attach(attached := trainer(Faulty))
    with pytest.raises(trainfeed.DataError, match="row 8 of 'train_dataset': StopIteration"):
        attached.train()


def test_wrong_use_is_explained(trainer):
    with pytest.raises(trainfeed.SettingsError, match="Did you mean timing"):
        trainfeed.attach(trainer(), timings=True)
    with pytest.raises(TypeError, match=r"needs a transformers\.Trainer"):
        trainfeed.attach(object())
