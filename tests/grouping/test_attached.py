"""`group_by_video` through `attach`, with a script's own collator."""

import datasets
import pytest
import torch
import transformers
from support.lab import TRANSFORMERS

import trainfeed

pytestmark = [pytest.mark.contract, pytest.mark.skipif(TRANSFORMERS < (4, 57), reason="share_prefix needs 4.57")]


@pytest.mark.slow("swift", "old")
def test_merged_passes_train_the_weights_of_the_plain_trainer(model, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(model("qwen3vl"))
    rows = [{"videos": [str(row // 3)], "prompt": "<video>" + "ab"[row % 2] * (2 + row % 5)} for row in range(12)]

    def frames(name):
        return torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(int(name)))

    def train(settings):
        batches = []

        def collate(samples):
            batches.append(len(samples))
            batch = processor(
                text=[
                    row["prompt"].replace("<video>", "<|vision_start|><|video_pad|><|vision_end|>") for row in samples
                ],
                videos=[frames(row["videos"][0]) for row in samples],
                video_metadata=[{"total_num_frames": 2, "fps": 2, "frames_indices": [0, 1]} for _ in samples],
                do_sample_frames=False,
                padding=True,
                return_tensors="pt",
            )
            is_answer = torch.isin(batch["input_ids"], torch.tensor(processor.tokenizer.encode("ab")))
            return {**batch, "labels": batch["input_ids"].where(is_answer, -100)}

        # One step, and one row in each micro-batch, so that the order does not matter.
        arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12, "num_train_epochs": 1}
        arguments.update(use_cpu=True, report_to="none", save_strategy="no", remove_unused_columns=False)
        args = transformers.TrainingArguments(tmp_path, optim="sgd", learning_rate=1, max_grad_norm=1e9, **arguments)
        network = transformers.AutoModelForImageTextToText.from_pretrained(model("qwen3vl"))
        before = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
        trainer = transformers.Trainer(network, args, collate, datasets.Dataset.from_list(rows))
        if settings:
            trainfeed.attach(trainer, **settings)
        trainer.train()
        trainfeed.detach(trainer)
        return torch.nn.utils.parameters_to_vector(network.parameters()).detach() - before, batches

    (plain, _), (grouped, batches) = train(None), train({"group_by_video": 4})
    assert batches == [3] * 4
    assert (grouped - plain).norm() <= 1e-5 * plain.norm()
