"""Measure what `balance_steps` saves: in padded tokens, with the real batch sampler, and in time on two real ranks.

The lengths come from the video sizes in --sizes. Without that file, the sizes are drawn with a fixed seed.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import transformers

import trainfeed
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.balancer import Balancer
from trainfeed.balance.lengths import Lengths
from trainfeed.loader.sampler import ExactBatchSampler, ShardingSpec
from trainfeed.rows.preprocessing.provenance import Provenance
from trainfeed.rows.samples import Samples
from trainfeed.runtime.distributed import World
from trainfeed.runtime.session import Session
from trainfeed.schedule.layout import Layout
from trainfeed.schedule.plan import Plan

# Each framework's defaults for Qwen3-VL: the most frames, and the most pixels in one. Both take 2 frames a second.
DEFAULTS = {"LLaMA-Factory": (128, 256 * 256), "ms-swift": (768, 768 * 32 * 32)}
VIDEO_FPS, TOKEN_SIDE, TEXT_TOKENS = 30, 32, 50
ROWS, DRAWN_VIDEOS = 51_200, 1500
ACCUMULATION = 8  # on two real ranks
CASES = [
    ((8, 8, 1), BalanceRules("samples", "", lockstep=True)),
    ((8, 4, 2), BalanceRules("samples", "", lockstep=True)),
    ((8, 4, 2), BalanceRules("batches", "", lockstep=True)),
    ((8, 8, 1), BalanceRules("samples", "")),
    ((8, 4, 2), BalanceRules("samples", "")),
    ((8, 4, 2), BalanceRules("batches", "")),
]


def video_sizes(file):
    """Return the frames, width and height of each video: from a CSV file with those columns, or else drawn."""
    if file:
        with open(file, newline="") as lines:
            return [[int(row[name]) for name in ("frames", "width", "height")] for row in csv.DictReader(lines)]
    rng = np.random.default_rng(0)
    seconds = rng.lognormal(math.log(35), 0.6, DRAWN_VIDEOS).clip(5, 180)
    shapes = rng.choice([(640, 360), (640, 480), (360, 640)], DRAWN_VIDEOS)
    return np.column_stack([seconds * VIDEO_FPS, shapes]).astype(int).tolist()


def token_counts(sizes, framework):
    """Return each video's tokens at the framework's defaults. A token covers 32 x 32 pixels of two frames."""
    most_frames, most_pixels = DEFAULTS[framework]
    counts = []
    for frames, width, height in sizes:
        pairs = max(min(frames * 2 // VIDEO_FPS, most_frames) // 2, 2)
        scale = min(math.sqrt(most_pixels / (width * height)), 1)
        counts.append(pairs * round(width * scale / TOKEN_SIDE) * round(height * scale / TOKEN_SIDE) + TEXT_TOKENS)
    return np.array(counts)


def batch_samplers(tokens, shape, rules, strided, modalities=None):
    """Yield the batch sampler of each rank, all over one shuffle."""
    ranks, accumulation, batch_size = shape
    layout = Layout(len(tokens), ranks, batch_size, False, strided)
    order = np.random.default_rng(0).permutation(len(tokens)).tolist()
    dataset = datasets.Dataset.from_dict({"length": tokens})
    lengths = Lengths(
        Session(trainfeed.Settings()), World(), Samples(dataset), Provenance().row_ids_of(dataset, True), None
    )
    for rank in range(ranks):
        sampler = ExactBatchSampler(
            ShardingSpec(layout, rank, order, lambda _: order), len(tokens), World(), lambda _: ()
        )
        if rules:
            plan = Plan(layout, layout.batches, ranks, batch_size, accumulation, 1)
            sampler.balancer = Balancer(rules, plan, lengths, modalities, World())
        yield sampler


def waited_for(tokens, shape, rules, lockstep, strided):
    """Return the padded tokens that the steps wait for, counted from the batches that each rank gets."""
    padded = [
        [len(batch) * max(tokens[slot.index] for slot in batch) for batch in sampler]
        for sampler in batch_samplers(tokens, shape, rules, strided)
    ]
    by_step = np.reshape(padded, (shape[0], -1, shape[1]))
    return by_step.max(axis=0).sum() if lockstep else by_step.sum(axis=2).max(axis=0).sum()


def count_tokens(sizes):
    print("| Ranks x accumulation x batch | Ranks meet | What moves |", " | ".join(DEFAULTS), "|")
    for shape, rules in CASES:
        cells = []
        for framework in DEFAULTS:
            tokens, strided = np.resize(token_counts(sizes, framework), ROWS), framework == "ms-swift"
            before, after = (waited_for(tokens, shape, each, rules.lockstep, strided) for each in (None, rules))
            cells.append(f"{before / after:.2f} ({before * shape[0] / tokens.sum():.2f})")
        when = "in every micro-batch" if rules.lockstep else "once a step"
        print("|", " | ".join([" x ".join(map(str, shape)), when, rules.moves, *cells]), "|")


def time_arranging(sizes):
    videos = np.resize(token_counts(sizes, "ms-swift"), ROWS)
    has_video = np.arange(ROWS) % 20 > 0
    kinds = {"video": (videos, None), "5% text": (np.where(has_video, videos, TEXT_TOKENS), has_video.astype(np.int64))}
    shapes, slowest = ((64, 8, 1), (8, 64, 1), (8, 8, 8), (2, 128, 2), (1, 64, 8)), {}
    for shape, kind in itertools.product(shapes, kinds):
        tokens, modalities = kinds[kind]
        for lockstep, pads in itertools.product((True, False), repeat=2):
            rules = BalanceRules("samples", "", lockstep=lockstep, pads=pads)
            sampler = next(batch_samplers(tokens, shape, rules, True, modalities))
            order, seconds = sampler.preview()[1], []
            for first_batch in range(0, sampler.layout.batches, shape[1]):
                started = time.perf_counter()
                sampler.balancer.arranged(sampler.layout.positions(first_batch, shape[1]), order, 0)
                seconds.append(time.perf_counter() - started)
            slowest[shape, kind] = max(slowest.get((shape, kind), 0), statistics.median(seconds))
    for (shape, kind), seconds in slowest.items():
        print(f"Arranging {' x '.join(map(str, shape))}, {kind}, under the slowest rules: {seconds * 1000:.2f} ms")


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        self.marks.append(time.perf_counter())


def step_seconds(dataset, lockstep, balanced, folder):
    """Return the time of each step of a real two-layer Qwen2, which keeps one core busy."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2}
    transformers.set_seed(0)
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=64, num_hidden_layers=2, **sizes))
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=1,
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": lockstep}},
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    stopwatch = Stopwatch()
    trainer = transformers.Trainer(model, args, train_dataset=dataset, callbacks=[stopwatch])
    trainer.remove_callback(transformers.PrinterCallback)
    with contextlib.redirect_stderr(io.StringIO()):  # each run's plan
        trainfeed.attach(trainer, balance_steps=balanced, timing=False)
        trainer.train()
    return np.diff(stopwatch.marks)


def as_one_rank(sizes, steps, repeats):
    """Time the same steps in each repeat. Other work on the machine only adds time, so each step's fastest counts."""
    rows = [[1] * count for count in token_counts(sizes, "ms-swift")[: steps * 2 * ACCUMULATION] // 32]
    dataset = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    with tempfile.TemporaryDirectory() as folder:
        for lockstep in (True, False):
            runs = [[step_seconds(dataset, lockstep, on, folder) for on in (False, True)] for _ in range(repeats)]
            off, on = np.min(runs, axis=0).mean(axis=1)
            if World.of_launcher().is_rank0:
                saved = json.loads(Path(folder, "trainfeed", "summary.json").read_text())["plan"]["balance"]["saved"]
                when = "in every micro-batch" if lockstep else "once a step"
                print(f"Two ranks that meet {when}: a step takes {off:.3f} s off, {on:.3f} s on: {off / on:.2f}x")
                print(f"  in tokens: {1 / (1 - saved):.2f}x")
                print("  each turn:", ", ".join(f"{sum(before) / sum(after):.2f}x" for before, after in runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=Path, help="a CSV file with the columns frames (at 30 fps), width and height")
    parser.add_argument("--only", choices=["tokens", "arranging", "ranks"])
    parser.add_argument("--steps", type=int, default=8, help="of each run on two ranks")
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    sizes = video_sizes(options.sizes)
    if "RANK" in os.environ:
        as_one_rank(sizes, options.steps, options.repeats)
        return
    if options.only in (None, "tokens"):
        count_tokens(sizes)
    if options.only in (None, "arranging"):
        time_arranging(sizes)
    if options.only in (None, "ranks"):
        launch_two_ranks()


def launch_two_ranks():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_TORCH_DEVICE": "cpu"}
    subprocess.run([*launch, *sys.argv], env={**os.environ, **variables}, check=True)


if __name__ == "__main__":
    main()
