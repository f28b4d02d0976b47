"""A real Trainer on real ranks, with a model of one weight for each row. A run takes a fraction of a second."""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import trainfeed
from support.lab import free_port
from support.run import json_lines

_TIMEOUT_S = 200
# Here, or each forked rank would import them again, which takes longer than its run.
_IMPORTS = ["transformers.trainer", "torch._dynamo", "datasets", "trainfeed.trainer.attachment"]


class Model(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(rows))
        self.carried = []

    def can_generate(self):
        return True

    def forward(self, input_ids, labels):
        rows = labels[labels != -100]
        self.carried += rows.tolist()
        return {"loss": self.weight[rows].sum() / max(len(rows), 1) + 0 * self.weight.sum()}


@dataclass
class Rows(torch.utils.data.Dataset):
    """`faults` maps a row to the epochs in which it fails, counting from 1. Odd rows fail in the collator."""

    count: int
    faults: dict = field(default_factory=dict)
    epoch: int = 0

    def __len__(self):
        return self.count

    def _read(self, row):
        if self.epoch in self.faults.get(row, ()):
            raise trainfeed.VideoError(f"Cannot read video '{row}.mp4'", f"{row}.mp4", fault="absent")

    def __getitem__(self, row):
        if row % 2 == 0:
            self._read(row)
        return {"input_ids": [row], "labels": [row]}

    def collate(self, samples):
        for sample in samples:
            self._read(sample["input_ids"][0])
        return {name: torch.tensor([sample[name] for sample in samples]) for name in ("input_ids", "labels")}


class _Recorder(transformers.TrainerCallback):
    def __init__(self, rows, file, stop_at):
        self.rows, self.file, self.stop_at = rows, file, stop_at

    def on_train_begin(self, args, state, control, **_):
        self.rows.epoch = int(state.epoch or 0)

    def on_epoch_begin(self, args, state, control, **_):
        self.rows.epoch += 1

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.rate = optimizer.param_groups[0]["lr"]

    def on_step_end(self, args, state, control, model, **_):
        step = {"step": state.global_step, "epoch": self.rows.epoch, "rows": model.carried, "rate": self.rate}
        with open(self.file, "a") as file:
            print(json.dumps(step), file=file)
        model.carried = []
        if state.global_step == self.stop_at:
            control.should_save = control.should_training_stop = True


def _rank(folder, rows, place, arguments, settings, resume, stop_at, prepare):
    gc.freeze()  # or this fork and its workers copy every page that the collector walks
    os.environ.update(place)
    os.dup2(log := os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    try:
        common = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "optim": "sgd"}
        args = transformers.TrainingArguments(**{"output_dir": folder.parent / "out", **common, **arguments})
        recorder = _Recorder(rows, folder / f"rank{os.environ.get('RANK', 0)}.jsonl", stop_at)
        trainer = transformers.Trainer(Model(rows.count), args, rows.collate, rows, callbacks=[recorder])
        trainfeed.attach(trainer, **{"timing": False, **settings})
        if prepare:
            prepare(trainer)
        trainer.train(resume_from_checkpoint=resume and str(resume))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    for worker in multiprocessing.active_children():  # a persistent one would take 5 s to miss its parent
        worker.kill()
    os._exit(0)


@dataclass
class ToyRun:
    output: Path
    steps: dict  # by number: its epoch, its learning rate, and the rows of all ranks
    log: str

    def trained(self, epoch):
        return Counter(row for step in self.steps.values() if step["epoch"] == epoch for row in step["rows"])

    def lines(self, name):
        return json_lines(self.output / "trainfeed" / f"{name}.jsonl")

    @property
    def checkpoint(self):
        return self.output / f"checkpoint-{max(self.steps)}"


def train(
    folder,
    rows,
    ranks=1,
    batch=1,
    accumulation=1,
    *,
    resume=None,
    stop_at=None,
    settings=None,
    prepare=None,
    ok=True,
    **arguments,
):
    """Runs in one `folder` share their output_dir. `stop_at` is a step at which to save and stop."""
    for name in _IMPORTS:
        importlib.import_module(name)
    own = folder / f"start{len(list(folder.glob('start*')))}"
    own.mkdir(parents=True)
    arguments.update(per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation)
    shared = {}
    if ranks > 1:
        arguments.update(ddp_backend="gloo")
        shared = {
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        shared.update(GLOO_SOCKET_IFNAME="lo", ACCELERATE_TORCH_DEVICE="cpu")
    processes = []
    for rank in range(ranks):
        place = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items() if shared}
        job = own, rows, place, arguments, settings or {}, resume, stop_at, prepare
        processes.append(multiprocessing.get_context("fork").Process(target=_rank, args=job))
        processes[-1].start()
    for process in processes:
        process.join(_TIMEOUT_S)
        process.kill()
    log = (own / "log").read_text()
    assert [process.exitcode for process in processes] == [0 if ok else 1] * ranks, log[-5000:]

    steps = {}
    for step in (step for file in sorted(own.glob("rank*.jsonl")) for step in json_lines(file)):
        known = steps.setdefault(step["step"], {**step, "rows": []})
        known["rows"] = sorted(known["rows"] + step["rows"])
    return ToyRun(folder / "out", steps, log)
