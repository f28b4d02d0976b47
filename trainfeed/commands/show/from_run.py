"""Chooses rows from a run's row losses, for `--step` and `--worst`, and finds them in the config's data."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainfeed.errors import TrainfeedError
from trainfeed.report.summary import find_run
from trainfeed.row_losses import worst_rows
from trainfeed.row_losses.columns import RowLosses
from trainfeed.row_losses.store import stored_name
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog
from trainfeed.runtime.console import count
from trainfeed.runtime.json_files import Record

MOST_ROWS = 100


@dataclass
class RowsOfRun:
    """Some rows of a run, in the order to show them, as `RowLosses.describe` gives them."""

    rows: list[Record]
    remark: str
    losses: RowLosses

    @classmethod
    def load(cls, run: Path, step: int | None, worst: int | None) -> "RowsOfRun":
        """Return the rows of `step`, or else the `worst` rows. It needs no framework, so a mistake shows at once."""
        if worst and worst > MOST_ROWS:
            raise TrainfeedError(f"--worst takes at most {MOST_ROWS} rows. The run's summary.json lists more.")
        losses, name = RowLosses.load(find_run(run)), repr(str(run))
        if not len(losses):
            raise TrainfeedError(f"{name} has no row losses. A run of trainfeed 0.3 or later records them by default.")
        if step is None:
            found = worst_rows.find(losses, worst or 0)
            if not found:
                raise TrainfeedError(f"No row of {name} is worse than the rows like it.")
            extreme = "loss stays highest" if losses.measure == "loss" else "reward stays lowest"
            return cls(found, f"These are the rows of {name} whose {extreme}, beside rows like them.", losses)
        entries = np.flatnonzero(losses.step == step)
        if not len(entries):
            first, last = losses.step[[0, -1]].tolist()
            raise TrainfeedError(f"{name} has no row losses for step {step:,}. Its steps are {first:,} to {last:,}.")
        if np.any(losses.keys(entries) < 0):
            raise TrainfeedError(f"The rows of step {step:,} have no number, or their file changed later in the run.")
        entries = entries[np.argsort(-np.nan_to_num(losses.value[entries], nan=np.inf), kind="stable")]
        shown = entries[np.isin(losses.keys(entries), list(dict.fromkeys(losses.keys(entries).tolist()))[:MOST_ROWS])]
        which = "the" if len(shown) == len(entries) else f"the {MOST_ROWS} worst"
        remark = f"These are {which} rows of step {step:,} of {name}, worst first."
        return cls(losses.describe(shown), remark, losses)

    def find_in(self, catalog: RowCatalog) -> dict[int, list[Record]]:
        """Return the entries by the id that their row has in the config's data. Refuse data that has changed."""
        datasets = {file: dataset for dataset, file in self.losses.sources}
        files = {
            os.path.realpath(stored_name(name)): (source, (number << ROW_BITS) + first, size)
            for number, source in reversed(list(enumerate(catalog.sources)))  # of a file loaded twice, the first
            for name, first, size in source.parts()
        }
        found: dict[int, list[Record]] = {}
        for row in self.rows:
            if (file := files.get(os.path.realpath(row["file"]))) is None:
                raise TrainfeedError(
                    f"The run trained on {row['file']!r}, which this config does not load. Give the run's own config, "
                    "from the folder in which the run was started."
                )
            source, first_id, size = file
            then = self.losses.dataset_sizes.get(datasets[row["file"]] or "")  # 0 for a stream
            if row["row"] > size or (then and then != source.rows):
                raise TrainfeedError(
                    f"{stored_name(source.name)!r} has changed since the run: it has {count(source.rows, 'row')} now, "
                    "so the run's row numbers may name other rows. Put back the file that was trained on."
                )
            found.setdefault(first_id + row["row"] - 1, []).append(row)
        return found

    def describe(self, entries: list[Record]) -> str:
        """Return a row's loss or rewards as text."""
        measure, last = self.losses.measure, entries[-1]
        values = ", ".join("not finite" if one[measure] is None else f"{one[measure]:.4g}" for one in entries)
        peers = f" at step {last['step']:,}, where rows like it had {last['typical']:.4g}" if "typical" in last else ""
        return f"{measure} {values}{peers}"
