"""Takes each rank's captured losses once its device has finished them, and brings them to rank 0's files and logger."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

import torch

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.monitor.spans import HostCopy
from trainfeed.row_losses import matching
from trainfeed.row_losses.store import RowLoss, RowLossWriter, stored_name
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog
from trainfeed.rows.totals import TRAINING
from trainfeed.runtime import console
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.session import Session


@dataclass
class CapturedBatch:
    """A micro-batch whose values may still be on their way from the device."""

    split: str
    step: int
    number: int  # from 1, within this rank's step or evaluation
    metadata: BatchMetadata
    values: dict[str, HostCopy] | None = None  # see `Capture`. None if the trainer computed no loss and no reward


class RowLossRecorder:
    """Records the row losses of one run. Every rank has one."""

    def __init__(self, session: Session, catalog: RowCatalog, log_folder: Path) -> None:
        self.is_on = session.settings.row_losses
        self.current: CapturedBatch | None = None
        self.datasets: set[int] = set()  # the numbers of those that are trained on, as far as they are known
        self._world, self._catalog = session.world, catalog
        self._writer = RowLossWriter(log_folder, catalog) if session.world.is_rank0 else None
        self._batches: deque[CapturedBatch] = deque()
        self._norms: deque[tuple[int, HostCopy]] = deque()
        self._rows: list[RowLoss] = []  # this rank's, not yet sent
        self._known_norms: dict[int, float] = {}
        # By the name to log and the data set: the sum and the weight since the last entry.
        self._unlogged: defaultdict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._has_warned = False

    def open(self, step: int = 0, earlier: Path | None = None, edited: Collection[str] = ()) -> None:
        """Start the files, and keep the rows up to `step`. See `RowLossWriter.restart`."""
        if self._writer:
            self._writer.restart(step, earlier, edited)

    @contextmanager
    def recording(self, batch: CapturedBatch) -> Iterator[None]:
        """Make a batch `current` while it is computed, and then queue it. Of ranks with equal batches, only one may."""
        self.current = batch if self.is_on else None
        try:
            yield
        finally:
            self.current = None
        self.add(batch)

    def add(self, batch: CapturedBatch) -> None:
        """Queue a batch, if any values were captured."""
        if batch.values is not None:
            self._batches.append(batch)

    @never_fatal
    def add_norm(self, step: int, norm: torch.Tensor | float) -> None:
        """Queue a step's gradient norm."""
        if self._writer and self.is_on:
            self._norms.append((step, HostCopy(torch.as_tensor(norm).detach().float())))

    def collect(self, waits: bool = False) -> None:
        """Send rank 0 the rows that the devices have finished, or with `waits` all rows. This is a collective."""
        if not self.is_on:
            return
        self._read(waits)
        rows, self._rows = self._world.gather_list_on_rank0(self._rows), []
        if self._writer:
            self._writer.append(rows, self._known_norms)
            self._known_norms = {}
            self._tally(rows)

    def finish(self, is_alone: bool = False) -> None:
        """Wait for the device and write all rows (a collective). With `is_alone`, write only what rank 0 has now."""
        if not is_alone:
            self.collect(waits=True)
        if self._writer:
            self._writer.flush()

    @never_fatal
    def _read(self, waits: bool) -> None:
        while self._norms and (waits or self._norms[0][1].is_ready()):
            step, norm = self._norms.popleft()
            self._known_norms[step] = float(norm.wait())
        while self._batches:
            copies, world = self._batches[0].values or {}, self._world
            if not waits and not all(copy.is_ready() for copy in copies.values()):
                return
            batch, values = self._batches.popleft(), {name: copy.wait().numpy() for name, copy in copies.items()}
            # `group_by_video` merges micro-batches, but a row's weight still comes from its own.
            numbers = [origin.batch // world.size + 1 for origin in batch.metadata.origins if origin.is_real]
            for sample, row in matching.match(batch.metadata, values):
                number = numbers[sample] if numbers else batch.number
                self._rows.append(row._replace(split=batch.split, step=batch.step, rank=world.rank, batch=number))

    @never_fatal
    def _tally(self, rows: list[RowLoss]) -> None:
        for row in rows:
            name, value = ("loss", row.loss) if row.reward is None else ("reward", row.reward)
            if row.split == TRAINING and row.row_id is not None and value is not None and math.isfinite(value):
                weight = max(row.tokens, 1) if row.margin is None and row.reward is None else 1
                sums = self._unlogged[f"dataset_{name}", row.row_id >> ROW_BITS]
                sums[:] = sums[0] + value * weight, sums[1] + weight
        if not self._has_warned and not all(row.is_exact for row in rows):
            self._has_warned = True
            console.say(
                "row_losses cannot see the loss of each single row, as with a fused loss or blocks of text. Such rows "
                "get the mean of their batch or block where that is known, and is_exact is false."
            )

    @never_fatal
    def add_to_logs(self, logs: dict[str, float], bad_rows: Iterable[int]) -> None:
        """Add each data set's mean loss since the last call, and the number of its bad rows, to a log entry."""
        unlogged, self._unlogged = self._unlogged, defaultdict(self._unlogged.default_factory)
        self.datasets.update(number for _, number in unlogged)
        if len(self.datasets) < 2 or not self._writer:  # an only data set's curve is the run's
            return
        names, bad = _logged_names(self._catalog), Counter(row >> ROW_BITS for row in bad_rows)
        for (kind, number), (total, weight) in sorted(unlogged.items()):
            logs[f"{kind}/{names[number]}"] = round(total / weight, 6)
        logs.update({f"bad_rows/{names[number]}": bad[number] for number in sorted(self.datasets)})


def _logged_names(catalog: RowCatalog) -> list[str]:
    """Return a short name for each data set, in characters that every logger accepts."""
    names = [re.sub(r"[^\w-]", "_", PurePath(stored_name(source.name)).stem)[:100] for source in catalog.sources]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
