"""Makes the parts of a run's summary that come from its row losses: data sets, spikes and worst rows."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trainfeed.row_losses import spikes, store, worst_rows
from trainfeed.row_losses.columns import RowLosses
from trainfeed.runtime import machine
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.layout import ceil_div

MOST_ROWS, MOST_SPIKES = 500, 50
_POINTS, _ALL_POINTS = 100, 2400  # of one data set's curve, and of all curves
_BYTES_FOR_A_ROW = 80  # at the peak of an analysis
_TIMES_ITS_COST = 400


class RowAnalysis:
    """Keeps the latest analysis of a run. Each reads all rows, so during a run they come less often as it grows."""

    def __init__(self, log_folder: Path) -> None:
        self._log_folder, self._due = log_folder, 0.0
        self._versions: list[tuple[int, int]] = []  # of the files that were analysed
        self._found: Record = {"datasets": [], "spikes": [], "worst_rows": [], "row_losses": None}

    def update(self, may_put_off: bool) -> None:
        """Analyse the rows again if there are new ones. With `may_put_off`, not if that is too soon for its cost."""
        started = time.monotonic()
        if may_put_off and started < self._due:
            return
        versions = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, store.files_in(self._log_folder))]
        if versions == self._versions:
            return
        self._versions = versions
        if (needed := (len(versions) - 1) * store.ROWS_IN_A_FILE * _BYTES_FOR_A_ROW) > machine.free_memory() / 2:
            why = f"Reading all row losses needs {2 * needed / 1e9:.1f} GB of free memory. Use trainfeed report."
            self._found["row_losses"] = {**(self._found["row_losses"] or {}), "not_updated": why}
            return
        self._found = analyse(RowLosses.load(self._log_folder))
        self._due = started + _TIMES_ITS_COST * (time.monotonic() - started)

    def as_record(self, bad_rows: Mapping[str | None, int]) -> Record:
        """Return the summary's fields. `bad_rows` has the number of bad training rows in each file."""
        datasets, by_dataset = {one["file"]: one for one in self._found["datasets"]}, Counter[str | None]()
        for file, rows in bad_rows.items() if datasets else ():
            folders = (name for name in datasets if name and file and file.startswith(os.path.join(name, "")))
            by_dataset[file if file in datasets else next(folders, file)] += rows
        for file in by_dataset:  # none of its rows may be usable
            datasets.setdefault(file, {"file": file, "rows": 0, "tokens": 0, "loss": None, "curve": []})
        return {**self._found, "datasets": [{**one, "bad_rows": by_dataset[file]} for file, one in datasets.items()]}


def analyse(losses: RowLosses) -> Record:
    """Return the data sets, the spikes and the worst rows, and what they were made from."""
    about = {"measure": losses.measure, "rows": len(losses), "inexact_rows": losses.inexact}
    about.update(last_step=int(losses.step[-1]) if len(losses) else None, unreadable_files=losses.unreadable)
    return {
        "datasets": _datasets(losses) if len(losses) else [],
        # In GRPO a step trains on other generations than it makes, and a low reward causes no spike.
        "spikes": spikes.find(losses, MOST_SPIKES) if len(losses) and losses.measure == "loss" else [],
        "worst_rows": worst_rows.find(losses, MOST_ROWS) if len(losses) else [],
        "row_losses": about,
    }


def _datasets(losses: RowLosses) -> list[Record]:
    """Return each data set's totals and curve, the largest first. A value that is not finite is left out of means."""
    names, numbers = losses.by_dataset()
    rows, tokens = np.bincount(numbers), np.bincount(numbers, losses.tokens)
    first, steps = int(losses.step[0]), int(losses.step[-1] - losses.step[0]) + 1
    width = ceil_div(steps, max(min(_POINTS, _ALL_POINTS // len(names)), 2))  # steps in a point
    points = ceil_div(steps, width)
    cells, weights = numbers * points + (losses.step - first) // width, losses.weight * np.isfinite(losses.value)
    values = np.nan_to_num(losses.value, posinf=0, neginf=0) * weights.astype(np.float32)
    sums, totals = (np.bincount(cells, one, len(names) * points).reshape(-1, points) for one in (values, weights))
    found = []
    for number in np.argsort(-rows, kind="stable"):
        own, weight = sums[number], totals[number]
        curve = [
            {"step": first + min((at + 1) * width, steps) - 1, losses.measure: losses.shown(own[at] / weight[at])}
            for at in np.flatnonzero(weight).tolist()
        ]
        mean = {"loss": None, losses.measure: losses.shown(own.sum() / weight.sum()) if curve else None}
        size = {"rows": int(rows[number]), "tokens": int(tokens[number])}
        found.append({"file": names[number], **size, **mean, "curve": curve})
    return found
