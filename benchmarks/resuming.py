"""Measure the time from the command to the end of the first step, when resuming early and late in an epoch."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from swift_ext.register import PLUGIN
from trainfeed.demo.comparison import pick_framework, train
from trainfeed.demo.inputs import tiny_config, write_rows
from trainfeed.demo.models import make_model

ROWS, BATCH, POINTS = 120_000, 100, (100, 100_000)
TURNS = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, framework = parser.parse_args().repeats, pick_framework(None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_model("text", folder / "model")
        rows = write_rows(folder / "rows.jsonl", [{"messages": TURNS}] * ROWS)

        def run(output, steps, **arguments):
            """Return the seconds until the last step ended."""
            config = tiny_config(framework, "text", model, rows, folder / output)
            config.update(per_device_train_batch_size=BATCH, max_steps=steps, logging_steps=100, **arguments)
            config.update(
                {"default_system": "s"} if framework == "llamafactory" else {"system": "s", "lazy_tokenize": True}
            )
            started = time.time()
            train(framework, config, {}, PLUGIN, {})
            last = json.loads((folder / output / "trainfeed" / "steps.jsonl").read_text().splitlines()[-1])
            assert last["step"] == steps
            return last["time"] - started

        for row in POINTS:
            run(f"to_{row}", row // BATCH, save_strategy="steps", save_steps=10**6)
        seconds = {row: [] for row in POINTS}
        for at in range(repeats):
            for row in POINTS:  # interleaved, so that a busy moment slows both
                checkpoint = folder / f"to_{row}" / f"checkpoint-{row // BATCH}"
                seconds[row].append(run(f"from_{row}_{at}", row // BATCH + 1, resume_from_checkpoint=str(checkpoint)))
    early, late = (statistics.median(seconds[row]) for row in POINTS)
    print(
        f"{framework}: {early:.1f} s from row {POINTS[0]:,}, {late:.1f} s from row {POINTS[1]:,}: {late / early:.2f}x"
    )


if __name__ == "__main__":
    main()
