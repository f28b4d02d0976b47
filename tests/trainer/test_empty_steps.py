"""A step of fillers alone changes no weight and no optimizer state, and logs no loss."""

import pytest
from support.engines import IN_ORDER, mixed_rows


def without_videos_and_noting_the_state(note):
    import hashlib

    import transformers
    from support.engines import hide_videos

    hide_videos()

    def on_step_end(callback, args, state, control, model, optimizer, **_):
        moments = [value for entry in optimizer.state.values() for value in entry.values()]
        digest = hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in [*model.parameters(), *moments]))
        note((digest.hexdigest(), optimizer.param_groups[0]["lr"]))

    transformers.PrinterCallback.on_step_end = on_step_end


@pytest.mark.every_stack
def test_a_step_of_fillers_alone_leaves_no_trace(lab):
    lab.probe(without_videos_and_noting_the_state)
    rows = mixed_rows(lab.folder, "bvvbbbvb")
    arguments = {"weight_decay": 0.5, "lr_scheduler_type": "linear", "logging_steps": 2, "disable_tqdm": True}
    run = lab.train(rows, {"max_bad_rows": 9}, **arguments, **IN_ORDER)

    states, rates = zip(*run.notes, strict=True)
    assert [step for step in range(2, 9) if states[step - 1] != states[step - 2]] == [2, 3, 7]
    assert rates == pytest.approx([1e-3 * (1 - step / 8) for step in range(1, 9)])
    # The untrained model's loss is much the same for each row. A mean that took in a filler would be half of it.
    assert len(run.losses) == 3
    assert run.losses == pytest.approx([run.losses[0]] * 3, rel=0.2)
    assert run.logged("train_loss") == pytest.approx([sum(run.losses) / 3])


def with_a_scaler_that_overflows_once(note):
    """accelerate makes fp16's scaler only for accelerators."""
    import torch
    import transformers
    from support.engines import hide_videos

    hide_videos()
    original = transformers.Trainer.train

    def train(trainer, *args, **kwargs):
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        type(accelerator).mixed_precision = "fp16"
        weight = trainer.model.get_input_embeddings().weight
        weight.register_hook(lambda gradient: gradient + torch.inf if trainer.state.global_step == 2 else gradient)
        return original(trainer, *args, **kwargs)

    def on_step_end(callback, args, state, control, lr_scheduler, optimizer, **_):
        note((lr_scheduler.last_epoch, optimizer.scaler.get_scale()))

    transformers.Trainer.train = train
    transformers.PrinterCallback.on_step_end = on_step_end


@pytest.mark.llamafactory
def test_it_leaves_the_scaler_of_fp16_alone_and_the_schedule_goes_on(lab):
    lab.probe(with_a_scaler_that_overflows_once)
    # The fused optimizer does not tell accelerate of an overflow.
    run = lab.train(
        mixed_rows(lab.folder, "bvvbv"), {"max_bad_rows": 9}, disable_tqdm=True, optim="adamw_torch", **IN_ORDER
    )
    assert run.notes == [(1, 65536), (2, 65536), (2, 32768), (3, 32768), (4, 32768)]
