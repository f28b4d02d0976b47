"""Counts how often Megatron's own sampler draws each sample. A checkpoint stores these counts as its position."""

import numpy as np

from swift_ext.megatron.steps import MegatronPlan
from trainfeed.checkpoint.data_state import DataState
from trainfeed.checkpoint.resume import Resumption
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_hashes import RowHashes
from trainfeed.rows.row_ids import Ids
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record

SAMPLER = "Megatron's sampler"
_REPORTED_CHANGES = {
    "samples": "the number of samples",
    "ranks": "the number of ranks",
    "batch_size": "the micro batch size",
    "step_samples": "the global batch size",
}


class Draws:
    """Holds the number of times that each sample was drawn in this epoch."""

    def __init__(
        self, plan: MegatronPlan, collator: FaultTolerantCollator, hashes: RowHashes, world: World, consumed: int
    ) -> None:
        """Start counting after `consumed` samples, over all epochs. All ranks must call this."""
        self._plan, self._collator, self._world = plan, collator, world
        self._data = DataState(collator, hashes, world)
        self._times = np.zeros(len(self._data.row_ids), np.int32)  # in this epoch, on this rank
        self._starts_epoch = consumed % plan.epoch_samples == 0
        self._epoch = consumed / plan.epoch_samples
        self._has_seen_all = self._starts_epoch
        self.resumption = Resumption(
            ["The checkpoint does not list its rows, so changes to the data cannot be seen."],
            starts_epoch=self._starts_epoch,
        )

    def add(self, batches: list[BatchMetadata]) -> None:
        """Count the samples of these batches."""
        for metadata in batches:
            np.add.at(self._times, metadata.indices, 1)

    def close_epoch(self, reason: str) -> tuple[list[RowEvent], Ids | None]:
        """Return events for rows not drawn exactly once, and the expected ids if known. All ranks must call this."""
        times = self._world.all_reduce_sum(self._times)
        has_seen_all, self._has_seen_all = self._has_seen_all, True
        self._times[:] = 0
        if not has_seen_all:
            return [], None
        events = []
        for index in np.flatnonzero(times != 1).tolist():
            for row in self._collator.ids(index):
                events.append(RowEvent(row, "repeated", SAMPLER) if times[index] else RowEvent(row, "dropped", reason))
        return events, self._data.row_ids.ids if times.max() <= 1 else None

    def state_dict(self) -> Record:
        """Return the plan and the counts of all ranks. All ranks must call this."""
        done = self._world.all_reduce_sum(self._times).astype(np.int64)
        return {
            "megatron_plan": self._plan.as_dict(),
            "lists_all": self._has_seen_all,
            **self._data.record(done, {}, None),
        }

    def load_state_dict(self, state: Record) -> None:
        """Restore the counts if they still apply, and describe what changed since the checkpoint."""
        old, new, match = state["megatron_plan"], self._plan.as_dict(), self._data.match(state)
        changes = [
            f"{label} from {old[key]} to {new[key]}" for key, label in _REPORTED_CHANGES.items() if old[key] != new[key]
        ]
        if match.done is not None:
            self.resumption = Resumption([], starts_epoch=self._starts_epoch, is_same_data=match.is_same_data)
            if not match.is_same_data and old["samples"] == new["samples"]:
                changes.append("the dataset's rows or their order")
        is_in_place = int(state["epoch"] or 0) == int(self._epoch) and not self._starts_epoch
        if match.done is not None and match.is_exact and state["lists_all"] and is_in_place:
            self._has_seen_all = True
            self.resumption.done_rows = self._data.rows_in(match.done, {})
            if self._world.is_rank0:  # the ranks' counts are added up
                self._times[:] = match.done
        if changes:
            self.resumption.lines.append(f"Changed since the checkpoint: {'; '.join(changes)}.")
        if changes and not self._starts_epoch:
            outcome = "The ledger will name them." if self._has_seen_all else "Its totals count from here."
            self.resumption.lines.append(
                f"Megatron's sampler resumes by sample count, so in epoch {int(self._epoch) + 1} some rows may be "
                f"trained twice and others not at all. {outcome}"
            )
