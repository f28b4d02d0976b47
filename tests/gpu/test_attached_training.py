"""A tiny Qwen3-VL trains on the device through `attach`. This needs neither framework, and decodes no file."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from support.device import counting_waits
from support.run import json_lines

import trainfeed

pytestmark = pytest.mark.gpu
ROWS, BAD_ROW, SAVED_STEP = 10, 4, 4  # two rows a step


class Rows(torch.utils.data.Dataset):
    def __init__(self, processor, count, bad=None):
        self.processor, self.count, self.bad = processor, count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        if row == self.bad:
            raise trainfeed.VideoError(f"Cannot read video '{row}.mp4'", f"{row}.mp4", fault="file")
        frames = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(row))
        sample = self.processor(
            text=[f"<|vision_start|><|video_pad|><|vision_end|>R{row}R"],
            videos=[frames],
            video_metadata=[{"total_num_frames": 2, "fps": 2, "frames_indices": [0, 1]}],
            do_sample_frames=False,
            return_tensors="pt",
        )
        labels = sample["input_ids"].clone()
        labels[:, :-3] = -100
        return {**sample, "labels": labels}


def collate(samples):
    return {name: torch.cat([torch.as_tensor(sample[name]) for sample in samples]) for name in samples[0]}


class Waits(transformers.TrainerCallback):
    def __init__(self, count):
        self.count, self.so_far = count, {}

    def on_step_end(self, args, state, control, **_):
        self.so_far[state.global_step] = self.count()

    def in_step(self, step):
        return self.so_far[step] - self.so_far[step - 1]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_run_with_a_bad_row_evaluates_resumes_and_adds_no_wait(device, precision, model, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(model("qwen3vl"))

    def train(name, is_attached, resume=None):
        AcceleratorState._reset_state(True)
        arguments = {precision: True, "logging_steps": 1, "report_to": "none", "remove_unused_columns": False}
        arguments.update(per_device_train_batch_size=1, gradient_accumulation_steps=2, per_device_eval_batch_size=1)
        arguments.update(save_steps=SAVED_STEP, eval_strategy="steps", eval_steps=SAVED_STEP, num_train_epochs=1)
        args = transformers.TrainingArguments(tmp_path / name, dataloader_num_workers=1, **arguments)
        args._n_gpu = 1  # or a machine with several would use DataParallel
        network = transformers.AutoModelForImageTextToText.from_pretrained(model("qwen3vl"))
        network.model.visual.requires_grad_(False)
        rows = Rows(processor, ROWS, BAD_ROW if is_attached else None)
        with counting_waits(device) as count:
            waits = Waits(count)
            trainer = transformers.Trainer(network, args, collate, rows, Rows(processor, 2), callbacks=[waits])
            trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
            if is_attached:
                trainfeed.attach(trainer)
            trainer.train(resume_from_checkpoint=resume)
        assert network.device.type == device
        history = trainer.state.log_history
        return {key: [entry[key] for entry in history if key in entry] for key in ("loss", "eval_loss")}, waits

    stock, stock_waits = train("stock", False)
    ours, waits = train("ours", True)
    assert ours["loss"][:2] == pytest.approx(stock["loss"][:2], rel=1e-2)
    assert len(ours["eval_loss"]) >= 1
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], rel=1e-2)
    logs = tmp_path / "ours" / "trainfeed"
    assert [(line["row"], line["action"]) for line in json_lines(logs / "rows.jsonl")] == [(BAD_ROW + 1, "skipped")]
    assert [epoch["trained"] for epoch in json_lines(logs / "epochs.jsonl")] == [ROWS - 1]
    assert [step["step"] for step in json_lines(logs / "steps.jsonl") if step["forward_s"] > 0] == [1, 2, 3, 4, 5]
    for step in (2, 3, 4):
        assert 0 < waits.in_step(step) <= stock_waits.in_step(step)

    resumed, waits = train("resumed", True, str(tmp_path / "ours" / f"checkpoint-{SAVED_STEP}"))
    assert list(waits.so_far) == [SAVED_STEP + 1]
    assert resumed["loss"] == pytest.approx(ours["loss"], rel=1e-3)
