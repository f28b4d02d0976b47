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


def open_files(process):
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            target = str(link.readlink())
            if "/torch_" not in target:  # the batches that wait in the loader's queue come and go
                yield link.name, target


class Census(transformers.TrainerCallback):
    """Counts only what was there at the last census too, since a read that is under way holds files and a thread."""

    def __init__(self):
        self.last_seen = {}

    def count_lasting(self, kind, things):
        before, self.last_seen[kind] = self.last_seen.get(kind), set(things)
        return None if before is None else len(before & self.last_seen[kind])

    def holdings(self, process):
        return {
            "memory": process.memory_info().rss,
            "threads": self.count_lasting((process.pid, "threads"), (thread.id for thread in process.threads())),
            "files": self.count_lasting((process.pid, "files"), open_files(process)),
        }

    def on_step_end(self, args, state, control, **_):
        if state.global_step % 5:  # the workers are at most so many steps ahead, so no read spans two censuses
            return
        main = psutil.Process()
        line = {
            "epoch": int(state.epoch - 1e-9) + 1,
            "scratch": self.count_lasting("scratch", Path(Session.current().heartbeat.folder).rglob("*")),
            "main": self.holdings(main),
            "workers": [],
        }
        for worker in main.children():
            with contextlib.suppress(psutil.Error, OSError):
                line["workers"].append(self.holdings(worker))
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
