"""What `group_by_video` costs in learning: validation loss against steps and time, for shuffled rows and for groups.

A tiny Qwen3-VL with random weights trains through `llamafactory-cli train`, in one thread. Each video has 16 questions
about its colours, stripes and flicker, so only the pixels give the answers, and one video's answers are correlated.
The validation videos are not trained on. A seed sets the first weights and the order. Time is the CPU time of the
training steps, reading included.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")

import av
import llamafactory.cli
import llamafactory.train.tuner
import numpy as np
import safetensors.numpy
import transformers
import yaml

from trainfeed.demo.inputs import tiny_config, write_rows
from trainfeed.demo.models import make_model

SIZES = (1, 4, 16)  # 1 leaves the rows shuffled
TRAINING_VIDEOS, VALIDATION_VIDEOS, SIDE, FRAMES = 120, 48, 64, 4
# The level of red, green and blue, the strongest and weakest of them, the brightness, the stripes, and the flicker.
# Each is asked for in two ways, with a run of its own letter, which a model that knows no language soon finds.
QUESTIONS = [(letter * 8 + "?", letter * 6 + ".") for letter in "RGBXNLHF"]
ANSWER_TOKENS = 3  # a letter, the end of the turn, and a new line
TRAINING = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 8,
    "num_train_epochs": 2,
    "learning_rate": 4e-3,
    "adam_beta2": 0.95,
    "lr_scheduler_type": "linear",
    "warmup_steps": 5,
    "freeze_vision_tower": False,
    "freeze_multi_modal_projector": False,
    "default_system": "s",
    "dataloader_num_workers": 0,
    "eval_dataset": "validation",
    "eval_strategy": "steps",
    "eval_steps": 20,
    "per_device_eval_batch_size": 32,
    "disable_tqdm": True,
}


def make_video(path, rng):
    """Write a video, and return its answer to each question, as a number below 3."""
    colour, (is_upright, flickers) = rng.uniform(40, 215, 3), rng.integers(0, 2, 2)
    stripes = np.tile(np.where(np.arange(SIDE) // 4 % 2, 20, -20), (SIDE, 1))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 2, options={"crf": "12"})
        stream.height, stream.width, stream.pix_fmt = SIDE, SIDE, "yuv420p"
        for frame in range(FRAMES):
            pixels = colour + (stripes if is_upright else stripes.T)[..., None] + flickers * (40 * (frame % 2) - 20)
            pixels = (pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    brightness = np.digitize(colour.mean(), [115, 140])
    return [*np.digitize(colour, [98, 157]), colour.argmax(), colour.argmin(), brightness, is_upright, flickers]


def make_rows(folder, name, videos, wordings, rng):
    rows = []
    for number in range(videos):
        facts = make_video(path := folder / f"{name}{number}.mp4", rng)
        for at, (questions, fact) in enumerate(zip(QUESTIONS, facts, strict=True)):
            answer = {"role": "assistant", "content": chr(ord("a") + 3 * at + fact)}
            turns = ([{"role": "user", "content": f"<video>{text}"}, answer] for text in questions[:wordings])
            rows += [{"messages": messages, "videos": [str(path)]} for messages in turns]
    return rows


def blind_loss(rows):
    """Return the lowest loss that a model can have on these rows without seeing the videos."""
    pairs = Counter(tuple(turn["content"] for turn in row["messages"]) for row in rows)
    asked = Counter(row["messages"][0]["content"] for row in rows)
    return -sum(n * np.log(n / asked[question]) for (question, _), n in pairs.items()) / len(rows) / ANSWER_TOKENS


def draw_weights(model, seed):
    """Draw the matrices again, scaled by their fan-in. With transformers' default, a narrow model learns slowly."""
    file, rng = model / "model.safetensors", np.random.default_rng(seed)
    weights = dict(sorted(safetensors.numpy.load_file(file).items()))
    for name, weight in weights.items():
        if weight.ndim > 1:
            spread = (2 if "embed_tokens" in name else 1) / np.sqrt(weight[0].size)
            weights[name] = rng.normal(0, spread, weight.shape).astype(np.float32)
    safetensors.numpy.save_file(weights, file, {"format": "pt"})


class Curve(transformers.TrainerCallback):
    def __init__(self):
        self.points, self._seconds, self._since = {}, 0.0, 0.0

    def on_train_begin(self, *_, **__):
        self._since = time.process_time()

    def on_step_end(self, *_, **__):
        self._seconds, self._since = self._seconds + time.process_time() - self._since, time.process_time()

    def on_evaluate(self, args, state, control, metrics, **_):
        self.points[state.global_step] = state.global_step, self._seconds, metrics["eval_loss"]
        self._since = time.process_time()


def train(config, result):
    """In a forked process, run the stock command line."""
    log = os.open(result.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    transformers.trainer.DEFAULT_CALLBACKS.append(curve := Curve())
    sys.argv = ["llamafactory-cli", "train", str(config)]
    llamafactory.cli.main()
    result.write_text(json.dumps(list(curve.points.values())))


def run(folder, common, size, seed):
    """Return a run's step, seconds and validation loss at each evaluation."""
    name = f"size{size}-seed{seed}"
    config, result = folder / f"{name}.yaml", folder / f"{name}.json"
    own = {"seed": seed, "output_dir": str(folder / name), "trainfeed": {"group_by_video": size}}
    config.write_text(yaml.safe_dump({**common, **own}))
    process = multiprocessing.get_context("fork").Process(target=train, args=(config, result))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(result.with_suffix(".log").read_text()[-3000:])
    points = json.loads(result.read_text())
    print(name, " ".join(f"{step}: {loss:.3f} ({seconds:.0f} s)" for step, seconds, loss in points), flush=True)
    return points


def print_table(title, labels, losses):
    """`losses` has, for each size, a value for each seed and label. NaN is a time outside a run's evaluations."""
    print(f"\n| {title} | " + " | ".join("Shuffled" if size == 1 else f"Groups of {size}" for size in losses) + " |")
    print("|---" * (len(losses) + 1) + "|")
    for at, label in enumerate(labels):
        cells = (values[:, at] for values in losses.values())
        texts = ["" if np.isnan(c).any() else f"{c.mean():.3f} ({c.min():.3f} to {c.max():.3f})" for c in cells]
        print(f"| {label:.0f} | " + " | ".join(texts) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        rows = write_rows(folder / "training.jsonl", make_rows(folder, "training", TRAINING_VIDEOS, 2, rng))
        write_rows(folder / "validation.jsonl", held_out := make_rows(folder, "validation", VALIDATION_VIDEOS, 1, rng))
        print(f"Without the pixels, the lowest possible loss is {blind_loss(held_out):.3f}.", flush=True)
        model = make_model("qwen3vl", folder / "model", real_token_ids=False)
        common = {**tiny_config("llamafactory", "qwen3vl", model, rows, folder), **TRAINING}
        common.update(tokenized_path=str(folder / "tokens"), cache_dir=str(folder / "cache"))
        runs = {size: [] for size in options.sizes}
        for seed in range(options.seeds):
            draw_weights(model, seed)
            for size, own in runs.items():
                own.append(run(folder, common, size, seed))
    curves = {size: np.array(own) for size, own in runs.items()}  # by seed, by evaluation: step, seconds, loss
    steps = next(iter(curves.values()))[0, :, 0]
    print_table("Step", steps, {size: curve[..., 2] for size, curve in curves.items()})
    # At each size's end, and halfway there. A run that has ended keeps its last loss.
    ends = [curve[:, -1, 1].mean() for curve in curves.values()]
    times = sorted({*np.ceil(ends), *np.ceil(np.divide(ends, 2))})
    by_time = {
        size: np.array([np.interp(times, seed[:, 1], seed[:, 2], left=np.nan) for seed in curve])
        for size, curve in curves.items()
    }
    print_table("CPU seconds", times, by_time)
    print("\nSeconds for all steps:", ", ".join(f"{end:.1f} at {size}" for size, end in zip(curves, ends, strict=True)))


if __name__ == "__main__":
    main()
