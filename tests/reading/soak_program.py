"""Trains a model of one weight on videos, and writes down what its processes hold.

Usage: soak_program.py ROWS OUTPUT EPOCHS WORKERS PERSISTENT
"""

import contextlib
import json
import sys
from pathlib import Path

import datasets
import psutil
import torch
import transformers
from transformers import video_utils

import trainfeed
from trainfeed.runtime.session import Session

rows, output, epochs, workers, persistent = sys.argv[1:]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, labels, brightness):
        return {"loss": ((self.weight * brightness - 1) ** 2 * (labels != -100).any()).sum()}


def collate(samples):
    videos = [video_utils.load_video(sample["videos"][0], num_frames=2, backend="pyav")[0] for sample in samples]
    return {
        "input_ids": torch.tensor([sample["input_ids"] for sample in samples]),
        "labels": torch.tensor([sample["labels"] for sample in samples]),
        "brightness": torch.tensor([video.mean() / 255 for video in videos]),
    }


def holdings(process):
    files = 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            files += "/torch_" not in str(link.readlink())  # the batches that wait in the loader's queue come and go
    return {"memory": process.memory_info().rss, "threads": process.num_threads(), "files": files}


class Census(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step % 5:
            return
        main, scratch = psutil.Process(), list(Path(Session.current().heartbeat.folder).rglob("*"))
        line = {"epoch": int(state.epoch - 1e-9) + 1, "main": holdings(main), "workers": [], "scratch": len(scratch)}
        for worker in main.children():
            with contextlib.suppress(psutil.Error, OSError):
                line["workers"].append(holdings(worker))
        with open(Path(output) / "census.jsonl", "a") as file:
            print(json.dumps(line), file=file)


arguments = transformers.TrainingArguments(
    output,
    num_train_epochs=int(epochs),
    per_device_train_batch_size=1,
    dataloader_num_workers=int(workers),
    dataloader_persistent_workers=persistent == "True",
    remove_unused_columns=False,
    save_strategy="no",
    logging_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
videos = json.loads(Path(rows).read_text())
data = datasets.Dataset.from_list([{"videos": [video], "input_ids": [1, 2], "labels": [1, 2]} for video in videos])
trainer = transformers.Trainer(Model(), arguments, collate, data, callbacks=[Census])
trainfeed.attach(trainer, video_timeout=0.3, max_bad_rows=len(videos))
trainer.train()
