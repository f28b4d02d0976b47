"""A gradient that stays non-finite ends the run, and a transient one does not."""

import pytest
from support.data import text_rows

IN_ORDER = {"lf": {"disable_shuffling": True}, "swift": {"train_dataloader_shuffle": False, "dataset_shuffle": False}}


def poison(note):
    """The last rank's gradient is NaN in the steps that POISON names. With SCALED, fp16's loss scaler is at work."""
    import os

    import torch
    import transformers

    train = transformers.Trainer.train

    def train_poisoned(trainer, *args, **kwargs):
        def spoil(gradient):
            return gradient * torch.nan if str(trainer.state.global_step + 1) in os.environ["POISON"].split() else None

        if trainer.args.process_index == trainer.args.world_size - 1:
            trainer.model.get_output_embeddings().weight.register_hook(spoil)
        if os.environ.get("SCALED"):  # accelerate makes none for a CPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
            trainer.accelerator.native_amp = True
            trainer.accelerator.state._mixed_precision = "fp16"
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train = train_poisoned


def train(lab, rows, steps, ranks=1, scaled="", **arguments):
    lab.probe(poison)
    return lab.train(text_rows(rows), True, ranks, env={"POISON": steps, "SCALED": scaled}, **IN_ORDER, **arguments)


def last_error(run):
    return [line for line in run.log.splitlines() if "TrainfeedError: " in line][-1]


@pytest.mark.llamafactory
def test_it_ends_every_rank_before_the_save_and_names_the_rows(lab):
    run = train(lab, 8, "2", 2, ok=False, save_strategy="steps", save_steps=1)
    assert run.checkpoints == [1]
    assert "The gradient of step 2 is not finite, and it has ruined the weights" in last_error(run)
    assert [f"row {number}" in last_error(run) for number in range(1, 7)] == [False, False, True, True, False, False]


@pytest.mark.every_stack
@pytest.mark.stacks("old")
@pytest.mark.llamafactory
def test_without_clipping_the_last_step_is_checked_before_the_final_save(lab):
    run = train(lab, 3, "3", ok=False, max_grad_norm=0)
    assert "The gradient of step 3 is not finite" in last_error(run)
    assert not list(run.output.rglob("*.safetensors"))


@pytest.mark.swift
def test_ms_swift_may_skip_a_step_but_not_go_on_skipping(lab):
    run = train(lab, 12, "2 5 6 7 8 9 10 11 12", ok=False)
    assert "The gradient of step 2 is not finite, so its update was skipped" in run.log
    assert "The gradient of step 5 is not finite, and it has stayed so for 3 steps" in last_error(run)
    assert len(run.batches()) < 12


@pytest.mark.llamafactory
def test_loss_scaling_may_overflow_but_not_for_ever(lab):
    plant = {"constants": {"trainfeed.trainer.step.gradient_guard.MAX_SKIPPED_WITH_SCALING": 6}}
    run = train(lab, 14, "1 2 3 4 5 7 8 9 10 11 12", scaled="1", plant=plant, ok=False)
    assert "The gradient of step 7 is not finite, and it has stayed so for 6 steps" in last_error(run)
