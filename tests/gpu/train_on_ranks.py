"""Trains 13 numbered rows for two epochs under torchrun. Usage: train_on_ranks.py DEVICE FOLDER"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from support import absent

absent.import_trainfeed()

import trainfeed  # noqa: E402
from trainfeed.runtime.session import Session  # noqa: E402


def causal_model(trained):
    """Labels can switch a sample's loss off in such a model, so the ranks are evened out by fillers."""

    def note(module, args, kwargs):
        last = kwargs["labels"][:, -1]
        trained.extend(last[last != -100].tolist())

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=16, num_hidden_layers=1, **sizes))
    model.register_forward_pre_hook(note, with_kwargs=True)
    return model


class Backends(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        group = Session.find().world.group
        self.found = {"default": dist.get_backend(), "trainfeed": group and dist.get_backend(group)}


def main(device, folder):
    rows = [{"input_ids": torch.full([4], row), "labels": torch.full([4], row)} for row in range(13)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        ddp_backend="gloo" if device == "cpu" else None,
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=2,
        num_train_epochs=2,
        save_strategy="epoch",
        report_to="none",
    )
    trained, backends = [], Backends()
    trainer = transformers.Trainer(causal_model(trained), arguments, train_dataset=rows, callbacks=[backends])
    trainfeed.attach(trainer)
    trainer.train()
    seen = {"trained": trained, "steps": trainer.state.global_step, **backends.found}
    Path(folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
