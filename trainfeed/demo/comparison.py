"""Trains one tiny job three ways through the framework's stock command line, and shows where the time went."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import yaml
from rich.console import Console
from rich.table import Table

from trainfeed.demo.inputs import Config, make_video, repeat_video, tiny_config, write_rows
from trainfeed.errors import TrainfeedError
from trainfeed.report.summary import Summary
from trainfeed.runtime import console, json_files, packages

_VIDEOS, _SCENE_S, _SIZE, _FRAMES = 6, 10, (360, 640), 8
# The first run has only trainfeed's clock in it: the reader and the loader are stock.
RUNS: dict[str, Config] = {
    "stock reader": {"video_backend": "stock", "tune_loader": False},
    "trainfeed": {},
    "trainfeed, fast": {"video_sampling": "fast"},
}


def pick_framework(asked: str | None) -> str:
    """Return the framework that was asked for, or else the first installed one. Raise if the demo cannot run."""
    candidates = [asked] if asked else ["llamafactory", "swift"]
    installed = [name for name in candidates if packages.version_of(name)]
    if not installed:
        raise TrainfeedError("The demo needs a framework. Run: pip install llamafactory (or ms-swift qwen-vl-utils)")
    if importlib.util.find_spec("transformers.models.qwen3_vl") is None:
        raise TrainfeedError("The demo trains Qwen3-VL, which needs transformers 4.57 or later.")
    return installed[0]


def train(framework: str, config: Config, settings: Config, plugin: Path, variables: dict[str, str]) -> Summary:
    """Run the stock command line with trainfeed on, and return the run's summary."""
    output = Path(str(config["output_dir"]))
    file, log = output.with_suffix(".yaml"), output.with_suffix(".log")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRAINFEED_")}
    environment.update(
        variables, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", HF_DATASETS_CACHE=str(output.parent / "cache")
    )
    environment.setdefault("OMP_NUM_THREADS", "1")  # as on a GPU machine, the model leaves the cores to the loader
    if framework == "llamafactory":
        config = {**config, "trainfeed": settings or True, "overwrite_output_dir": True}
        command = ["llamafactory.cli", "train", str(file)]
    else:
        environment.update({f"TRAINFEED_{name.upper()}": str(value) for name, value in settings.items()})
        environment.update(MODELSCOPE_CACHE=environment["HF_DATASETS_CACHE"])
        command = ["swift.cli.main", "sft"]
        if str(packages.version_of("swift")).startswith("3."):
            config = {"train_type" if name == "tuner_type" else name: value for name, value in config.items()}
            command.append("--config")
        command += [str(file), "--custom_register_path", str(plugin)]
    file.write_text(yaml.safe_dump(config))
    with open(log, "w") as lines:
        process = subprocess.run([sys.executable, "-m", *command], env=environment, stdout=lines, stderr=lines)
    summary = json_files.read(output / json_files.FOLDER / "summary.json")
    if process.returncode or summary is None:
        raise TrainfeedError(f"The run failed. Its log ends:\n{log.read_text(errors='replace')[-3000:]}")
    return summary


def _make_rows(folder: Path, seconds: int) -> Path:
    scene, rows = make_video(folder / "scene.mp4", min(seconds, _SCENE_S), _SIZE), []
    for number in range(_VIDEOS):
        video = repeat_video(scene, folder / f"video_{number}.mp4", max(seconds // _SCENE_S, 1))
        turns = [{"role": "user", "content": "<video>What moves?"}, {"role": "assistant", "content": "Six squares."}]
        rows.append({"messages": turns, "videos": [str(video)]})
    return write_rows(folder / "rows.jsonl", rows)


def run(asked: str | None, kept: Path | None, seconds: int, plugin: Path) -> None:
    """Run the demo on videos of `seconds`, and print a table. The files stay in `kept`, if it is given."""
    framework = pick_framework(asked)
    from trainfeed.demo.models import make_model

    if kept and kept.exists() and (not kept.is_dir() or any(kept.iterdir())):
        raise TrainfeedError(f"{str(kept)!r} is not an empty folder. Give a new one.")
    table = Table("", "data wait", "compute", "other", "all steps", "loss", title=f"{_VIDEOS} videos of {seconds} s")
    with nullcontext(kept) if kept else tempfile.TemporaryDirectory(prefix="trainfeed-demo-") as name:
        folder = Path(name).absolute()
        console.say("Making a tiny Qwen3-VL and some videos")
        model = make_model("qwen3vl", folder / "model", real_token_ids=framework == "swift")
        rows = _make_rows(folder, seconds)
        for number, (title, settings) in enumerate(RUNS.items()):
            console.say(f"Training in {framework}: {title}")
            config = tiny_config(framework, "qwen3vl", model, rows, folder / f"run_{number}")
            config["save_strategy"] = "epoch"
            if framework == "llamafactory":
                config["video_maxlen"] = _FRAMES
            limits = {"FPS_MAX_FRAMES": str(_FRAMES), "VIDEO_MIN_TOKEN_NUM": "4", "VIDEO_MAX_TOKEN_NUM": "64"}
            totals = train(framework, config, settings, plugin, limits)["totals"]
            state = json.loads((folder / f"run_{number}" / f"checkpoint-{_VIDEOS}" / "trainer_state.json").read_text())
            parts = (totals["data_wait_s"], totals["compute_s"], totals["other_s"], totals["wall_s"])
            times = [f"{part:.1f} s" for part in parts]
            table.add_row(title, *times, f"{state['log_history'][-1]['loss']:.3f}")
    Console().print(table)
    if kept:
        console.say(f"Each run's report is in {str(kept / 'run_*' / json_files.FOLDER)!r}.")
