"""Writes the row losses of a run to a folder of Parquet files, which pandas opens as one table."""

import functools
import json
import os
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trainfeed.errors import TrainfeedError
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime import json_files
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.redaction import redact_text

if TYPE_CHECKING:
    import pyarrow

FOLDER = "row_losses"
FORMAT_VERSION = 1
FLUSH_S = 15.0
# The last file is written again until it has this many rows. A file for each flush would be mostly headers.
ROWS_IN_A_FILE = 65_536
_METADATA = b"trainfeed"
_COLUMNS = {
    "split": "string",
    "step": "int32",
    "rank": "int32",
    "batch": "int32",
    "dataset": "string",
    "file": "string",
    "row": "int32",
    "tokens": "int32",
    "loss": "float32",
    "margin": "float32",
    "reward": "float32",
    "grad_norm": "float32",
    "is_exact": "bool",
    "is_outdated": "bool",
}
_NUMBERS_THAT_REPEAT = ("step", "rank", "batch", "tokens", "grad_norm")
# A loader's worker must not be forked while the timer's thread is inside pyarrow.
_writing = threading.RLock()
os.register_at_fork(before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing._at_fork_reinit)  # type: ignore[attr-defined]


class RowLoss(NamedTuple):
    """What one row, or one generation for it, gave in one step or evaluation."""

    row_id: int | None
    tokens: int
    loss: float | None = None
    is_exact: bool = True  # false if the loss is a mean over several rows, or is not known
    margin: float | None = None
    reward: float | None = None
    split: str = TRAINING
    step: int = 0
    rank: int = 0
    batch: int = 0


@functools.lru_cache(maxsize=100_000)
def stored_name(name: str) -> str:
    """Return the name of a data file as it is stored: without secrets, and as valid UTF-8."""
    return redact_text(name).encode(errors="backslashreplace").decode()


def files_in(log_folder: Path) -> list[Path]:
    """Return the Parquet files of a run, oldest first."""
    return sorted((log_folder / FOLDER).glob("part-*.parquet"))


def dataset_sizes(table: "pyarrow.Table", path: Path) -> dict[str, int]:
    """Return the number of rows that each data set had when a file was written. Refuse a file of a later format."""
    stored = json.loads(table.schema.metadata[_METADATA])
    if (version := stored["format_version"]) > FORMAT_VERSION:
        raise TrainfeedError(f"{str(path)!r} has format {version}, from a newer trainfeed. Upgrade trainfeed.")
    return dict(stored["datasets"])


class RowLossWriter:
    """Owns a run's row losses on rank 0. A timer writes new rows, so a stall or a long step does not hold them back."""

    def __init__(self, log_folder: Path, catalog: RowCatalog) -> None:
        self._log_folder, self._catalog = log_folder, catalog
        self._number = 0  # of the last file
        self._table: pyarrow.Table | None = None  # that file's rows, as far as they are written
        self._new: list[tuple[RowLoss, str | None, str | None, int | None]] = []  # with the data set, file and row
        self._norms: dict[int, float] = {}  # by step
        self._has_changed = False  # since the last write
        self._timer: threading.Timer | None = None

    @never_fatal
    def restart(self, keep_to_step: int, earlier: Path | None, edited: Collection[str]) -> None:
        """Keep the rows up to a step, from the log folder of an earlier run if given. `edited` names data sets."""
        own = files_in(self._log_folder)
        kept = (files_in(earlier) if earlier else []) or own
        self._number = 1 + max((int(path.stem.partition("-")[2]) for path in own + kept), default=-1)
        names = {path.name for path in kept if keep_to_step and self._keep(path, keep_to_step, edited)}
        for path in own:
            if path.name not in names:
                path.unlink()

    def _keep(self, path: Path, last_step: int, edited: Collection[str]) -> bool:
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.parquet as pq

        stored = pq.ParquetFile(path).read()
        table = stored.filter(pc.less_equal(stored["step"], last_step))
        if edited:  # their row numbers now name other rows
            is_edited = pc.is_in(table["dataset"], pa.array([stored_name(name) for name in edited]))
            at = table.schema.get_field_index("is_outdated")
            table = table.set_column(at, "is_outdated", pc.or_(table["is_outdated"], is_edited))
        target = self._log_folder / FOLDER / path.name
        if len(table) and (edited or len(table) < len(stored) or not (target.exists() and target.samefile(path))):
            _write(table, target)
        return len(table) > 0

    @never_fatal
    def append(self, rows: list[RowLoss], norms: Mapping[int, float]) -> None:
        """Add rows, and the gradient norms of steps. A step's norm may come one call later than its rows."""
        located = [(row, *self._locate(row.row_id)) for row in rows]
        with _writing:
            self._norms.update(norms)
            self._has_changed |= bool(norms)
            if rows and len(self._new) + len(self._table or ()) >= ROWS_IN_A_FILE:
                self.flush()
                self._number, self._table, self._new = self._number + 1, None, []
                self._norms = {step: norm for step, norm in self._norms.items() if step >= rows[0].step - 2}
            self._new += located
            self._has_changed |= bool(rows)
            if self._has_changed and self._timer is None:
                self._timer = threading.Timer(FLUSH_S, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def _locate(self, row_id: int | None) -> tuple[str | None, str | None, int | None]:
        if row_id is None:
            return None, None, None
        source = self._catalog.sources[row_id >> ROW_BITS]
        file, index, _ = source.locate(row_id % (1 << ROW_BITS))
        return stored_name(source.name), stored_name(file), index + 1

    @never_fatal
    def flush(self) -> None:
        """Write the rows that have come since the last call."""
        with _writing:
            if self._timer:
                self._timer.cancel()
            is_due, self._timer, self._has_changed = self._has_changed, None, False
            if is_due and (self._new or self._table):
                _write(self._updated_table(), self._log_folder / FOLDER / f"part-{self._number:06}.parquet")

    def _updated_table(self) -> "pyarrow.Table":
        import pyarrow as pa
        import pyarrow.compute as pc

        schema = pa.schema(_COLUMNS.items())
        if self._new:
            rows, *place = zip(*self._new, strict=True)
            columns = dict(zip(RowLoss._fields, zip(*rows, strict=True), strict=True))
            columns.update(zip(("dataset", "file", "row"), place, strict=True))
            columns.update(grad_norm=(None,) * len(rows), is_outdated=(False,) * len(rows))
            new = pa.table({name: columns[name] for name in _COLUMNS}, schema)
            self._table, self._new = pa.concat_tables([self._table or new[:0], new]).combine_chunks(), []
        assert self._table is not None
        steps, norms = pa.array(self._norms, pa.int32()), pa.array(self._norms.values(), pa.float32())
        by_row = norms.take(pc.index_in(self._table["step"], steps))
        by_row = pc.if_else(pc.equal(self._table["split"], TRAINING), by_row, None)
        sizes = {stored_name(source.name): source.rows for source in self._catalog.sources}
        metadata = {_METADATA: json.dumps({"format_version": FORMAT_VERSION, "datasets": sizes})}
        table = self._table.set_column(schema.get_field_index("grad_norm"), "grad_norm", by_row)
        return table.replace_schema_metadata(metadata)


def _write(table: "pyarrow.Table", path: Path) -> None:
    import pyarrow.parquet as pq

    with json_files.replacing(path) as part:
        repeating = ["split", "dataset", "file", *_NUMBERS_THAT_REPEAT]
        pq.write_table(table, part, compression="zstd", use_dictionary=repeating, write_statistics=["step"])
