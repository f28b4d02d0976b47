"""Loads a run's row losses as numpy arrays, in about 30 bytes for each."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trainfeed.row_losses import store
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime import json_files
from trainfeed.runtime.json_files import Record

if TYPE_CHECKING:
    import pyarrow

_ARRAYS = {**dict.fromkeys(("step", "source", "row", "tokens", "weight"), "i4"), "value": "f4", "is_outdated": "?"}


@dataclass
class RowLosses:
    """The training rows of a run that have a loss or a reward, by step. Without training, those of its evaluation."""

    step: NDArray[np.int32] = field(init=False)
    source: NDArray[np.int32] = field(init=False)  # an index into `sources`
    row: NDArray[np.int32] = field(init=False)  # from 1; 0 for a streamed row that has no number
    tokens: NDArray[np.int32] = field(init=False)
    value: NDArray[np.float32] = field(init=False)  # higher is worse: the loss, or the reward with its sign changed
    weight: NDArray[np.int32] = field(init=False)  # in a mean: its tokens, or 1 for a pair or a generation
    is_outdated: NDArray[np.bool_] = field(init=False)
    sources: dict[tuple[str | None, str | None], int] = field(default_factory=dict)  # by data set and file
    measure: str = "loss"  # or "reward"
    norms: dict[int, float] = field(default_factory=dict)  # of the gradient, by step
    dataset_sizes: dict[str, int] = field(default_factory=dict)
    inexact: int = 0  # the rows whose loss is a mean over several rows, or is not known
    unreadable: list[str] = field(default_factory=list)  # the names of damaged files

    @classmethod
    def load(cls, log_folder: Path) -> "RowLosses":
        """Read all files of a run. A damaged one is named in `unreadable`, and the others are still read."""
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        # These grow in place. A list of arrays for each file would hold on to its memory after they are joined.
        losses, buffers = cls(), {name: bytearray() for name in _ARRAYS}
        is_evaluation = log_folder.resolve().parts[-2:] == (json_files.FOLDER, json_files.EVALUATION_FOLDER)
        for path in store.files_in(log_folder):
            try:
                table = pq.ParquetFile(path).read()
                losses.dataset_sizes.update(store.dataset_sizes(table, path))
                table = table if is_evaluation else table.filter(pc.equal(table["split"], TRAINING))
                for name, array in losses._arrays_of(table).items():
                    buffers[name] += array.astype(_ARRAYS[name]).data
            except (OSError, pa.ArrowException, LookupError, TypeError, ValueError):
                losses.unreadable.append(path.name)
        order = np.argsort(np.frombuffer(buffers["step"], np.int32), kind="stable")
        for name, kind in _ARRAYS.items():
            setattr(losses, name, np.frombuffer(buffers.pop(name), kind)[order])
        return losses

    def _arrays_of(self, table: "pyarrow.Table") -> dict[str, NDArray[Any]]:
        import pyarrow.compute as pc

        norms = table.group_by("step", use_threads=False).aggregate([("grad_norm", "first")]).drop_null()
        self.norms.update(zip(norms["step"].to_pylist(), norms["grad_norm_first"].to_pylist(), strict=True))
        self.inexact += len(table) - (pc.sum(table["is_exact"]).as_py() or 0)
        table = table.filter(pc.or_(table["loss"].is_valid(), table["reward"].is_valid())).combine_chunks()
        if table["reward"].null_count < len(table):
            self.measure = "reward"
        files = table.group_by(["file"], use_threads=False).aggregate([("dataset", "first")])
        keys = zip(files["dataset_first"].to_pylist(), files["file"].to_pylist(), strict=True)
        numbers = np.array([self.sources.setdefault(key, len(self.sources)) for key in keys], np.int32)
        arrays = {
            **{name: table[name] for name in ("step", "tokens", "is_outdated")},
            "row": table["row"].fill_null(0),
            "value": pc.coalesce(table["loss"], pc.negate(table["reward"])),
            "by_tokens": pc.and_(table["margin"].is_null(), table["reward"].is_null()),
            "file": pc.index_in(table["file"], files["file"]),
        }
        found = {name: np.asarray(array) for name, array in arrays.items()}
        found["source"] = numbers[found.pop("file")]
        found["weight"] = np.where(found.pop("by_tokens"), np.maximum(found["tokens"], 1), 1)
        return found

    def __len__(self) -> int:
        return len(self.step)

    def by_dataset(self) -> tuple[list[str | None], NDArray[np.int32]]:
        """Return the names of the data sets, and each row's index into them."""
        names = list(dict.fromkeys(dataset for dataset, _ in self.sources))
        numbers = {name: number for number, name in enumerate(names)}
        return names, np.array([numbers[dataset] for dataset, _ in self.sources], np.int32)[self.source]

    def keys(self, entries: NDArray[np.intp] | slice = slice(None)) -> NDArray[np.int64]:
        """Return a number that stands for each entry's row, or -1 where it is not known which row that is now."""
        keys = (self.source[entries].astype(np.int64) << 32) + self.row[entries]
        keys[self.is_outdated[entries] | (self.row[entries] == 0)] = -1
        return keys

    def shown(self, value: float) -> float | None:
        """Return a value as the loss or reward that it stands for. JSON has no number that is not finite."""
        return float(f"{value if self.measure == 'loss' else 0 - value:.6g}") if np.isfinite(value) else None

    def describe(self, entries: NDArray[np.integer]) -> list[Record]:
        """Return the place, the tokens and the loss or reward of some entries."""
        files = [file for _, file in self.sources]
        return [
            {
                "file": files[self.source[at]],
                "row": int(self.row[at]) or None,
                "tokens": int(self.tokens[at]),
                "loss": None,
                self.measure: self.shown(self.value[at]),
                **({"is_outdated": True} if self.is_outdated[at] else {}),
            }
            for at in entries.tolist()
        ]
