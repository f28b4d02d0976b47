"""Runs inside a training process. Records each batch on its way into the model, and plants delays and faults."""

import functools
import json
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import torch


def _around(owner, name):
    def decorate(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return decorate


def record(**event):
    with open(Path(os.environ["SPY_FOLDER"]) / f"rank{os.environ.get('RANK', 0)}.spy", "ab") as file:
        file.write(pickle.dumps(event))  # in one write, or a loader worker's note may land in the middle of a batch


def _on_host(tensor):
    if hasattr(tensor, "floats"):  # pixels that are still in uint8, and must stay so
        tensor = tensor.floats()
    if tensor.device.type == "npu":
        tensor = sys.modules["torch_npu"].on_host(tensor)
    return tensor.cpu() if tensor.is_cuda else tensor


def _device_counts():
    return dict(getattr(sys.modules.get("torch_npu"), "counts", {}))


def tensors(inputs):
    items = inputs.items() if hasattr(inputs, "items") else ()
    found = {name: _on_host(value) for name, value in items if torch.is_tensor(value)}
    return {name: (value.float() if value.dtype == torch.bfloat16 else value).numpy() for name, value in found.items()}


class _Collator:
    def __init__(self, collate, plant):
        self.collate, self.plant, self.calls = collate, plant, 0

    def __call__(self, samples):
        self.calls += 1
        if self.calls == self.plant.get("stop_iteration_at"):
            raise StopIteration
        if self.calls == self.plant.get("stall_at"):
            time.sleep(self.plant["stall_s"])
        time.sleep(self.plant.get("data_s", 0))
        return self.collate(samples)


def install(trainer_class):
    plant = json.loads(os.environ["SPY_PLANT"])
    if plant.pop("only_rank", os.environ.get("RANK", "0")) != os.environ.get("RANK", "0"):
        plant = {}
    for name, value in plant.get("constants", {}).items():
        module, _, constant = name.rpartition(".")
        setattr(__import__(module, fromlist=[constant]), constant, value)

    if plant.get("no_flash_attention"):  # ms-swift's packing insists on it, and it needs a GPU
        from swift_ext.modules import swift_module

        swift_module("sft").SwiftSft.args_class._check_padding_free = lambda args: setattr(args, "padding_free", True)

    if "start_method" in plant:
        for library in ("multiprocessing", "multiprocess"):  # the loader's, and the dataset map's
            __import__(library).set_start_method(plant["start_method"], force=True)

    if plant.get("no_decoding_in_maps"):
        from trainfeed.video.open_video import Video

        @_around(Video, "read")
        def read(original, *args):
            assert not any(frame.filename.endswith("row_map.py") for frame in traceback.extract_stack())
            return original(*args)

    if "killed_by" in plant:
        from trainfeed.video.sources.source import Source

        @_around(Source, "identity")
        def run_out_of_memory(original, source):
            return os.kill(os.getpid(), 9) if source.name.endswith(plant["killed_by"]) else original(source)

    @_around(trainer_class, "train")
    def train(original, trainer, *args, **kwargs):
        if {"data_s", "stop_iteration_at", "stall_at"} & set(plant):
            trainer.data_collator = _Collator(trainer.data_collator, plant)
        if "model_s" in plant:
            trainer.model.register_forward_pre_hook(lambda *_: time.sleep(plant["model_s"]))
        return original(trainer, *args, **kwargs)

    @_around(trainer_class, "training_step")
    def training_step(original, trainer, model, inputs, *args, **kwargs):
        state = trainer.state
        if state.global_step + 1 == plant.get("kill_at"):
            os.kill(os.getpid(), 9)
        step, epoch = state.global_step + 1, int(state.epoch or 0) + 1
        record(kind="train", step=step, epoch=epoch, batch=tensors(inputs), device_counts=_device_counts())
        return original(trainer, model, inputs, *args, **kwargs)

    @_around(trainer_class, "prediction_step")
    def prediction_step(original, trainer, model, inputs, *args, **kwargs):
        record(kind="eval", step=trainer.state.global_step, epoch=0, batch=tensors(inputs))
        return original(trainer, model, inputs, *args, **kwargs)

    @_around(trainer_class, "log")
    def log(original, trainer, logs, *args, **kwargs):
        record(kind="log", logs=dict(logs))
        return original(trainer, logs, *args, **kwargs)

    @_around(trainer_class, "_save_rng_state")
    def save(original, *args, **kwargs):
        time.sleep(plant.get("save_s", 0))
        return original(*args, **kwargs)
