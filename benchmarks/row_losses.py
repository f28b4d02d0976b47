"""Measures what `row_losses` costs: in a step, on the disk, and in the report of a large run.

A step: one run switches recording off in every second step, and each pair of steps gives a ratio of CPU times. Writing
and analysing happen only now and then, so their own CPU time is added as a share of the run's.
The report: `trainfeed report` on a made-up run, in a process of its own.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trainfeed.row_losses import analysis, store
from trainfeed.row_losses.store import RowLoss, RowLossWriter
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog
from trainfeed.runtime import json_files
from trainfeed.runtime.patching import Patches

# The vocabulary, the width, and the tokens of a row. All but 8 tokens have a label, which is the most work for us.
MODELS = {
    "A small vocabulary": (1000, 256, 128),
    "Qwen's vocabulary, 39 MB of logits": (151_936, 64, 32),
    "Qwen's vocabulary, 29 MB of logits": (151_936, 64, 24),  # glibc takes blocks under 32 MiB from its heap
}
BATCH, ACCUMULATION = 2, 4
STEP_ROWS, DATASETS = 64, 8


def step_cost(folder: Path, vocabulary: int, width: int, length: int, pairs: int) -> str:
    import torch
    import transformers

    import trainfeed
    from trainfeed.loader import metadata

    torch.set_num_threads(1)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=vocabulary, num_hidden_layers=2, **sizes))
    tokens = np.random.default_rng(0).integers(vocabulary, size=((2 * pairs + 2) * BATCH * ACCUMULATION, length))
    rows = [{"input_ids": ids, "labels": [-100] * 8 + ids[8:]} for ids in tokens.tolist()]
    arguments = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATION, "optim": "sgd"}
    arguments.update(num_train_epochs=1, logging_steps=1, save_strategy="no", report_to="none", use_cpu=True)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **arguments), train_dataset=rows)
    trainfeed.attach(trainer)
    starts, occasional_s, is_on = [], [], [True]

    def begin_step(original, lifecycle):
        original(lifecycle)  # it may update the report, which both kinds of step would pay for alike
        is_on[0] = lifecycle.row_losses.is_on = len(starts) % 4 in (0, 3)  # on and off take turns at coming first
        starts.append(time.thread_time())

    def timed(original, *args, **kwargs):
        started = time.thread_time()
        original(*args, **kwargs)
        occasional_s.append(time.thread_time() - started)

    with Patches() as patches, contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        patches.wrap(trainfeed.trainer.lifecycle.Lifecycle, "begin_step", begin_step)
        patches.wrap(metadata, "_labels_of", lambda original, *args: original(*args) if is_on[0] else [np.zeros(0)])
        patches.wrap(RowLossWriter, "flush", timed)
        patches.wrap(analysis.RowAnalysis, "update", timed)
        trainer.train()
    steps = np.diff(starts)[: 2 * pairs].reshape(-1, 2)[1:]  # the first pair warms up
    ratios = [(second / first if number % 2 == 0 else first / second) for number, (first, second) in enumerate(steps)]
    rng = np.random.default_rng(0)
    low, high = np.quantile([np.median(rng.choice(ratios, len(ratios))) for _ in range(1000)], [0.025, 0.975])
    return (
        f"a step of {np.median(steps):.2f} s; recording adds {statistics.median(ratios) - 1:+.2%} "
        f"({low - 1:+.2%} to {high - 1:+.2%}), and writing and analysing {sum(occasional_s) / steps.sum():.2%}"
    )


def make_run(folder: Path, rows: int) -> None:
    """Write the logs of one epoch, so that all rows differ."""
    rng, steps = np.random.default_rng(0), rows // STEP_ROWS
    catalog = RowCatalog([DataSource(f"/data/set_{n}.jsonl", -(-rows // DATASETS)) for n in range(DATASETS)])
    order, writer = rng.permutation(rows), RowLossWriter(folder, catalog)
    ids, tokens = (order % DATASETS << ROW_BITS) + order // DATASETS, rng.integers(2, 300, rows)
    losses = (1 + 3 * np.exp(-np.arange(rows) / 5000)) * rng.gamma(tokens, 1 / tokens)
    losses[rng.integers(rows, size=20)] = 100
    for step in range(1, steps + 1):
        own = zip(*(one[(step - 1) * STEP_ROWS :][:STEP_ROWS].tolist() for one in (ids, tokens, losses)), strict=True)
        entries = [RowLoss(*row, step=step, rank=at // 8, batch=at % 8 + 1) for at, row in enumerate(own)]
        writer.append(entries, {step: rng.lognormal(0, 0.2)})
    writer.flush()
    times = {"data_wait_s": 0.01, "data_wait_mean_s": 0.01, "compute_s": 2.0, "other_s": 0.0, "wall_s": 2.01}
    lines = ({"step": n, "time": 2.0 * n, **times, "samples": STEP_ROWS, "tokens": 64_000} for n in range(1, steps + 1))
    json_files.JsonLinesLog(folder / "steps.jsonl").append(lines)
    means = losses[: steps * STEP_ROWS].reshape(steps, -1).mean(axis=1).tolist()
    json_files.JsonLinesLog(folder / "losses.jsonl").append({"step": n, "loss": x} for n, x in enumerate(means, 1))
    json_files.write(folder / "run.json", {"framework": "ms-swift", "status": "finished"})


def report_cost(folder: Path, rows: int) -> str:
    subprocess.run([sys.executable, __file__, "--make", folder, "--rows", str(rows)], check=True)
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "trainfeed", "report", folder], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    assert status == 0 and json_files.read(folder / "summary.json")["row_losses"]["rows"] == rows
    return (
        f"{sum(path.stat().st_size for path in store.files_in(folder)) / rows:.1f} bytes a row; the report takes "
        f"{seconds:.1f} s and {usage.ru_maxrss * 1024 / 1e6:.0f} MB, and its page has "
        f"{(folder / 'report.html').stat().st_size / 1e3:.0f} kB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100, help="pairs of steps for each model")
    parser.add_argument("--rows", type=int, nargs="+", default=[1024, 10_000_000], help="multiples of 64")
    parser.add_argument("--make", type=Path, help="only write a made-up run to this folder")
    args = parser.parse_args()
    if args.make:
        make_run(args.make, args.rows[0])
        return
    with tempfile.TemporaryDirectory() as folder:
        for rows in args.rows:  # first, since a child's peak memory starts from its parent's
            print(f"{rows:,} rows: {report_cost(Path(folder, str(rows)), rows)}", flush=True)
        for name, shape in MODELS.items() if args.pairs else ():
            print(f"{name}: {step_cost(Path(folder, name), *shape, args.pairs)}", flush=True)


if __name__ == "__main__":
    main()
