"""Training loops that we do not support, under names that we have never heard of."""

import pytest
import torch
import transformers
from support.data import text_rows

import trainfeed


def train_without_a_trainer(note):
    """Train without a Trainer, as LLaMA-Factory does with Megatron Bridge."""
    import os

    import torch

    def loop(*_):
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], lr=0.25)
        for _ in range(2):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
            note(weight.item())

    if os.environ["LAB_FRAMEWORK"] == "swift":
        from swift.pipelines.train.sft import SwiftSft

        SwiftSft.train = loop
    else:
        from llamafactory.train import tuner

        tuner.run_sft = loop


def replace_the_loop_of_the_trainer(note):
    """Replace the training loop, as mcore-adapter's trainer does."""
    from llamafactory.train.sft.trainer import CustomSeq2SeqTrainer
    from transformers.trainer_utils import TrainOutput

    def loop(trainer, *_, **__):
        batches = trainer.get_train_dataloader()
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)
        note(len(list(batches)))
        return TrainOutput(1, 0.0, {"train_loss": 0.0})

    CustomSeq2SeqTrainer._inner_training_loop = loop


@pytest.mark.slow("swift")
def test_a_loop_without_a_trainer_is_reported_and_refuses_a_setting_before_its_first_update(lab):
    lab.probe(train_without_a_trainer)
    run = lab.train(text_rows(2))
    assert run.notes == [0.75, 0.5]
    assert run.log.count("video check, because this backend has a loop of its own") == 1
    run = lab.train(text_rows(2), {"save_every_epochs": 1}, ok=False)
    assert "save_every_epochs cannot apply, because this backend has a training loop of its own" in run.log
    assert not run.notes


@pytest.mark.llamafactory
def test_a_trainer_with_another_loop_gets_no_plan(lab):
    lab.probe(replace_the_loop_of_the_trainer)
    run = lab.train(text_rows(2))
    assert run.notes == [2]
    assert "CustomSeq2SeqTrainer has a loop of its own" in run.log
    assert "] Plan" not in run.log


def test_attach_refuses_another_loop_but_not_one_that_calls_the_stock_loop(tmp_path):
    class Another(transformers.Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            return None

    class Extended(transformers.Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            return super()._inner_training_loop(*args, **kwargs)

    arguments = torch.nn.Linear(1, 1), transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainfeed.attach(Extended(*arguments))
    with pytest.raises(trainfeed.HookError, match="Another, which has a training loop of its own"):
        trainfeed.attach(Another(*arguments))
