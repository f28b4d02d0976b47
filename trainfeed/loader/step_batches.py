"""Adds up the batches of one optimizer step over the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from trainfeed.errors import TrainfeedError
from trainfeed.grouping.weights import RowWeights
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.reading.recording import Read
from trainfeed.rows.events import RowEvent
from trainfeed.rows.totals import RowCounts, checksum
from trainfeed.runtime.distributed import World


class StepTotals(NamedTuple):
    """The counts of one step, for one rank or for all. They are floats, so that one collective carries them all."""

    batches: float
    batches_with_loss: float
    short_batches: float  # those that lack some of their samples, since no repeat took the place
    samples: float
    rows: float
    rows_checksum: float
    fillers: float
    tokens: float
    padded_tokens: float
    videos: float
    build_s: float
    events: float  # row events and recovered rows
    reads: float

    @classmethod
    def of(cls, batches: list[BatchMetadata]) -> "StepTotals":
        """Add up the metadata of some batches."""
        rows = [row for batch in batches for row in batch.rows]
        return cls(
            batches=len(batches),
            batches_with_loss=sum(not batch.zero_loss for batch in batches),
            short_batches=sum(batch.is_short for batch in batches),
            samples=sum(batch.samples for batch in batches),
            rows=len(rows),
            rows_checksum=checksum([row for row in rows if row is not None]),
            fillers=sum(batch.fillers for batch in batches),
            tokens=sum(batch.tokens for batch in batches),
            padded_tokens=sum(batch.padded_tokens for batch in batches),
            videos=sum(batch.videos for batch in batches),
            build_s=sum(batch.build_s for batch in batches),
            events=sum(len(batch.events) + len(batch.recovered) for batch in batches),
            reads=sum(len(batch.reads) for batch in batches),
        )


@dataclass
class StepBatches:
    """The batches of one optimizer step: this rank's metadata, and the totals and row events of all ranks."""

    metadata: list[BatchMetadata]  # this rank's
    waits: list[float]  # seconds, by rank
    by_rank: list[StepTotals]
    totals: StepTotals
    events: list[RowEvent]
    recovered: list[int]
    reads: list[Read]  # every rank's, on rank 0
    weights: RowWeights | None = None  # if the batches are merged passes

    @classmethod
    def exchange(
        cls,
        world: World,
        batches: list[BatchMetadata],
        waited_s: float,
        counts: bool,
        with_reads: bool,
        error: TrainfeedError | None = None,
    ) -> "StepBatches":
        """Add up the ranks' batches. This is a collective.

        Of the ranks that hold the same batches, as under tensor parallelism, only one `counts`. If any rank gives the
        `error` that kept it from fetching its batches, every rank raises one.
        """
        own = batches if counts else []
        failed, waits, *columns = world.all_gather_floats([error is not None, waited_s, *StepTotals.of(own)])
        if any(failed):
            world.raise_on_all(error)
        by_rank, totals = [StepTotals(*row) for row in zip(*columns, strict=True)], StepTotals(*map(sum, columns))
        step_batches = cls(batches, waits, by_rank, totals, events=[], recovered=[], reads=[])
        if any(metadata.origins for metadata in batches):  # then all ranks have such passes
            origins = [origin for metadata in own for origin in metadata.origins]
            step_batches.weights = RowWeights(world.all_gather_list(origins))
        if totals.events:
            for events, recovered in world.all_gather_list([(metadata.events, metadata.recovered) for metadata in own]):
                step_batches.events += events
                step_batches.recovered += recovered
        if totals.reads and with_reads:
            step_batches.reads = world.gather_list_on_rank0([read for metadata in own for read in metadata.reads])
        return step_batches

    @property
    def row_counts(self) -> RowCounts:
        """The step's row events and counts, as the ledger takes them."""
        sums = self.totals
        numbers = sums.rows, sums.rows_checksum, sums.samples, sums.fillers
        return RowCounts(self.events, self.recovered, *map(round, numbers))

    @property
    def is_zero_loss(self) -> bool:
        """Whether the step has only fillers, on all ranks."""
        return not self.totals.batches_with_loss

    @property
    def saved_batches(self) -> int:
        """How many more micro-batches this rank would have had without `group_by_video`."""
        return sum(metadata.saved_batches for metadata in self.metadata)

    def batch_scale(self, metadata: BatchMetadata, by_rows: bool = False) -> float:
        """Return the factor that corrects one batch's part in a mean over batches, where some are short or empty.

        `by_rows` says that a batch's loss is a mean over its rows or pairs.
        """
        if self.weights:
            return self.weights.scale(metadata.origins, by_rows)
        if self.totals.short_batches:  # each batch's loss is a mean over its samples
            return metadata.samples * self.totals.batches / self.totals.samples
        return self.totals.batches / max(self.totals.batches_with_loss, 1)

    @property
    def rank_scale(self) -> float:
        """The factor that corrects a mean over ranks, where some ranks have only fillers."""
        counting = sum(sums.batches > 0 for sums in self.by_rank)
        return counting / max(sum(sums.batches_with_loss > 0 for sums in self.by_rank), 1)
