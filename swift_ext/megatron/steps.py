"""Computes Megatron-SWIFT's steps and saves, and keeps its position. A step can span the end of an epoch."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from trainfeed.checkpoint.data_state import DataState
from trainfeed.checkpoint.resume import Resumption
from trainfeed.errors import ScheduleError, SettingsError
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.rows.events import RowEvent
from trainfeed.rows.preprocessing.provenance import RowHashes
from trainfeed.rows.row_ids import Ids
from trainfeed.runtime.console import count
from trainfeed.runtime.distributed import World
from trainfeed.runtime.json_files import Record
from trainfeed.schedule.plan import LISTED_SAVES, list_saves

SAMPLER = "Megatron's sampler"
_REPORTED_CHANGES = {
    "samples": "the number of samples",
    "ranks": "the number of ranks",
    "batch_size": "the micro batch size",
    "step_samples": "the global batch size",
}


@dataclass(frozen=True)
class MegatronPlan:
    """The steps and saves of a Megatron-SWIFT run."""

    samples: int | None  # None for a stream, or where generation decides what an epoch is
    ranks: int  # data-parallel
    batch_size: int
    step_samples: int
    total_steps: int
    save_steps: int | None
    saves_each_epoch: bool
    save_every_epochs: float | None

    @property
    def epoch_samples(self) -> int:
        return (self.samples or 0) // (self.ranks * self.batch_size) * self.ranks * self.batch_size

    def check(self) -> None:
        """Refuse a run that has no step, or that saves by epoch but has no known epoch length."""
        if self.samples is None and self.save_every_epochs:
            raise SettingsError(
                "save_every_epochs cannot apply: this run's epochs have no known length. Use save_steps."
            )
        if self.samples is not None and not (self.epoch_samples and self.total_steps):
            raise ScheduleError(
                f"The run would have no step: {count(self.samples, 'sample')} an epoch cannot fill "
                f"{count(self.ranks, 'rank')} x micro batch {self.batch_size} and a global batch of "
                f"{self.step_samples}. Lower micro_batch_size or global_batch_size."
            )

    def crosses(self, consumed: int, epochs: float | None) -> bool:
        """Return whether the step that ends at `consumed` samples is the first at or past a multiple of `epochs`."""
        interval = Fraction(epochs or 0).limit_denominator(10**6) * self.epoch_samples
        return bool(interval) and consumed // interval > (consumed - self.step_samples) // interval

    def saves_at(self, consumed: int) -> bool:
        """Return whether a save by epoch is due after `consumed` samples."""
        at_epoch_end = self.saves_each_epoch and self.crosses(consumed, 1)
        return at_epoch_end or self.crosses(consumed, self.save_every_epochs)

    def saves(self) -> list[int]:
        """Return the numbers of all steps that save."""
        return [
            step
            for step in range(1, self.total_steps + 1)
            if step == self.total_steps
            or step % (self.save_steps or math.inf) == 0
            or self.saves_at(step * self.step_samples)
        ]

    def describe(self) -> list[str]:
        lines = [
            f"{count(self.ranks, 'rank')} x micro batch {self.batch_size}, {count(self.step_samples, 'sample')} a step"
        ]
        if self.samples is None:
            lines += ["where epochs end cannot be known in advance", count(self.total_steps, "step")]
        else:
            epochs = self.total_steps * self.step_samples / self.epoch_samples
            lines += [
                f"{self.epoch_samples / self.step_samples:.4g} steps an epoch; a step can span two epochs",
                f"the sampler drops {count(self.samples - self.epoch_samples, 'sample')} an epoch",
                f"{count(self.total_steps, 'step')} in all, to epoch {epochs:.4g}",
            ]
        return [*lines, list_saves(self.saves())]

    def as_dict(self) -> Record:
        accumulation = self.step_samples // (self.ranks * self.batch_size)
        return {**dataclasses.asdict(self), "accumulation": accumulation, "saves": self.saves()[:LISTED_SAVES]}


class Draws:
    """Counts how often Megatron's own sampler has drawn each sample in this epoch. A checkpoint stores the counts."""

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
            self.resumption.edited = match.edited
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
