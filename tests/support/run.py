"""What a finished run left behind."""

import json
import pickle
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from support.data import numbers_in


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Run:
    folder: Path
    output: Path
    code: int
    log: str

    @cached_property
    def _events(self):
        events = []
        for rank, path in enumerate(sorted(self.folder.glob("rank*.spy"))):
            with open(path, "rb") as file:
                while file.peek(1):
                    events.append({**pickle.load(file), "rank": rank})
        return events

    def batches(self, kind="train", epoch=None, after=-1):
        """As they reached the model: rank 0's, then rank 1's."""
        chosen = (event for event in self._events if event["kind"] == kind and epoch in (None, event["epoch"]))
        return [event["batch"] for event in chosen if event["step"] > after]

    def trained(self, kind="train", epoch=None, key="labels"):
        """How often each row carried loss."""
        return Counter(number for batch in self.batches(kind, epoch) for number in numbers_in(batch[key]))

    def rows_by_step(self):
        """For each step and rank, the rows that carried loss in each batch."""
        steps = {}
        for event in self._events:
            if event["kind"] == "train":
                batches = steps.setdefault(f"step {event['step']}", {}).setdefault(f"rank {event['rank']}", [])
                batches.append(numbers_in(event["batch"]["labels"]))
        return steps

    @property
    def notes(self):
        """From the function given to `Lab.probe`."""
        return [event["value"] for event in self._events if event["kind"] == "note"]

    def by_row(self):
        """At a batch size of 1."""
        return {number: batch for batch in self.batches() for number in numbers_in(batch["labels"])}

    def logged(self, name):
        return [e["logs"][name] for e in self._events if e["kind"] == "log" and e["rank"] == 0 and name in e["logs"]]

    @property
    def losses(self):
        return self.logged("loss")

    @property
    def checkpoints(self):
        return sorted(int(path.name.split("-")[1]) for path in self.output.glob("checkpoint-*"))

    def weights(self):
        from safetensors.numpy import load_file

        return load_file(self.output / f"checkpoint-{self.checkpoints[-1]}" / "model.safetensors")

    def lines(self, name):
        return json_lines(self.output / "trainfeed" / f"{name}.jsonl")

    def row_losses(self, split="train"):
        """As a user would open them."""
        import pandas

        table = pandas.read_parquet(self.output / "trainfeed" / "row_losses")
        return table[table.split == split]

    def ledger(self, *fields):
        return sorted(tuple(line.get(field) for field in fields) for line in self.lines("rows"))

    @property
    def summary(self):
        return json.loads((self.output / "trainfeed" / "summary.json").read_text())
