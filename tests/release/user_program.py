"""A program that uses each public name of releases 0.1.0 and 0.2.0, and writes down what it got.

Usage: user_program.py VIDEO MODEL OUTPUT
"""

import hashlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import trainfeed
from trainfeed import (
    Clip,
    DataError,
    HookError,
    ScheduleError,
    Settings,
    SettingsError,
    TrainfeedError,
    VideoError,
    VideoInfo,
    attach,
    probe_video,
    read_video,
)

SETTINGS = {
    "video_backend": "pyav",
    "video_sampling": "fast",
    "video_timeout": 7.0,
    "video_cache_dir": "/frames",
    "video_cache_gb": 3.0,
    "video_cache_format": "jpeg",
    "max_bad_rows": 4,
    "drop_last": True,
    "save_every_epochs": 0.5,
    "keep_packing_tail": False,
    "tune_loader": True,
    "linear_patch_embedding": None,
    "timing": False,
}


def of_clip(clip):
    pixels = [clip.data.shape, str(clip.data.dtype), hashlib.sha256(clip.data.tobytes()).hexdigest()]
    return [isinstance(clip, Clip), pixels, clip.indices, clip.timestamps, clip.backend]


def of_info(info):
    sizes = [info.num_frames, info.width, info.height]
    return [isinstance(info, VideoInfo), sizes, info.duration, info.fps, info.timestamps.tolist()]


def of_settings(settings):
    return {name: getattr(settings, name) for name in SETTINGS}


def caught_by(error):
    kinds = [TrainfeedError, DataError, HookError, ScheduleError, SettingsError, VideoError]
    return [kind.__name__ for kind in [*kinds, ValueError, RuntimeError, TypeError] if isinstance(error, kind)]


def failure(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return [caught_by(error), getattr(error, "source", None)]
    raise AssertionError(f"{function.__name__} took {args} and {kwargs}")


def use_the_reader(video):
    named = {"size": (32, 48), "sampling": "fast", "backend": "pyav", "threads": 1, "timeout": None}
    return {
        "probe": of_info(probe_video(video)),
        "probe bytes": of_info(probe_video(source=video.read_bytes(), timeout=30)),
        "every frame": of_clip(read_video(str(video))),
        "indices": of_clip(read_video(video, [70, 3, 3])),
        "by position": of_clip(read_video(video, None, 5, *named.values())),
        "by name": of_clip(read_video(source=io.BytesIO(video.read_bytes()), indices=None, num_frames=5, **named)),
        "own clip": of_clip(Clip(np.zeros((1, 2, 2, 3), np.uint8), [4], [0.16], "mine")),
        "own info": of_info(VideoInfo(2, 64, 48, 0.08, 25.0, np.array([0, 0.04]))),
        "missing": failure(probe_video, video.with_name("gone.mp4")),
        "out of range": failure(read_video, video, [9999]),
        "both": failure(read_video, video, [1], 1),
    }


def use_the_settings():
    by_position = Settings(*SETTINGS.values())
    return {
        "defaults": of_settings(Settings()),
        "by position": of_settings(by_position),
        "by name": Settings(**SETTINGS) == by_position,
        "as_dict": by_position.as_dict(),
        "loaded": of_settings(Settings.load({"timing": "no"}, {"TRAINFEED_MAX_BAD_ROWS": "3"})),
        "loaded by name": of_settings(Settings.load(values={"video_timeout": 5}, environ={})),
        "misspelt": failure(Settings.load, {"timming": True}),
    }


def use_the_errors():
    kinds = [TrainfeedError, DataError, HookError, ScheduleError, SettingsError, VideoError]
    made = [VideoError("why", "a.mp4"), VideoError(message="why", source="a.mp4"), VideoError("why")]
    return {
        "kinds": {kind.__name__: [str(kind("why")), caught_by(kind("why"))] for kind in kinds},
        "sources": [[str(error), error.source] for error in made],
    }


def use_attach(model, output):
    rows = [{"input_ids": torch.full((6,), number), "labels": torch.full((6,), number)} for number in range(10)]
    quiet = {"use_cpu": True, "report_to": "none", "logging_steps": 1, "save_strategy": "no", "save_only_model": True}
    arguments = transformers.TrainingArguments(output, per_device_train_batch_size=3, num_train_epochs=2, **quiet)
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    trainer = transformers.Trainer(network, arguments, train_dataset=rows)
    refusals = [failure(attach, "a trainer"), failure(attach, trainer=trainer, timming=True)]
    returned = attach(trainer, save_every_epochs=0.5)
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "refusals": refusals,
        "returned": returned,
        "losses": [entry["loss"] for entry in logged],
        "logged": dict.fromkeys(logged[0], True),
        "checkpoints": sorted(path.name for path in output.glob("checkpoint-*")),
        "stored plan": json.loads((output / "checkpoint-6" / "trainfeed_plan.json").read_text())["plan"],
        "plan": json.loads((output / "trainfeed" / "summary.json").read_text())["plan"],
    }


def use_what_0_2_0_added(video, model, output):
    import datasets

    global detach, refer_to_videos
    from trainfeed import detach, refer_to_videos
    from trainfeed.errors import CheckpointError, Stopped

    added = {"max_lost_frames": 0.5, "save_on_signal": True, "light_batches": False, "balance_steps": True}
    added.update(video_archives=("videos.zip",), fit_videos=True)
    datasets.Dataset.from_dict({"mp4": [video.read_bytes()]}).save_to_disk(output / "table")
    [reference] = refer_to_videos(datasets.load_from_disk(output / "table"), "mp4")["mp4"]
    (output / "reference.txt").write_text(reference)

    arguments = transformers.TrainingArguments(output / "detached", use_cpu=True, report_to="none", max_steps=1)
    network, row = transformers.AutoModelForCausalLM.from_pretrained(model), torch.arange(6)
    trainer = transformers.Trainer(network, arguments, train_dataset=[{"input_ids": row, "labels": row}])
    attach(trainer)
    detach(trainer)
    trainer.train()
    return {
        "defaults": {name: getattr(Settings(), name) for name in added},
        "settings": Settings(**added).as_dict(),
        "segment": of_clip(read_video(f"{video}#t=1,3", num_frames=4)),
        "reference": of_clip(read_video(f"{reference}#t=1,3", num_frames=4)),
        "faults": [VideoError("why").fault, VideoError("why", "a.mp4", fault="passing").fault],
        "errors": [caught_by(CheckpointError("why")), Stopped("why", 15).code],
        "logs after detach": (output / "detached" / "trainfeed").exists(),
    }


if __name__ == "__main__":
    video, model, output = map(Path, sys.argv[1:])
    results = {
        "reader": use_the_reader(video),
        "settings": use_the_settings(),
        "errors": use_the_errors(),
        "attach": use_attach(model, output),
    }
    if hasattr(trainfeed, "detach"):
        results["0.2.0"] = use_what_0_2_0_added(video, model, output)
    results["names"] = {name: name in globals() for name in trainfeed.__all__}
    (output / "results.json").write_text(json.dumps(results))
